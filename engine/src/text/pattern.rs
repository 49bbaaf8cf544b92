//! A schema's patterns without look-arounds, which llguidance cannot follow.

use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::util::start;
use regex_automata::{Anchored, util::primitives::StateID};

/// A negative look-ahead is turned into a pattern only if it is this simple.
const MOST_STATES: usize = 12;
const LONGEST_PATTERN: usize = 4000;
const AUTOMATON_BYTES: usize = 200_000;
const OPENERS: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];

/// Each character that is not escaped or in a class, with its place.
fn syntax(pattern: &str) -> impl Iterator<Item = (usize, char)> {
    let mut is_escaped = false;
    let mut is_in_class = false;
    pattern.char_indices().filter(move |&(_, c)| {
        let is_literal = std::mem::take(&mut is_escaped);
        is_escaped = !is_literal && c == '\\';
        let is_syntax = !is_literal && !is_in_class;
        is_in_class = if is_literal { is_in_class } else { c == '[' || (is_in_class && c != ']') };
        is_syntax
    })
}

/// The first look-around: what is before it, its opener, its body, and what is after it.
fn split(pattern: &str) -> Option<[&str; 4]> {
    let opener_at = |(at, _): (usize, char)| Some((at, *OPENERS.iter().find(|own| pattern[at..].starts_with(*own))?));
    let (start, opener) = syntax(pattern).find_map(opener_at)?;
    let mut depth = 0;
    let (len, _) = syntax(&pattern[start..]).find(|&(_, c)| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        depth == 0
    })?;
    Some([&pattern[..start], opener, &pattern[start + opener.len()..start + len], &pattern[start + len + 1..]])
}

fn has_alternatives(pattern: &str) -> bool {
    let mut depth = 0;
    syntax(pattern).any(|(_, c)| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == '|' && depth == 0
    })
}

pub fn has_look_around(pattern: &str) -> bool {
    split(pattern).is_some()
}

/// Patterns that a string matches all of if it matches this one. Look-aheads at its very start are kept exactly, if
/// they are simple. Others are left out.
pub fn without_look_arounds(pattern: &str) -> Vec<String> {
    let is_anchored = !has_alternatives(pattern);
    let mut patterns = Vec::new();
    let mut kept = String::new();
    let mut rest = pattern;
    while let Some([before, opener, body, after]) = split(rest) {
        kept += before;
        if is_anchored && kept == "^" && !has_look_around(body) {
            patterns.extend(match opener {
                "(?=" => Some(format!("^(?:{})", body.trim_start_matches('^'))),
                "(?!" => complement(body),
                _ => None,
            });
        }
        rest = after;
    }
    patterns.insert(0, kept + rest);
    patterns
}

/// Matches the strings that do not start with a match of `body`. All characters beyond ASCII are taken for one.
fn complement(body: &str) -> Option<String> {
    let config = dense::Config::new().start_kind(StartKind::Anchored).minimize(true);
    let config = config.dfa_size_limit(Some(AUTOMATON_BYTES)).determinize_size_limit(Some(AUTOMATON_BYTES));
    // In a schema these are ASCII.
    let body = body.replace(r"\d", "[0-9]").replace(r"\w", "[0-9A-Za-z_]");
    let limit = regex_automata::nfa::thompson::Config::new().nfa_size_limit(Some(AUTOMATON_BYTES));
    let automaton = dense::Builder::new().configure(config).thompson(limit).build(&body).ok()?;
    let mut states = vec![automaton.start_state(&start::Config::new().anchored(Anchored::Yes)).ok()?];
    // The way from each state to each other. Two more stand for the start and the end.
    let [first, last] = [MOST_STATES, MOST_STATES + 1];
    let mut ways = vec![vec![None::<String>; MOST_STATES + 2]; MOST_STATES + 2];
    ways[first][0] = Some(String::new());
    for (from, ways) in ways.iter_mut().enumerate() {
        let Some(&state) = states.get(from) else { break };
        let mut classes = vec![Vec::new(); MOST_STATES];
        for character in ('\0'..='\x7f').chain(['é']) {
            let step = |state: StateID, byte| {
                Some(automaton.next_state(state, byte)).filter(|&next| !automaton.is_match_state(next))
            };
            let Some(next) = character.to_string().bytes().try_fold(state, step) else { continue };
            let known = states.iter().position(|&known| known == next);
            classes.get_mut(known.unwrap_or(states.len()))?.push(character);
            states.extend(known.is_none().then_some(next));
        }
        for (to, characters) in classes.iter().enumerate().filter(|(_, characters)| !characters.is_empty()) {
            ways[to] = Some(class(characters));
        }
        ways[last] = (!automaton.is_match_state(automaton.next_eoi_state(state))).then(String::new);
    }
    // Kleene's construction: each state in turn is replaced by the ways that lead through it.
    for state in (0..states.len()).rev() {
        let looping = ways[state][state].take().map(|way| format!("(?:{way})*")).unwrap_or_default();
        let onwards = std::mem::take(&mut ways[state]);
        for from in ways.iter_mut().filter(|from| !from.is_empty()) {
            let Some(there) = from[state].take() else { continue };
            for (way, onward) in from.iter_mut().zip(&onwards) {
                let Some(through) = onward.as_ref().map(|onward| format!("{there}{looping}{onward}")) else { continue };
                let both = way.take().map_or(through.clone(), |other| format!("(?:{other}|{through})"));
                *way = Some(Some(both).filter(|both| both.len() < LONGEST_PATTERN)?);
            }
        }
    }
    ways[first][last].as_ref().map(|way| format!("^{way}$"))
}

fn class(characters: &[char]) -> String {
    let runs = characters.chunk_by(|&a, &b| a as u32 + 1 == b as u32).map(|run| match run[0] {
        'é' => r"\x{80}-\x{10FFFF}".into(),
        first => format!(r"\x{:02x}-\x{:02x}", first as u32, run[run.len() - 1] as u32),
    });
    format!("[{}]", runs.collect::<String>())
}

#[cfg(test)]
mod tests {
    use fancy_regex::Regex;

    use super::*;

    /// All of up to five of these characters.
    fn strings() -> Vec<String> {
        let longer = |strings: &Vec<String>| {
            Some(strings.iter().flat_map(|start| "a1.-@月".chars().map(move |c| format!("{start}{c}"))).collect())
        };
        std::iter::successors(Some(vec![String::new()]), longer).take(6).flatten().collect()
    }

    #[test]
    fn leading_look_aheads_are_kept_exactly_and_others_only_loosened() {
        for (pattern, is_exact) in [
            (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", true),
            (r"^(?!\.)(?!.*\.\.)[\w.-]*[\w-]@[a-z]+$", true),
            (r"^(?=.*\d)(?=.{2,4}$)(?!a$|1-).*$", true),
            (r"^(?![(?!]\))\(?a", true),
            (r"^(?!a)..$|^a", false),
            (r"^a(?!1).(?<!-)$", false),
            (r"^(?!(?=a).1)", false),
        ] {
            let parts = without_look_arounds(pattern);
            assert!(!parts.iter().any(|part| has_look_around(part)), "{parts:?}");
            let (whole, parts) =
                (Regex::new(pattern).unwrap(), Vec::from_iter(parts.iter().map(|part| Regex::new(part).unwrap())));
            for text in strings() {
                let is_allowed = parts.iter().all(|part| part.is_match(&text).unwrap());
                let matches = whole.is_match(&text).unwrap();
                assert!(is_allowed == matches || (is_allowed && !is_exact), "{pattern} on {text:?}");
            }
        }
    }
}

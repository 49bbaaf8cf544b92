//! Holding a reply to a grammar, with llguidance.

use std::collections::HashMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{InferenceCapabilities, SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Logger, ParserFactory, TokenParser};

use super::Tokenizer;
use super::check::Check;
use crate::allowance::{Allowance, Lease};
use crate::error::{Error, Result, no_thread};

/// llguidance follows references by recursion, as deep as the 50,000 parts that it allows a schema.
const STACK: usize = 512 << 20;
/// About what llguidance takes, in bytes: for a byte of a grammar, a unit of its fuel, a state of its lexer, a
/// remainder that `multipleOf` may leave, and a token of the vocabulary.
const SOURCE_BYTE: usize = 60;
const FUEL: usize = 80;
const STATE: usize = 1600;
const REMAINDER: usize = 400;
const WORD: usize = 200;
/// More take seconds.
const MOST_REMAINDERS: usize = 200_000;

/// For all of a reply after its thinking, but the stop token.
pub struct Grammar {
    /// In Lark. The first that compiles is used. A fault waits here, as rendering a prompt needs no grammar.
    sources: Result<Vec<String>>,
    /// For what it cannot enforce of the answer's schema, under `None`, and of each tool's.
    checks: HashMap<Option<String>, Check>,
    compiled: OnceLock<Mutex<Matcher>>,
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.sources.fmt(f)
    }
}

impl Grammar {
    pub fn new<'a>(
        sources: Result<Vec<String>>,
        schemas: impl IntoIterator<Item = (Option<&'a str>, &'a serde_json::Value)>,
    ) -> Arc<Self> {
        let mut checks = HashMap::new();
        let checked = schemas.into_iter().try_for_each(|(tool, schema)| {
            Check::of(schema).map(|check| checks.extend(check.map(|check| (tool.map(String::from), check))))
        });
        Arc::new(Self { sources: checked.and(sources), checks, compiled: OnceLock::new() })
    }

    /// Of a whole answer, or of the arguments of a tool.
    pub fn check(&self, tool: Option<&str>, json: &str) -> Result<()> {
        self.checks.get(&tool.map(String::from)).map_or(Ok(()), |check| check.run(json))
    }

    pub fn sources(&self) -> &[String] {
        self.sources.as_deref().unwrap_or_default()
    }
}

/// Compiles grammars for one vocabulary, within a part of the memory plan.
pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocab_size: usize,
    stop: Option<u32>,
    /// Built for the first grammar. Held while one is compiled, as there is room for one at a time.
    factory: Mutex<Option<(ParserFactory, Lease)>>,
    most_bytes: usize,
    allowance: Allowance,
}

impl Grammars {
    /// Compiling takes up to `most_bytes`, and what is compiled comes out of the allowance.
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        vocab_size: usize,
        stop: Option<u32>,
        most_bytes: usize,
        allowance: Allowance,
    ) -> Self {
        Self { tokenizer, vocab_size, stop, factory: Mutex::default(), most_bytes, allowance }
    }

    /// What the first grammar takes, whatever it is.
    pub fn fixed_bytes(vocab_size: usize) -> usize {
        WORD * vocab_size
    }

    pub fn compile<'a>(&self, grammar: &'a Grammar) -> Result<&'a Mutex<Matcher>> {
        if let Some(compiled) = grammar.compiled.get() {
            return Ok(compiled);
        }
        let sources = grammar.sources.as_ref().map_err(Error::clone)?;
        let mut factory = moonwell_storage::lock(&self.factory);
        if factory.is_none() {
            let mut lease = self.allowance.lease();
            lease.resize(Self::fixed_bytes(self.vocab_size))?;
            *factory = Some((self.factory()?, lease));
        }
        let (factory, _) = factory.as_ref().expect("it has just been built");
        let mut attempts = sources.iter().map(|lark| self.parser(factory, lark));
        let first = attempts.next().expect("there is a source");
        let parser = first.or_else(|error| attempts.next().unwrap_or(Err(error)))?;
        let mut matcher = Matcher { parser, lease: self.allowance.lease() };
        matcher.lease.resize(matcher.bytes())?;
        Ok(grammar.compiled.get_or_init(|| matcher.into()))
    }

    /// At the start of a reply.
    pub fn matcher(&self, grammar: &Grammar) -> Result<Matcher> {
        let parser = self.compile(grammar)?.lock().expect("cloning does not panic").parser.deep_clone();
        let mut matcher = Matcher { parser, lease: self.allowance.lease() };
        matcher.run(|_| Ok::<_, Error>(())).map(|()| matcher)
    }

    fn parser(&self, factory: &ParserFactory, lark: &str) -> Result<TokenParser> {
        if lark.len() > self.most_bytes / SOURCE_BYTE {
            return Err(unenforceable("it is too large for --memory"));
        } else if remainders(lark) > MOST_REMAINDERS.min(self.most_bytes / REMAINDER) {
            return Err(unenforceable("its multipleOf is too large"));
        }
        let usual = ParserLimits::default();
        let limits = ParserLimits {
            initial_lexer_fuel: usual.initial_lexer_fuel.min((self.most_bytes / FUEL) as u64),
            max_lexer_states: usual.max_lexer_states.min(self.most_bytes / STATE),
            ..usual
        };
        let compile = || {
            let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark.into()));
            let mut parser = factory.create_parser_from_init_ext(
                grammar,
                Logger::new(0, 0),
                InferenceCapabilities::default(),
                limits,
            )?;
            parser.start_without_prompt();
            parser.compute_mask().map(|_| parser)
        };
        std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, compile).map_err(no_thread)?;
            thread.join().map_err(|_| unenforceable(PANICKED))?.map_err(unenforceable)
        })
    }

    fn factory(&self) -> Result<ParserFactory> {
        let tokenizer = self.tokenizer.clone();
        let count = self.vocab_size as u32;
        let stop = self.stop.filter(|&stop| stop < count).ok_or_else(|| {
            Error::Unsupported("this model has no stop token, so no reply can be held to a schema".into())
        })?;
        let marker = |id| if tokenizer.is_control(id) { &[TokTrie::SPECIAL_TOKEN_MARKER][..] } else { &[] };
        let words: Vec<_> = (0..count).map(|id| [marker(id), tokenizer.bytes(id)].concat()).collect();
        let trie = TokTrie::from(&TokRxInfo::new(count, stop), &words);
        let vocabulary: TokEnv = Arc::new(Vocabulary { trie, tokenizer });
        ParserFactory::new_simple(&vocabulary).map_err(unenforceable)
    }
}

/// How many remainders llguidance may search, with no limit of its own, for a grammar's `multipleOf`s.
fn remainders(lark: &str) -> usize {
    let divisors = lark.split("\"multipleOf\":").skip(1).map(|rest| {
        let number = rest.split([',', '}', 'e']).next().unwrap_or_default();
        let digits: String = number.chars().filter(char::is_ascii_digit).collect();
        // A power of ten is quick.
        if ["", "1"].contains(&digits.trim_matches('0')) {
            return 1;
        }
        number.strip_suffix(".0").map_or(&digits[..], |whole| whole).parse().unwrap_or(usize::MAX)
    });
    let divisors: std::collections::BTreeSet<usize> = divisors.collect();
    // Where schemas are combined, several may meet in one number.
    match ["allOf", "$ref", "anyOf", "oneOf"].iter().any(|keyword| lark.contains(keyword)) {
        true => divisors
            .into_iter()
            .fold(1, |multiple, divisor| (multiple / gcd(multiple, divisor)).saturating_mul(divisor)),
        false => divisors.last().copied().unwrap_or(1),
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a.max(1) } else { gcd(b, a % b) }
}

const PANICKED: &str = "llguidance failed on it";

/// Where a reply is in its grammar. Its lexer grows as it goes.
pub struct Matcher {
    parser: TokenParser,
    lease: Lease,
}

impl Matcher {
    fn bytes(&self) -> usize {
        // The lexer does not count its tables' spare room, nor the parser's rows.
        2 * self.parser.parser.lexer_stats().num_bytes + 100 * self.parser.parser.stats().definitive_bytes
    }

    fn run<T, E: fmt::Display>(
        &mut self,
        step: impl FnOnce(&mut TokenParser) -> std::result::Result<T, E>,
    ) -> Result<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| step(&mut self.parser)));
        let value = outcome.map_err(|_| unenforceable(PANICKED))?.map_err(unenforceable)?;
        if self.lease.grow_to(self.bytes()) { Ok(value) } else { Err(Error::Busy) }
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<SimpleVob> {
        self.run(
            |parser| {
                if parser.stopped() { Ok(parser.token_env.tok_trie().eos_token_set()) } else { parser.compute_mask() }
            },
        )
    }

    pub fn consume(&mut self, token: u32) -> Result<()> {
        self.run(|parser| {
            if parser.stopped() {
                Ok(())
            } else {
                parser.consume_token(token).and_then(|_| parser.check_stop()).map(drop)
            }
        })
    }

    /// The tokens that are bound to come next.
    pub fn forced(&mut self) -> Vec<u32> {
        self.run(|parser| Ok::<_, Error>(if parser.stopped() { Vec::new() } else { parser.compute_ff_tokens() }))
            .unwrap_or_default()
    }
}

/// llguidance goes on to quote our grammar, which would mean nothing to the user.
fn unenforceable(cause: impl fmt::Display) -> Error {
    let cause = cause.to_string();
    // No user can set the options that it advises.
    let first = cause.split('\n').next().and_then(|line| line.split(". Enable").next()).unwrap_or_default();
    let cause = match cause.lines().find_map(|line| line.strip_prefix("error: ")) {
        Some(fault) if first.contains("regex parse error") => format!("in a pattern, {fault}"),
        _ => {
            first.split_once("): ").filter(|(place, _)| place.starts_with("at ")).map_or(first, |(_, rest)| rest).into()
        }
    };
    Error::Request(format!("the schema cannot be enforced ({cause}); remove or simplify that part"))
}

struct Vocabulary {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let encode =
            |text: &str| self.tokenizer.encode(text).unwrap_or_else(|_| self.trie.greedy_tokenize(text.as_bytes()));
        self.trie.tokenize_with_greedy_fallback(bytes, encode)
    }
}

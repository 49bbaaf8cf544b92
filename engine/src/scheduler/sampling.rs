//! Choosing a token. The noise depends on the seed and the position alone, so the choice does not depend on how the
//! tokens were batched, or on whether the token was drafted beforehand.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::Sampling;
use crate::random::{noise, uniform};
use crate::runner::first_highest;

/// The token that comes after some, of which the first `prompt` are the prompt's. Some logit is finite, and the
/// others may be minus infinity. The first of the `highest` is looked for if it is not given.
pub fn choose(
    logits: &[f32],
    highest: Option<(usize, f32)>,
    sampling: &Sampling,
    tokens: &[u32],
    prompt: usize,
) -> u32 {
    let logits = adjusted(logits, sampling, tokens, prompt);
    let (first, highest) =
        highest.filter(|_| matches!(logits, Cow::Borrowed(_))).unwrap_or_else(|| first_highest(&logits));
    (if sampling.temperature == 0.0 { first } else { draw(&logits, highest, sampling, tokens.len()) }) as u32
}

fn adjusted<'a>(logits: &'a [f32], sampling: &Sampling, tokens: &[u32], prompt: usize) -> Cow<'a, [f32]> {
    let mut logits = Cow::Borrowed(logits);
    if sampling.repetition_penalty != 1.0 {
        for &token in BTreeSet::from_iter(tokens) {
            let logit = &mut logits.to_mut()[token as usize];
            let penalty = sampling.repetition_penalty;
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
        }
    }
    if (sampling.frequency_penalty, sampling.presence_penalty) != (0.0, 0.0) {
        let mut seen = BTreeSet::new();
        for &token in &tokens[prompt..] {
            let presence = if seen.insert(token) { sampling.presence_penalty } else { 0.0 };
            logits.to_mut()[token as usize] -= sampling.frequency_penalty + presence;
        }
    }
    sampling.logit_bias.iter().for_each(|&(token, bias)| logits.to_mut()[token as usize] += bias);
    logits
}

fn draw(logits: &[f32], highest: f32, sampling: &Sampling, position: usize) -> usize {
    let weight = |logit: &f32| (f64::from(logit - highest) / f64::from(sampling.temperature)).exp();
    let mut candidates: Vec<_> = logits.iter().map(weight).enumerate().collect();
    let total = |candidates: &[(usize, f64)]| candidates.iter().map(|(_, weight)| weight).sum::<f64>();
    if sampling.top_p < 1.0 || sampling.top_k.is_some() {
        candidates.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        candidates.truncate(sampling.top_k.unwrap_or(usize::MAX));
        let wanted = f64::from(sampling.top_p) * total(&candidates);
        candidates.truncate(first_past(&candidates, |sum| sum >= wanted) + 1);
    }
    candidates.retain(|(_, weight)| *weight > 0.0 && *weight >= f64::from(sampling.min_p));
    // Mixed first, or seeds that differ in a certain way would give one stream, shifted.
    let point = uniform(noise(sampling.seed, 0), position as u64) * total(&candidates);
    candidates[first_past(&candidates, |sum| sum > point)].0
}

/// Where the running sum of the weights is first enough.
fn first_past(candidates: &[(usize, f64)], is_enough: impl Fn(f64) -> bool) -> usize {
    let mut sum = 0.0;
    let found = candidates.iter().position(|(_, weight)| {
        sum += weight;
        is_enough(sum)
    });
    found.unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runner::Logits;

    const CHANCES: [f32; 4] = [0.1, 0.5, 0.15, 0.25];

    fn frequencies(sampling: &Sampling) -> [f32; 4] {
        let (mut counts, tokens) = ([0.0; 4], [0; 40_000]);
        for position in 0..tokens.len() {
            counts[choose(&CHANCES.map(|p| p.ln() + 9.0), None, sampling, &tokens[..position], 0) as usize] += 1.0;
        }
        counts.map(|count| count / 40_000.0)
    }

    #[test]
    fn draws_follow_temperature_and_each_cut() {
        let (plain, squares) =
            (Sampling { temperature: 1.0, seed: 5, ..Sampling::default() }, CHANCES.map(|p| p * p / 0.345));
        let (best_two, likeliest) = ([0.0, 2.0 / 3.0, 0.0, 1.0 / 3.0], [0.0, 1.0, 0.0, 0.0]);
        for (sampling, expected) in [
            (plain.clone(), CHANCES),
            (Sampling { temperature: 0.5, ..plain.clone() }, squares),
            (Sampling { top_p: 0.7, ..plain.clone() }, best_two),
            (Sampling { top_k: Some(2), ..plain.clone() }, best_two),
            (Sampling { min_p: 0.4, ..plain.clone() }, best_two),
            (Sampling { top_k: Some(2), top_p: 0.6, ..plain.clone() }, likeliest),
            (Sampling { temperature: 0.0, ..plain.clone() }, likeliest),
            (Sampling { temperature: 9.0, top_p: 0.0, ..plain.clone() }, likeliest),
        ] {
            let seen = frequencies(&sampling);
            let is_close = |(seen, expected): (&f32, f32)| (seen - expected).abs() <= 0.01f32.min(expected);
            assert!(seen.iter().zip(expected).all(is_close), "{seen:?} is not {expected:?}");
        }
    }

    #[test]
    fn penalties_and_biases_move_the_logits_that_they_should() {
        let penalties =
            Sampling { frequency_penalty: 0.5, presence_penalty: 0.25, repetition_penalty: 2.0, ..Sampling::default() };
        let sampling = Sampling { logit_bias: vec![(3, 7.0)], ..penalties };
        assert_eq!(*adjusted(&[4.0, -1.0, 4.0, 4.0], &sampling, &[0, 0, 1, 2, 2], 2), [2.0, -2.75, 0.75, 11.0]);
        assert_eq!(choose(&[4.0, -1.0, 4.0, 4.0], Some((0, 4.0)), &sampling, &[0, 0, 1, 2, 2], 2), 3);
    }

    #[test]
    fn scores_are_log_probabilities_in_order() {
        let (logprob, top) = Logits::new(CHANCES.map(|p| p.ln() + 9.0).to_vec()).score(0, 3);
        assert_eq!(top.iter().map(|(token, _)| *token).collect::<Vec<_>>(), [1, 3, 2]);
        assert!(
            top.into_iter()
                .chain([(0, logprob)])
                .all(|(token, logprob)| (logprob.exp() - CHANCES[token as usize]).abs() < 1e-6)
        );
    }
}

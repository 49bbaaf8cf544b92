//! Choosing a token. The noise depends on the seed and the position alone, so the choice does not depend on how the
//! rows were batched, or on whether the token was guessed beforehand.

use crate::backend::cpu::math::{exp, sum_of};
use crate::backend::cpu::vectorized;
use crate::random::{noise, uniform};
use crate::request::Sampling;

/// The token for a position, and its log-probability before temperature. The logits are finite.
pub fn choose(logits: &[f32], sampling: &Sampling, position: usize) -> (u32, f32) {
    let (first, highest) = first_highest(logits);
    let token = match sampling.temperature {
        0.0 => first,
        _ => draw(logits, highest, sampling, position),
    };
    let total_of = |logits| {
        vectorized(
            #[inline(always)]
            || sum_of(logits, logits, |logit, _| exp(logit - highest)),
        )
    };
    let total: f64 = logits.chunks(1024).map(total_of).map(f64::from).sum();
    (token as u32, (f64::from(logits[token] - highest) - total.ln()) as f32)
}

/// Looks closely only at the few stretches that hold a new record, which is several times faster.
fn first_highest(logits: &[f32]) -> (usize, f32) {
    let mut best = (0, logits[0]);
    for (stretch, first) in logits.chunks(64).zip((0..).step_by(64)) {
        if stretch.iter().fold(false, |any, &logit| any | (logit > best.1)) {
            best =
                (first..).zip(stretch).fold(best, |best, (id, &logit)| if logit > best.1 { (id, logit) } else { best });
        }
    }
    best
}

fn draw(logits: &[f32], highest: f32, sampling: &Sampling, position: usize) -> usize {
    let weight = |logit: &f32| (f64::from(logit - highest) / f64::from(sampling.temperature)).exp();
    let mut candidates: Vec<_> = logits.iter().map(weight).enumerate().collect();
    let total = |candidates: &[(usize, f64)]| candidates.iter().map(|(_, weight)| weight).sum::<f64>();
    if sampling.top_p < 1.0 {
        candidates.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        let wanted = f64::from(sampling.top_p) * total(&candidates);
        candidates.truncate(first_past(&candidates, |sum| sum >= wanted) + 1);
    }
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

    const CHANCES: [f32; 4] = [0.1, 0.5, 0.15, 0.25];

    fn frequencies(temperature: f32, top_p: f32) -> [f32; 4] {
        let mut counts = [0.0; 4];
        for position in 0..40_000 {
            let (token, logprob) =
                choose(&CHANCES.map(|p| p.ln() + 9.0), &Sampling { temperature, top_p, seed: 5 }, position);
            assert!((logprob.exp() - CHANCES[token as usize]).abs() < 1e-6);
            counts[token as usize] += 1.0;
        }
        counts.map(|count| count / 40_000.0)
    }

    #[test]
    fn draws_follow_temperature_and_top_p() {
        let squares = CHANCES.map(|p| p * p / 0.345);
        let nucleus = [0.0, 2.0 / 3.0, 0.0, 1.0 / 3.0];
        let likeliest = [0.0, 1.0, 0.0, 0.0];
        for (temperature, top_p, expected) in [
            (1.0, 1.0, CHANCES),
            (0.5, 1.0, squares),
            (1.0, 0.7, nucleus),
            (0.0, 1.0, likeliest),
            (9.0, 0.0, likeliest),
        ] {
            let seen = frequencies(temperature, top_p);
            let is_close = |(seen, expected): (&f32, f32)| (seen - expected).abs() <= 0.01f32.min(expected);
            assert!(seen.iter().zip(expected).all(is_close), "{seen:?} is not {expected:?}");
        }
    }
}

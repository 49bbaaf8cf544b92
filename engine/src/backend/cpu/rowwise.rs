//! The operations other than matrix products, each for one row or one head. The GPU's are held to these.

use super::math::{Exact, add_scaled, dot, exp, normal_cdf, sigmoid, sum_of};
use crate::backend::Elementwise;

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

#[inline(always)]
fn combine(a: &[f32], b: &[f32], y: &mut [f32], function: impl Fn(f32, f32) -> f32) {
    for ((y, a), b) in y.iter_mut().zip(a).zip(b) {
        *y = function(*a, *b);
    }
}

#[inline(always)]
pub fn norm(x: &[f32], weight: &[f32], epsilon: f32, y: &mut [f32]) {
    let scale = inverse_rms(x, epsilon);
    combine(x, weight, y, |x, weight| x * scale * weight);
}

pub fn layer_norm(x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32, y: &mut [f32]) {
    let mean = sum_of(x, x, |x, _| x) / x.len() as f32;
    norm(&x.iter().map(|x| x - mean).collect::<Vec<_>>(), weight, epsilon, y);
    add_scaled(y, 1.0, bias);
}

#[inline(always)]
pub fn elementwise<const FUSED: bool>(function: Elementwise, a: &[f32], b: &[f32], y: &mut [f32]) {
    match function {
        Elementwise::First => y.copy_from_slice(a),
        Elementwise::Add => combine(a, b, y, |a, b| a + b),
        Elementwise::Gate => combine(a, b, y, |a, b| a * sigmoid(b)),
        Elementwise::Silu => combine(
            a,
            b,
            y,
            #[inline(always)]
            |a, b| a * Exact::<FUSED>::sigmoid(a) * b,
        ),
        Elementwise::GeluTanh => combine(a, b, y, |a, _| a * sigmoid(1.595_769_2 * (a + 0.044_715 * a * a * a))),
        Elementwise::Gelu => combine(a, b, y, |a, _| a * normal_cdf(a)),
        Elementwise::Rotate => {
            for ((y, [a, b]), [cos, sin]) in y.as_chunks_mut().0.iter_mut().zip(a.as_chunks().0).zip(b.as_chunks().0) {
                *y = [a * cos - b * sin, a * sin + b * cos];
            }
        }
        Elementwise::Situ { gate_limit, up_limit } => {
            for ((y, a), b) in y.iter_mut().zip(a).zip(b) {
                let gate = gate_limit * Exact::<FUSED>::tanh(a * gate_limit.recip());
                let up = up_limit * Exact::<FUSED>::tanh(b * up_limit.recip());
                *y = gate * Exact::<FUSED>::sigmoid(*a) * up;
            }
        }
    }
}

#[inline(always)]
pub fn mix_residuals(blocks: &[f32], running: &[f32], scorer: &[f32], epsilon: f32, y: &mut [f32]) {
    let candidates = blocks.chunks(running.len()).chain([running]);
    let scores: Vec<_> = candidates.clone().map(|x| dot(x, scorer) * inverse_rms(x, epsilon)).collect();
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = scores.iter().map(|score| exp(score - highest)).sum();
    y.fill(0.0);
    for (x, score) in candidates.zip(scores) {
        add_scaled(y, exp(score - highest) / total, x);
    }
}

/// `window` is the rows that the taps meet, oldest first.
#[inline(always)]
pub fn convolve(window: &[&[f32]], taps: &[f32], y: &mut [f32]) {
    y.fill(0.0);
    for (tap, x) in window.iter().enumerate() {
        for ((y, x), taps) in y.iter_mut().zip(*x).zip(taps.chunks_exact(window.len())) {
            *y += x * taps[tap];
        }
    }
    for y in y {
        *y *= sigmoid(*y);
    }
}

/// What one head of KDA is given for one row.
pub struct DeltaStep<'a> {
    pub qkv: [&'a [f32]; 3],
    pub forget: &'a [f32],
    pub bias: &'a [f32],
    pub beta: f32,
    pub log_rate: f32,
    pub lower_bound: Option<f32>,
    pub epsilon: f32,
}

/// `S = diag(decay) S;  S += k (β (v − k S))ᵀ;  y = q S / √dim`, with q and k scaled to unit length.
#[inline(always)]
pub fn delta_step(step: DeltaStep, state: &mut [f32], y: &mut [f32]) {
    let [q, k, v] = step.qkv;
    let dim = y.len();
    let rate = exp(step.log_rate);
    let [q_scale, k_scale] = [q, k].map(|x| 1.0 / (dot(x, x) + step.epsilon).sqrt());
    let mut decay = vec![0.0; dim];
    let softplus = |z: f32| z.max(0.0) + exp(-z.abs()).ln_1p();
    match step.lower_bound {
        Some(bound) => combine(step.forget, step.bias, &mut decay, |f, b| exp(bound * sigmoid(rate * (f + b)))),
        None => combine(step.forget, step.bias, &mut decay, |f, b| exp(-rate * softplus(f + b))),
    }

    let mut surprise = v.to_vec();
    for ((row, k), decay) in state.chunks_exact_mut(dim).zip(k).zip(decay) {
        for (cell, surprise) in row.iter_mut().zip(&mut surprise) {
            *cell *= decay;
            *surprise -= k * k_scale * *cell;
        }
    }
    let write = k_scale * sigmoid(step.beta);
    let read = q_scale / (dim as f32).sqrt();
    y.fill(0.0);
    for ((row, k), q) in state.chunks_exact_mut(dim).zip(k).zip(q) {
        for ((cell, surprise), y) in row.iter_mut().zip(&surprise).zip(&mut *y) {
            *cell += k * write * surprise;
            *y += q * read * *cell;
        }
    }
}

/// Turns the visible scores into their share of all the attention so far, and returns the share that the earlier
/// pages keep. `running` is the highest score and the sum of weights.
#[inline(always)]
pub fn softmax_page(scores: &mut [f32], visible: usize, scale: f32, running: &mut [f32]) -> f32 {
    let (scores, hidden) = scores.split_at_mut(visible);
    hidden.fill(0.0);
    let highest = scores.iter().copied().fold(running[0], f32::max);
    for score in &mut *scores {
        *score = exp((*score - highest) * scale);
    }
    let kept = running[1] * exp((running[0] - highest) * scale);
    let total = kept + sum_of(scores, scores, |weight, _| weight);
    for score in scores {
        *score /= total;
    }
    running.copy_from_slice(&[highest, total]);
    kept / total
}

pub fn route(logits: &[f32], bias: &[f32], scale: f32, y: &mut [f32]) {
    let (ids, weights) = y.split_at_mut(y.len() / 2);
    let scores: Vec<_> = logits.iter().map(|&logit| sigmoid(logit)).collect();
    let mut chosen: Vec<_> = (0..logits.len()).collect();
    chosen.sort_by(|&a, &b| (scores[b] + bias[b]).total_cmp(&(scores[a] + bias[a])));
    chosen.truncate(ids.len());
    chosen.sort();
    let total: f32 = chosen.iter().map(|&expert| scores[expert]).sum();
    for ((id, weight), expert) in ids.iter_mut().zip(weights).zip(chosen) {
        *id = expert as f32;
        *weight = scores[expert] * scale / total;
    }
}

#[inline(always)]
pub fn index_score(queries: &[f32], weights: &[f32], key: &[f32]) -> f32 {
    let mut score = 0.0;
    for (query, weight) in queries.chunks_exact(key.len()).zip(weights) {
        score += weight * dot(query, key).max(0.0);
    }
    score
}

pub fn top_k(scores: &[f32], y: &mut [f32]) {
    let mut columns: Vec<_> = (0..scores.len()).collect();
    // Adding 0 makes -0 equal to it.
    columns
        .select_nth_unstable_by(y.len() - 1, |&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b)));
    columns[..y.len()].sort_unstable();
    y.iter_mut().zip(columns).for_each(|(y, column)| *y = column as f32);
}

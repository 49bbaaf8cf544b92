//! How far a lossy mode is from the exact model. The two take turns, so each has all of the memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

use anyhow::Result;
use moonwell_engine::Token;
use serde_json::{Value, json};

/// The divergence is over so many of the likeliest tokens, and all the rest as one.
pub const LIKELIEST: usize = 1024;
/// f32 logprobs say nothing of a smaller rest.
const LEAST_REST: f64 = 1e-7;

/// The lossy mode's scores, in a temporary file: each token and then the likeliest, with their logprobs.
pub struct Recording(BufWriter<File>);

pub struct Comparison {
    lossy: BufReader<File>,
    count: f64,
    logprob: f64,
    divergence: f64,
    largest: f64,
    agreed: f64,
}

impl Recording {
    pub fn new() -> Result<Self> {
        Ok(Self(BufWriter::new(tempfile::tempfile()?)))
    }

    pub fn add(&mut self, token: &Token) -> Result<()> {
        let pairs = [(token.id, token.logprob)].into_iter().chain(token.top.iter().copied());
        let pairs: Vec<_> = pairs.map(|(id, logprob)| [id, logprob.to_bits()]).collect();
        Ok(self.0.write_all(bytemuck::cast_slice(&pairs))?)
    }

    pub fn compare(self) -> Result<Comparison> {
        let mut file = self.0.into_inner()?;
        file.rewind()?;
        let lossy = BufReader::new(file);
        Ok(Comparison { lossy, count: 0.0, logprob: 0.0, divergence: 0.0, largest: 0.0, agreed: 0.0 })
    }
}

/// Kullback and Leibler's, in nats, over the tokens that both list.
fn divergence(exact: &[(u32, f32)], lossy: &[(u32, f32)]) -> f64 {
    let lossy: HashMap<_, _> = lossy.iter().copied().collect();
    let pairs = exact.iter().filter_map(|(id, own)| Some([*own, *lossy.get(id)?].map(f64::from)));
    let rest = [0, 1].map(|side| (1.0 - pairs.clone().map(|pair| pair[side].exp()).sum::<f64>()).max(LEAST_REST).ln());
    // With the last two terms, which add up to nothing, rounding cannot make any of them negative.
    pairs.chain([rest]).map(|[p, q]| p.exp() * (p - q) + q.exp() - p.exp()).sum()
}

impl Comparison {
    /// The exact model's next token.
    pub fn add(&mut self, exact: &Token) -> Result<()> {
        let mut pairs = vec![[0u32; 2]; 1 + exact.top.len()];
        self.lossy.read_exact(bytemuck::cast_slice_mut(&mut pairs))?;
        let mut top: Vec<_> = pairs.into_iter().map(|[id, bits]| (id, f32::from_bits(bits))).collect();
        let (_, logprob) = top.remove(0);
        let divergence = divergence(&exact.top, &top);
        self.count += 1.0;
        self.logprob += f64::from(logprob);
        self.divergence += divergence;
        self.largest = self.largest.max(divergence);
        self.agreed += f64::from(top[0].0 == exact.top[0].0);
        Ok(())
    }

    pub fn json(&self, mode: &str) -> Value {
        json!({
            "mode": mode, "perplexity": (-self.logprob / self.count).exp(), "mean_divergence": self.divergence / self.count,
            "largest_divergence": self.largest, "top1_agreement": self.agreed / self.count,
        })
    }

    pub fn summary(&self, mode: &str) -> String {
        let perplexity = (-self.logprob / self.count).exp();
        let mean = self.divergence / self.count;
        let agreed = 100.0 * self.agreed / self.count;
        format!(
            "{mode}: perplexity {perplexity:.4}; divergence {mean:.2e} nats, and at most {:.2e}; same likeliest token {agreed:.2}%",
            self.largest
        )
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_divergence_takes_unlisted_tokens_as_one() {
        let [exact, lossy] = [[0.5f32, 0.25], [0.25, 0.25]].map(|own| [(0, own[0].ln()), (1, own[1].ln())]);
        assert!((super::divergence(&exact, &lossy) - 0.25 * 2f64.ln()).abs() < 1e-6);
        assert_eq!(super::divergence(&exact, &exact), 0.0);
    }
}

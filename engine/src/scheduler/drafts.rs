//! Drafting a reply's next tokens, so that one batch can check them all. A draft is kept only if it is the very
//! token that is then chosen, so a drafter can change nothing but the speed.

use crate::runner::Draft;

/// One that reads only tokens.
pub trait Drafter: Send {
    /// Up to `most` tokens to follow these, each with its probability of being right if those before it are. The tokens
    /// start with those of the last call.
    fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<Draft>;
}

/// Two proposals as one: while they agree, the higher probability, and from where they part, the likelier of them.
pub fn merge(a: Vec<Draft>, b: Vec<Draft>) -> Vec<Draft> {
    let agreed = a.iter().zip(&b).take_while(|(a, b)| a.0 == b.0).map(|(a, b)| (a.0, a.1.max(b.1)));
    let mut merged: Vec<_> = agreed.collect();
    let [a, b] = [&a, &b].map(|drafts| &drafts[merged.len()..]);
    let next = |drafts: &[Draft]| drafts.first().map(|(_, probability)| *probability);
    merged.extend(if next(a) >= next(b) { a } else { b });
    merged
}

/// Matches are graded by their length: from 2 tokens, from 3, and so on. Each grade starts out with this probability.
const GRADES: [(usize, f32); 5] = [(2, 0.15), (3, 0.3), (4, 0.5), (8, 0.7), (16, 0.85)];
const LONGEST_MATCH: usize = GRADES[GRADES.len() - 1].0;
/// How far an outcome moves its grade's probability.
const STEP: f32 = 0.15;

/// Copies what followed the last time that the text ended as it does now.
pub struct NGrams {
    probabilities: [f32; GRADES.len()],
    /// The first token that has not been learnt from.
    learnt: usize,
}

fn grade(len: usize) -> Option<usize> {
    GRADES.iter().rposition(|(least, _)| len >= *least)
}

/// Where the latest of the longest earlier matches of the end stops, and its length.
fn longest_match(tokens: &[u32]) -> (usize, usize) {
    let mut best = (0, 0);
    for end in (1..tokens.len()).rev().filter(|end| tokens.last() == Some(&tokens[end - 1])) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let len = pairs.take_while(|(a, b)| a == b).count();
        best = if len > best.1 { (end, len) } else { best };
        if len == LONGEST_MATCH {
            break;
        }
    }
    best
}

impl NGrams {
    pub fn after(prompt: usize) -> Self {
        Self { probabilities: GRADES.map(|(_, probability)| probability), learnt: prompt }
    }
}

impl Drafter for NGrams {
    fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<Draft> {
        // Every token shows whether it would have been guessed, so acceptance is measured at no risk.
        for position in std::mem::replace(&mut self.learnt, tokens.len())..tokens.len() {
            let (end, len) = longest_match(&tokens[..position]);
            if let Some(probability) = grade(len).map(|grade| &mut self.probabilities[grade]) {
                *probability += STEP * (f32::from(tokens[end] == tokens[position]) - *probability);
            }
        }
        let (end, len) = longest_match(tokens);
        tokens[end..]
            .iter()
            .cycle()
            .zip(len..len + most)
            .map_while(|(&token, len)| Some((token, self.probabilities[grade(len)?])))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likelier_proposal_is_followed_from_where_they_part() {
        let long = vec![(1, 0.9), (2, 0.2), (3, 0.5), (4, 0.4)];
        assert_eq!(merge(long.clone(), vec![(1, 0.3), (2, 0.6), (7, 0.8)]), [(1, 0.9), (2, 0.6), (7, 0.8)]);
        assert_eq!(merge(vec![(1, 0.3), (9, 0.1)], long.clone()), long);
        assert_eq!(merge(vec![(1, 0.0)], long.clone()), long);
    }

    #[test]
    fn it_copies_what_followed_the_longest_match() {
        let draft = |tokens: &[u32]| {
            NGrams::after(tokens.len()).draft(tokens, 3).iter().map(|(token, _)| *token).collect::<Vec<_>>()
        };
        assert_eq!(draft(&[1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3]), [4, 5, 9]);
        assert_eq!(draft(&[7, 1, 2, 1, 2]), [1, 2, 1]);
        assert_eq!(draft(&[1, 2, 3, 2]), [0; 0]);
    }

    #[test]
    fn its_confidence_follows_how_often_it_would_have_been_right() {
        let probability = |tokens: Vec<u32>| NGrams::after(1).draft(&[&tokens[..], &[1, 2]].concat(), 1)[0].1;
        assert!(probability((0..20).flat_map(|_| [1, 2, 3]).collect()) > 0.99);
        assert!(probability((0..20).flat_map(|turn| [1, 2, 100 + turn]).collect()) < 0.01);
    }
}

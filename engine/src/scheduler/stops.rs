//! Ending a reply at a text, wherever the tokens' boundaries fall.

#[derive(Default)]
pub struct Stops {
    /// The end of the reply so far, which may turn out to start a stop text.
    held: String,
    /// The one that has ended it.
    pub met: Option<String>,
}

impl Stops {
    /// Takes more of the reply, and returns what is now known to come before any stop text.
    pub fn push(&mut self, texts: &[String], more: &str) -> String {
        let held = &mut self.held;
        let texts = || texts.iter().filter(|text| !text.is_empty());
        held.push_str(more);
        // The one that is complete first, as it would be were the reply cut otherwise.
        let found = texts().filter_map(|text| held.find(text).map(|start| (start + text.len(), start))).min();
        if let Some((end, start)) = found {
            self.met = Some(held[start..end].into());
            held.truncate(start);
            return std::mem::take(held);
        }
        let doubtful = held.char_indices().find(|&(at, _)| texts().any(|text| text.starts_with(&held[at..])));
        held.drain(..doubtful.map_or(held.len(), |(at, _)| at)).collect()
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_text_is_the_same_however_it_arrives(
            texts in prop::collection::vec("[aé月]{0,4}", 0..3),
            pieces in prop::collection::vec("[aé月]{0,3}", 0..8),
        ) {
            let (mut stops, mut text, whole) = (Stops::default(), String::new(), pieces.concat());
            for piece in &pieces {
                if stops.met.is_none() {
                    text += &stops.push(&texts, piece);
                }
            }
            let prefixes = (1..=whole.len()).filter_map(|end| whole.get(..end));
            let mut cuts = prefixes.filter_map(|prefix| {
                texts.iter().filter(|text| !text.is_empty()).filter_map(|text| prefix.strip_suffix(text)).min()
            });
            prop_assert_eq!(text + &stops.finish(), cuts.next().unwrap_or(&whole));
        }
    }
}

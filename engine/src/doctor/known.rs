//! K3's greedy outputs, as other engines' authors have published them. None comes from Moonshot.

use super::{Report, Verdict, request, tokens};
use crate::api::{Engine, Settings};
use crate::error::Result;
use crate::install::Model;

struct Known {
    text: &'static str,
    prompt: &'static [u32],
    output: &'static [u32],
    /// On so many of the first tokens, independent engines agree. The rest are a single report.
    strong: usize,
    credit: &'static str,
}

const KNOWN: [Known; 3] = [
    Known {
        text: "The capital of France is",
        prompt: &[1008, 10484, 318, 15383, 387],
        output: &[17374, 20829, 10, 427, 414, 1008, 606, 142957, 37092, 387, 7081, 306],
        strong: 8,
        credit: "FareedKhan-dev/kimi-k3-in-c and the Clover engine",
    },
    Known {
        text: "$%&'(",
        prompt: &[3, 4, 5, 6, 7],
        output: &[2494, 9, 10],
        strong: 1,
        credit: "FareedKhan-dev/kimi-k3-in-c",
    },
    Known {
        text: "Rain falls",
        prompt: &[91019, 25528],
        output: &[418, 276, 13159, 318, 261, 4645, 316, 62598, 306, 261, 12981, 72919],
        strong: 0,
        credit: "the Clover engine",
    },
];

/// How many tokens they put through the model.
pub fn known_rows() -> usize {
    KNOWN.iter().map(|known| known.prompt.len() + known.output.len() - 1).sum()
}

const REMEDY: &str =
    "see that the model is Kimi K3, and run `moonwell verify`; if that passes, please send us this report";

impl Known {
    fn verdict(&self, ours: std::result::Result<Vec<u32>, String>) -> Verdict {
        let Self { output, credit, .. } = self;
        let (agreed, detail) = match ours {
            Ok(ours) if ours == *output => return Verdict::ok(format!("{ours:?}, as from {credit}")),
            Ok(ours) => {
                let agreed = ours.iter().zip(*output).take_while(|(ours, theirs)| ours == theirs).count();
                (agreed, format!("token {} differs: {ours:?}, against {output:?} from {credit}", agreed + 1))
            }
            Err(cause) if self.strong == 0 => return Verdict::warning(cause, REMEDY),
            Err(cause) => (0, cause),
        };
        if agreed < self.strong {
            return Verdict::failed(detail, REMEDY);
        }
        Verdict::warning(detail, "only one engine has published this token, so either may be right; please tell us")
    }
}

/// An error is one of running the model, and may name its address.
pub fn known_outputs(model: Model, settings: &Settings, report: Report) -> Result<()> {
    let vocabulary = model.config.vocab_size;
    let settings = Settings { approximates: false, context: Some(64), ..settings.expecting(16, 16, KNOWN.len()) };
    let engine = Engine::start(model, &settings)?;
    report(Verdict::ok(&engine.setup().device).of("known outputs", "device"));
    let fits = |known: &&Known| known.prompt.iter().all(|&id| (id as usize) < vocabulary);
    let requests = KNOWN.iter().filter(fits).map(|known| request(known.prompt, known.output.len()));
    let mut replies = engine.submit_together(requests.collect())?.into_iter();
    for known in &KNOWN {
        let ours = match fits(&known).then(|| replies.next()).flatten() {
            Some(reply) => Ok(tokens(reply)?.iter().map(|token| token.id).collect()),
            None => Err(format!("this is not K3, as it has only {vocabulary} tokens")),
        };
        report(known.verdict(ours).of("known outputs", &format!("{:?}", known.text)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Status;
    use crate::support;

    #[test]
    fn only_a_token_that_engines_agree_on_can_fail() {
        for (known, failing) in KNOWN.iter().zip([8, 1, 0]) {
            assert_eq!(known.verdict(Ok(known.output.into())).0, Status::Ok);
            for wrong in 0..known.output.len() {
                let mut ours = known.output.to_vec();
                ours[wrong] += 1;
                assert_eq!(known.verdict(Ok(ours)).0, if wrong < failing { Status::Failed } else { Status::Warning });
            }
        }
    }

    #[test]
    fn the_ids_are_the_published_ones() {
        let Some(folder) = support::k3_data() else { return };
        let published = support::json(folder.join("known-outputs.json"));
        for known in KNOWN {
            let case = published["cases"].as_array().unwrap().iter().find(|case| case["prompt"] == known.text).unwrap();
            assert_eq!(
                serde_json::json!([case["prompt_ids"], case["output_ids"]]),
                serde_json::json!([known.prompt, known.output])
            );
        }
    }
}

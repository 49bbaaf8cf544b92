//! A reply's tokens, written as they come, so that the same request can go on from them after any interruption.
//! `docs/storage.md` has the format.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytemuck::cast_slice;
use moonwell_storage::store::{Lines, Log};
use moonwell_storage::{hexadecimal, lock};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{Archive, Engine};
use crate::runner::{ScoreBits, from_bits, to_bits};
use crate::scheduler::{OnToken, Request, Resumed, Sampling};
use crate::text::Prompt;

const VERSION: u32 = 1;
/// A retry can arrive before its first try is known to have left.
const HANDOVER: Duration = Duration::from_millis(100);

/// For all the choices of one request. Dropping it pauses them, and [`finish`](Self::finish) forgets them.
pub struct Journal {
    /// Stands for the model, the request and its owner.
    pub key: String,
    /// The first choice's, which is that of the reply that was taken up, if one was.
    pub seed: u64,
    /// How many tokens each choice had already.
    pub resumed: Vec<usize>,
    /// Whether a paused reply was left as it is, because it no longer fits the context.
    pub lacks_room: bool,
    log: Arc<Mutex<Option<Log>>>,
    /// The engine writes through these for as long as they are here.
    _writers: Vec<Arc<OnToken>>,
}

/// A line: the choice, a token, and its score.
type Entry = (usize, u32, ScoreBits);

fn hash_request(hash: &mut Sha256, request: &Request) {
    // Taken apart, so that a new field cannot be forgotten.
    let Request {
        prompt: Prompt { tokens, reply, images, grammar },
        max_tokens,
        sampling,
        stop,
        max_calls,
        thinking_budget,
        top_logprobs,
        scores_prompt: _,
        is_private: _,
        is_endless: _,
        resumed: _,
        on_logits: _,
    } = request;
    let Sampling {
        temperature,
        top_k,
        top_p,
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        logit_bias,
        seed: _,
    } = sampling;
    let numbers = [temperature, top_p, min_p, frequency_penalty, presence_penalty, repetition_penalty];
    let digests: Vec<_> = images.iter().map(|image| hexadecimal(&image.digest)).collect();
    let fields = json!([
        [tokens.len(), reply.name(), digests, grammar.as_ref().map(|grammar| grammar.sources())],
        [max_tokens, stop, max_calls, thinking_budget, top_logprobs],
        [numbers.map(|number| number.to_bits()), top_k, logit_bias],
    ]);
    hash.update(fields.to_string());
    hash.update(cast_slice(tokens));
}

fn with_seed(key: &str, seed: u64) -> String {
    format!("{key}-{seed:016x}")
}

/// The longest paused journal whose name starts so, with its seed. A name is a key, a seed, and a number that tells
/// apart those that are live at once.
fn take_up(archive: &Archive, start: &str, is_private: bool) -> Option<(u64, Log, Lines)> {
    let began = Instant::now();
    loop {
        let mut found = archive.starting_with(start, is_private);
        found.retain(|(_, entry)| entry.size > 0);
        found.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.size));
        let claimed = found.iter().find_map(|(logs, entry)| {
            let seed = u64::from_str_radix(entry.name.split('-').nth(1)?, 16).ok()?;
            logs.claim(&entry.name).ok()?.map(|(log, lines)| (seed, log, lines))
        });
        if claimed.is_some() || found.is_empty() || began.elapsed() > HANDOVER {
            return claimed;
        }
        std::thread::sleep(HANDOVER / 10);
    }
}

impl Engine {
    /// Has the choices of one request go on from a paused reply to the same request of the same owner, if there is
    /// one, and write their tokens down. `is_seeded` says that their seeds were asked for, and no others will do.
    #[doc(hidden)]
    pub fn journal(&self, choices: &mut [Request], owner: &str, is_seeded: bool) -> Journal {
        let mut hash = Sha256::new_with_prefix(json!([VERSION, self.setup().weights, owner]).to_string());
        choices.iter().for_each(|request| hash_request(&mut hash, request));
        let key = hexadecimal(&hash.finalize()[..16]);
        let Request { is_private, scores_prompt, sampling: Sampling { seed: asked, .. }, .. } = choices[0];
        let resumed = vec![0; choices.len()];
        let mut journal =
            Journal { key, seed: asked, resumed, lacks_room: false, log: Arc::default(), _writers: Vec::new() };
        // A prompt's scores come before the reply, and saved state keeps those.
        if scores_prompt {
            return journal;
        }
        let with_seed = with_seed(&journal.key, asked);
        let paused = take_up(&self.journals, if is_seeded { &with_seed } else { &journal.key }, is_private);
        let mut tokens = vec![Vec::new(); choices.len()];
        let lines = paused.iter().flat_map(|(.., found)| &found.lines);
        for (choice, id, score) in lines.map_while(|line| serde_json::from_str::<Entry>(line).ok()) {
            tokens.get_mut(choice).into_iter().for_each(|tokens| tokens.push((id, from_bits(&score))));
        }
        let lens = choices.iter().zip(&tokens).filter(|(_, tokens)| !tokens.is_empty());
        let lens = lens.map(|(request, tokens)| self.model().count_tokens(&request.prompt).unwrap_or(0) + tokens.len());
        if let Some(len) = lens.max().filter(|len| *len > self.setup().context) {
            log::warn!(
                "starting afresh, as the paused reply has come to {len} tokens; a larger --context goes on with it"
            );
            journal.lacks_room = true;
            tokens.iter_mut().for_each(Vec::clear);
        }
        let (seed, log) = match paused {
            Some((seed, log, _)) if !journal.lacks_room => (seed, log),
            _ => {
                let claimed = (0..).find_map(|index| self.journals.claim(&format!("{with_seed}-{index}"), is_private));
                let (mut log, _) = claimed.expect("some name is free");
                log.clear();
                (asked, log)
            }
        };
        self.journals.prune();
        journal.seed = seed;
        journal.log = Arc::new(Some(log).into());

        for (index, (request, tokens)) in choices.iter_mut().zip(tokens).enumerate() {
            let writer = journal.writer(index, self.journals.clone());
            journal.resumed[index] = tokens.len();
            request.sampling.seed = request.sampling.seed.wrapping_sub(asked).wrapping_add(seed);
            request.resumed = Resumed { tokens, on_token: Some(Arc::downgrade(&writer)) };
            journal._writers.push(writer);
        }
        journal
    }

    /// Deletes a journal that is paused.
    #[doc(hidden)]
    pub fn forget_journal(&self, key: &str, seed: u64) {
        for (logs, entry) in self.journals.starting_with(&with_seed(key, seed), false) {
            logs.claim(&entry.name).into_iter().flatten().for_each(|(mut log, _)| log.clear());
        }
    }
}

impl Journal {
    fn writer(&self, choice: usize, archive: Arc<Archive>) -> Arc<OnToken> {
        let log = self.log.clone();
        // While the drive is full, as no token may follow a gap.
        let unwritten = Mutex::new(VecDeque::new());
        Arc::new(move |id, score| {
            let entry: Entry = (choice, id, to_bits(score));
            let mut unwritten = lock(&unwritten);
            unwritten.push_back(serde_json::to_string(&entry).expect("it is plain data"));
            while let Some((log, line)) = lock(&log).as_mut().zip(unwritten.front()) {
                match log.append(line) {
                    Ok(()) => drop(unwritten.pop_front()),
                    Err(error) => return archive.warn_of(&error),
                }
            }
        })
    }

    /// The same for a choice's call however often its reply is taken up.
    pub fn call_id(&self, choice: usize, call: usize) -> String {
        hexadecimal(&Sha256::digest(format!("{} {} {choice} {call}", self.key, self.seed))[..12])
    }

    /// Once the reply has been delivered, or can never be.
    pub fn finish(&self) {
        lock(&self.log).take().iter_mut().for_each(Log::clear);
    }
}

//! Moonshot's tokenizer, built from `tiktoken.model`.

use std::collections::HashMap;
use std::ops::Range;

use base64::Engine as _;
use moonwell_storage::Source;
use serde::Deserialize;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{Model as _, SplitDelimiterBehavior, pattern::Pattern};

use crate::checkpoint::files;
use crate::error::{Error, Result};

const RANKS: &str = "tiktoken.model";
const CONFIG: &str = "tokenizer_config.json";
/// The ids after the ranks.
const CONTROL_TOKENS: u32 = 256;
/// Moonshot cuts text after this many characters, and a run of spaces or of other characters after that many.
const LONGEST_CHUNK: usize = 400_000;
const LONGEST_RUN: usize = 25_000;
const LONGEST_TOKEN: usize = 1024;

const PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

pub struct Tokenizer {
    split: Split,
    bpe: BPE,
    /// Every token's bytes, end to end; a control token's are its name.
    bytes: Vec<u8>,
    spans: Vec<Range<u32>>,
    first_control: u32,
}

/// BPE works on strings, so each byte stands as the character with its value.
fn spell(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

impl Tokenizer {
    /// Needs only `tiktoken.model` and `tokenizer_config.json`.
    pub(crate) fn open(source: &dyn Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Config {
            added_tokens_decoder: HashMap<u32, Added>,
        }
        #[derive(Deserialize)]
        struct Added {
            content: String,
        }
        let ranks = files::read(source, RANKS)?.ok_or_else(|| files::missing(source, RANKS))?;
        let mut tokens = parse_ranks(&ranks).map_err(|cause| files::damaged(RANKS, cause))?;
        let mut config: Config = files::read_json(source, CONFIG)?.ok_or_else(|| files::missing(source, CONFIG))?;
        let bpe = build_bpe(&tokens).map_err(|cause| files::damaged(RANKS, cause))?;
        let split = Split::new(SplitPattern::Regex(PATTERN.into()), SplitDelimiterBehavior::Isolated, false);

        let first_control = tokens.len() as u32;
        tokens.extend((first_control..first_control + CONTROL_TOKENS).map(|id| {
            let added = config.added_tokens_decoder.remove(&id);
            added.map_or_else(|| format!("<|reserved_token_{id}|>"), |added| added.content).into_bytes()
        }));
        let spans = tokens.iter().scan(0, |end, token| Some(std::mem::replace(end, *end + token.len() as u32)..*end));
        let spans = spans.collect();
        Ok(Self { split: split.expect("the pattern is valid"), bpe, bytes: tokens.concat(), spans, first_control })
    }

    /// Plain text. It never yields a control token, whatever it spells.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_within(text, usize::MAX)
    }

    /// Gives up as soon as the text is known not to fit a context.
    #[doc(hidden)]
    pub fn encode_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.append(text, &mut ids, context).map(|()| ids)
    }

    pub(super) fn append(&self, text: &str, ids: &mut Vec<u32>, context: usize) -> Result<()> {
        let fail = |cause| Error::Request(format!("cannot tokenize the text: {cause}"));
        // No token is longer, so a huge text need not be looked at.
        let least = ids.len() + text.len() / LONGEST_TOKEN;
        if least > context {
            return Err(Error::TooLong { tokens: least, context });
        }
        for chunk in chunks(text) {
            for ((start, end), _) in (&self.split.regex).find_matches(chunk).map_err(fail)? {
                let tokens = self.bpe.tokenize(&spell(&chunk.as_bytes()[start..end])).map_err(fail)?;
                ids.extend(tokens.iter().map(|token| token.id));
                if ids.len() > context {
                    return Err(Error::TooLong { tokens: ids.len(), context });
                }
            }
        }
        Ok(())
    }

    /// A token's bytes, which need not be whole characters. Empty for an id that the tokenizer does not have.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.spans.get(id as usize).map_or(&[], |span| &self.bytes[span.start as usize..span.end as usize])
    }

    pub(crate) fn is_control(&self, id: u32) -> bool {
        id >= self.first_control
    }

    /// Ids mean different things in different models, so control tokens are found by name.
    pub(crate) fn control(&self, name: &str) -> Option<u32> {
        (self.first_control..self.spans.len() as u32).find(|&id| self.bytes(id) == name.as_bytes())
    }
}

/// Lines of `base64(bytes) rank`, in the order of their ranks.
fn parse_ranks(file: &[u8]) -> std::result::Result<Vec<Vec<u8>>, String> {
    let text = moonwell_storage::decode_file(file).map_err(|cause| cause.to_string())?;
    let lines = text.lines().filter(|line| !line.trim().is_empty()).enumerate();
    let tokens = lines.map(|(rank, line)| {
        let (token, stated) = line.trim().split_once(' ').unwrap_or_default();
        let token = base64::prelude::BASE64_STANDARD.decode(token).ok();
        let token = token.filter(|token| (1..=LONGEST_TOKEN).contains(&token.len()) && stated.parse() == Ok(rank));
        token.ok_or_else(|| format!("it has no valid line for rank {rank}"))
    });
    tokens.collect()
}

/// tiktoken joins whichever two neighbours make the token of lowest rank. As merges, that is every way of cutting
/// each token into two others, in the order of rank.
fn build_bpe(tokens: &[Vec<u8>]) -> tokenizers::Result<BPE> {
    let spellings: Vec<_> = tokens.iter().map(|token| spell(token)).collect();
    let vocabulary: Vocab = spellings.iter().cloned().zip(0..).collect();
    if let Some(byte) = (0..=255).find(|&byte| !vocabulary.contains_key(&spell(&[byte]))) {
        return Err(format!("it has no token for byte {byte}").into());
    }
    let halves = spellings.iter().flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = halves.filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
    let merges = merges.map(|(left, right)| (left.into(), right.into())).collect();
    BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(true).cache_capacity(0).build()
}

fn chunks(text: &str) -> Vec<&str> {
    let mut chunks = Vec::new();
    let mut start = 0;
    let mut run = 0;
    let mut was_space = false;
    for (index, (at, character)) in text.char_indices().enumerate() {
        let is_space = character.is_whitespace() || ('\x1c'..='\x1f').contains(&character);
        run = if is_space == was_space { run + 1 } else { 1 };
        if run > LONGEST_RUN || (index > 0 && index % LONGEST_CHUNK == 0) {
            chunks.push(&text[start..at]);
            start = at;
            run = 1;
        }
        was_space = is_space;
    }
    chunks.push(&text[start..]);
    chunks
}

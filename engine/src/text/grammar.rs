//! Holding a reply to a grammar, with llguidance.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use super::Tokenizer;
use crate::error::{Error, Result};
use crate::open::Model;

/// llguidance follows references by recursion, as deep as the 50,000 parts that it allows a schema.
const STACK: usize = 512 << 20;

/// For all of a reply after its thinking, but the stop token.
pub struct Grammar {
    /// In Lark. The first that compiles is used. A fault waits here, as rendering a prompt needs no grammar.
    sources: Result<Vec<String>>,
    compiled: OnceLock<Result<Mutex<Matcher>>>,
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.sources.fmt(f)
    }
}

impl Grammar {
    pub fn new(sources: Result<Vec<String>>) -> Arc<Self> {
        Arc::new(Self { sources, compiled: OnceLock::new() })
    }

    /// At the start of a reply.
    pub fn matcher(&self, model: &Model) -> Result<Matcher> {
        let compiled = self.compiled.get_or_init(|| {
            let factory = model.parsers.get_or_init(|| factory(model)).as_ref().map_err(Error::clone)?;
            let mut attempts = self.sources.as_ref().map_err(Error::clone)?.iter().map(|lark| compile(factory, lark));
            let first = attempts.next().expect("there is a source");
            first.or_else(|error| attempts.next().unwrap_or(Err(error))).map(Mutex::new)
        });
        Ok(compiled.as_ref().map_err(Error::clone)?.lock().expect("cloning does not panic").deep_clone())
    }
}

fn compile(factory: &ParserFactory, lark: &str) -> Result<Matcher> {
    let compile = || {
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark.into())));
        matcher.compute_mask().map(|_| matcher).map_err(unenforceable)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, compile);
        let thread = thread.map_err(|cause| Error::Device(format!("cannot start a thread ({cause}); try again")))?;
        thread.join().unwrap_or_else(|_| Err(unenforceable("llguidance failed on it")))
    })
}

/// llguidance goes on to quote our grammar, which would mean nothing to the user.
pub fn unenforceable(cause: impl fmt::Display) -> Error {
    let cause = cause.to_string();
    let first = cause.lines().next().unwrap_or_default();
    let cause = match cause.lines().find_map(|line| line.strip_prefix("error: ")) {
        Some(fault) if first.contains("regex parse error") => format!("in a pattern, {fault}"),
        _ => {
            first.split_once("): ").filter(|(place, _)| place.starts_with("at ")).map_or(first, |(_, rest)| rest).into()
        }
    };
    Error::Request(format!("the schema cannot be enforced ({cause}); remove or simplify that part"))
}

fn factory(model: &Model) -> Result<ParserFactory> {
    let (tokenizer, count) = (model.tokenizer.clone(), model.config.vocab_size as u32);
    let stop = model.config.stop_tokens.first().copied().filter(|&stop| stop < count);
    let stop = stop.ok_or_else(|| {
        Error::Unsupported("this model has no stop token, so no reply can be held to a schema".into())
    })?;
    let marker = |id| if tokenizer.is_control(id) { &[TokTrie::SPECIAL_TOKEN_MARKER][..] } else { &[] };
    let words: Vec<_> = (0..count).map(|id| [marker(id), tokenizer.bytes(id)].concat()).collect();
    let vocabulary: TokEnv =
        Arc::new(Vocabulary { trie: TokTrie::from(&TokRxInfo::new(count, stop), &words), tokenizer });
    let mut factory = ParserFactory::new_simple(&vocabulary).map_err(unenforceable)?;
    factory.quiet();
    Ok(factory)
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

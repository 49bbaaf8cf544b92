//! Opening a model: everything that can be checked before any weight is read.

use std::sync::Arc;

use moonwell_storage::store::Home;
use moonwell_storage::{FileInfo, Source, hexadecimal, parallel};
use sha2::{Digest, Sha256};

use super::DraftModel;
use crate::checkpoint::{Config, Tensors};
use crate::error::{Error, Result};
use crate::model::{Network, Tower};
use crate::scheduler::{PlacedImage, Request};
use crate::text::{Prompt, Tokenizer, xtml};
use crate::weights::{Catalog, Loader, Owner, Share, SpineForm};

/// The CPU has answered with a model of fewer bytes than this before a GPU has compiled its kernels.
const SMALL_MODEL: usize = 32 << 20;
const NO_TOWER: &str = "this model has no vision tower that moonwell can run; leave the images out";

/// A checkpoint whose config, tokenizer and shards are all there and agree.
#[derive(Clone)]
pub struct Model {
    /// The published files.
    pub(crate) origin: Arc<dyn Source>,
    /// Where weights are read from: the same, with any converted spine and drafter.
    pub(crate) source: Arc<dyn Source>,
    /// Its address, in a form that means the same from any folder.
    pub(crate) anchor: String,
    /// Stands for the other copies that it is read from, if there are any.
    pub(crate) mirrors: String,
    /// The store that it was opened with, if any.
    pub(crate) home: Option<Home>,
    pub(crate) config: Config,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) network: Arc<Network>,
    pub(crate) tower: Result<Arc<Tower>>,
    pub(crate) drafter: Option<Arc<DraftModel>>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) spine: SpineForm,
    pub(crate) shards: Vec<Arc<str>>,
    /// Of all its tensors.
    pub(crate) bytes: u64,
}

pub(super) fn identity(origin: &dyn Source, shards: &[Arc<str>]) -> Result<String> {
    let shards = parallel::map(origin.parallelism(), shards, |shard| {
        let FileInfo { size, sha256, version, .. } = origin.describe(shard)?;
        let version = sha256.or(version).unwrap_or_else(|| origin.to_string());
        Ok::<_, Error>(format!("{shard} {size} {version} {}\n", origin.fingerprint(shard)?))
    })?;
    Ok(hexadecimal(&Sha256::digest(format!("{}\n{}", origin.fingerprint("config.json")?, shards.concat()))))
}

impl Model {
    pub fn open(source: Arc<dyn Source>) -> Result<Self> {
        Self::open_showing(source, |_| ())
    }

    /// The tensors take much memory and are not kept, so `show` gets the one look at them.
    pub(crate) fn open_showing(source: Arc<dyn Source>, show: impl FnOnce(&Tensors)) -> Result<Self> {
        let config = Config::read(&*source)?;
        let tensors = Tensors::of_model(&*source, &config)?;
        let mut catalog = Catalog::default();
        // First in the catalog, so that reading ahead leads from the tower into the layers, and never the other way.
        let tower = match config.vision {
            Some(vision) => {
                Tower::load(Loader::new(&config, &tensors, &mut catalog).owned_by(Owner::Vision), vision).map(Arc::new)
            }
            None => Err(Error::Unsupported(NO_TOWER.into())),
        };
        if tower.is_err() {
            catalog.matrices.clear();
        }
        let network = Network::load(Loader::new(&config, &tensors, &mut catalog))?;
        show(&tensors);
        let shards = tensors.shards();
        let bytes = tensors.iter().map(|(.., tensor)| tensor.span.len as u64).sum();
        drop(tensors);
        Ok(Self {
            tokenizer: Tokenizer::open(&*source)?.into(),
            origin: source.clone(),
            anchor: source.to_string(),
            mirrors: String::new(),
            home: None,
            source,
            config,
            network: network.into(),
            tower,
            drafter: None,
            catalog: catalog.into(),
            spine: SpineForm::Bf16,
            shards,
            bytes,
        })
    }

    /// A hash that changes when the weights do, without reading them all. What is stored under it must still be found
    /// by later releases.
    #[doc(hidden)]
    pub fn identity(&self) -> Result<String> {
        identity(&*self.origin, &self.shards)
    }

    /// The same for any copy of it, on any machine.
    pub(crate) fn fingerprint(&self) -> Result<String> {
        let files: Vec<_> = self.shards.iter().map(|shard| &**shard).chain(["config.json"]).collect();
        let each = parallel::map(self.origin.parallelism(), &files, |file| self.origin.fingerprint(file))?;
        Ok(hexadecimal(&Sha256::digest(bytemuck::cast_slice(&each))))
    }

    /// What sets the speed of its kernels.
    pub(crate) fn widths(&self) -> [usize; 3] {
        [self.config.hidden_size, self.config.expert_width(), self.config.moe_intermediate_size]
    }

    /// For running, counting, pulling and converting no more than that.
    #[doc(hidden)]
    pub fn with_share(&self, share: Share) -> Self {
        let mut catalog = self.catalog.with_share(share);
        if catalog.remote_experts > 0.0 {
            catalog.count_remote(&*self.source);
        }
        Self { catalog: catalog.into(), ..self.clone() }
    }

    /// Its source's address, with no secret in it.
    pub fn name(&self) -> String {
        self.source.to_string()
    }

    /// What others may be told of it: no folder and no host.
    #[doc(hidden)]
    pub fn public_name(&self) -> String {
        let address = self.name();
        if address.starts_with("hf://") {
            return address;
        }
        let is_url = address.contains("://");
        let path = if is_url { address.split(' ').next().unwrap_or_default() } else { &self.anchor };
        let mut names = path.split('/').skip(if is_url { 3 } else { 0 }).filter(|name| !name.is_empty());
        // Hugging Face's cache has `models--OWNER--NAME/snapshots/COMMIT`, and its mirrors `NAME/resolve/REVISION`.
        let cached = names.clone().find_map(|name| name.strip_prefix("models--")).map(|name| name.replace("--", "/"));
        let last = names.by_ref().take_while(|name| *name != "resolve").filter(|name| *name != "checkpoint").last();
        cached.unwrap_or_else(|| last.unwrap_or("model").into())
    }

    /// The most tokens that it takes, in a prompt and a reply together.
    #[doc(hidden)]
    pub fn longest_context(&self) -> usize {
        self.config.longest_context()
    }

    #[doc(hidden)]
    pub fn spine(&self) -> SpineForm {
        self.spine
    }

    /// The drives that it is read from, if it knows them.
    #[doc(hidden)]
    pub fn drives(&self) -> Vec<moonwell_storage::drives::Drive> {
        self.source.drives()
    }

    /// Whether it is too small for any choice of device or spine to matter.
    #[doc(hidden)]
    pub fn is_small(&self) -> bool {
        self.catalog.bytes() < SMALL_MODEL
    }

    #[doc(hidden)]
    pub fn has_drafter(&self) -> bool {
        self.drafter.is_some()
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub(crate) fn tower(&self) -> Result<&Tower> {
        self.tower.as_deref().map_err(Error::clone)
    }

    /// With every token of its images.
    #[doc(hidden)]
    pub fn count_tokens(&self, prompt: &Prompt) -> Result<usize> {
        Ok(self.lay_out(prompt)?.0.len())
    }

    /// The bytes of its tensors, and how many logits it gives.
    #[doc(hidden)]
    pub fn sizes(&self) -> (u64, usize) {
        (self.bytes, self.config.vocab_size)
    }

    /// A prompt's tokens with each image's pad repeated for all of its rows, and where each image then lies.
    pub(crate) fn lay_out(&self, prompt: &Prompt) -> Result<(Vec<u32>, Vec<PlacedImage>)> {
        if prompt.images.is_empty() {
            return Ok((prompt.tokens.clone(), Vec::new()));
        }
        let patch = self.tower()?.config.patch_size;
        let pad = self.tokenizer.control(xtml::PAD);
        let pads = prompt.tokens.iter().filter(|&&token| Some(token) == pad).count();
        let images = prompt.images.len();
        if pads != images {
            let pad = pad.map_or(xtml::PAD.into(), |id| id.to_string());
            return Err(Error::Request(format!(
                "there are {images} images and {pads} pad tokens; give a token {pad} for each image"
            )));
        }
        let context = self.config.longest_context();
        let mut tokens = Vec::new();
        let mut placed = Vec::new();
        for &token in &prompt.tokens {
            let image = prompt.images.get(placed.len()).filter(|_| Some(token) == pad);
            let places = tokens.len()..tokens.len() + image.map_or(1, |image| image.tokens(patch));
            if places.end > context {
                return Err(Error::TooLong { tokens: places.end, context });
            }
            tokens.resize(places.end, token);
            placed.extend(image.map(|image| (places, image.clone())));
        }
        Ok((tokens, placed))
    }

    /// Refuses a request that no engine could serve with this model.
    pub fn check(&self, request: &Request) -> Result<()> {
        let tokens = &request.prompt.tokens;
        let sampling = &request.sampling;
        let vocabulary = self.config.vocab_size;
        let context = self.config.longest_context();
        let fault = if tokens.is_empty() {
            "the prompt is empty; give at least one token".into()
        } else if let Some((token, _)) = sampling.logit_bias.iter().find(|(token, _)| *token as usize >= vocabulary) {
            format!("logit_bias names token {token}; this model's ids go from 0 to {}", vocabulary - 1)
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            format!("token {token} is out of range; this model's ids go from 0 to {}", vocabulary - 1)
        } else if tokens.len() >= context {
            format!("the prompt has {} tokens and the model takes {context}; shorten it", tokens.len())
        } else {
            self.lay_out(&request.prompt)?;
            return sampling.check();
        };
        Err(Error::Request(fault))
    }
}

//! Converted spines: building them in the store, and reading them in place of the published one.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex};

use moonwell_storage::store::{BlobStore, Home, Recorded, Stamp};
use moonwell_storage::{FileInfo, Source, parallel};
use serde::{Deserialize, Serialize};

use super::Install;
use crate::error::{Error, Result};
use crate::install::Model;
use crate::weights::SpineForm;
use crate::weights::{MatrixEntry, RowBlock};

const SPINES: &str = "spines";

/// For each shard, its row blocks in order: where each starts and ends, and its converted length, or 0 if it has none.
type Manifest = BTreeMap<String, Vec<(u64, u64, usize)>>;

#[derive(Default, Serialize, Deserialize)]
struct Label {
    /// The model's address, and a hash of what it held.
    model: String,
    identity: String,
    /// The conversions that were finished, by the names of their forms.
    forms: Vec<(String, Manifest)>,
}

/// One model's converted spines.
pub struct Spines {
    pub model: String,
    pub forms: Vec<String>,
    pub bytes: u64,
    pub blob_store: BlobStore,
}

impl Spines {
    pub fn all(home: &Home) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for blob_store in home.blob_stores(SPINES) {
            let Some(Label { model, forms, .. }) = blob_store.label()? else { continue };
            let forms = forms.into_iter().map(|(form, _)| form).collect();
            let bytes = blob_store.entries().iter().map(|file| file.size).sum();
            all.push(Self { model, forms, bytes, blob_store });
        }
        Ok(all)
    }
}

impl Install {
    /// The model's address, in a form that means the same from any folder.
    pub(super) fn anchor(&self) -> String {
        let name = self.identity();
        let first = self.copies.local.first().filter(|copy| copy.to_string() == name);
        first.and_then(|copy| copy.folder.as_ref()).map_or(name, Recorded::to_string)
    }

    pub(super) fn spines_blob_store(&self) -> BlobStore {
        self.home.blob_store_for(SPINES, &self.anchor())
    }

    pub(super) fn is_synthetic(&self) -> bool {
        super::synthetic::is_model(&self.identity())
    }

    /// Gives a model the spine that was asked for.
    pub(super) fn with_spine(&self, model: Model) -> Result<Model> {
        let wanted = self.location.spine;
        match wanted {
            SpineForm::Bf16 => return Ok(model),
            SpineForm::Packed | SpineForm::Int8 if self.is_synthetic() => return Ok(model.with_usual_spine(wanted)),
            _ => {}
        }
        let blob_store = self.spines_blob_store();
        let label = match blob_store.label::<Label>() {
            // A folder needs no home.
            Err(moonwell_storage::Error::Io { .. }) if wanted == SpineForm::Auto => Label::default(),
            label => label?.unwrap_or_default(),
        };
        let form = if wanted == SpineForm::Auto { SpineForm::Packed } else { wanted };
        let manifest = label.forms.iter().find(|(name, _)| name == form.name()).map(|(_, manifest)| manifest);
        let fault = match manifest {
            None if wanted == SpineForm::Auto => return Ok(model),
            None => "has not been built",
            Some(_) if label.identity != model.identity()? => "was built from files that have since changed",
            Some(manifest) => return converted(model, form, manifest, blob_store, &label.identity),
        };
        let name = form.name();
        let message =
            format!("the {name} spine of {} {fault}; `moonwell convert --spine {name}` builds it", model.name());
        if wanted != SpineForm::Auto {
            return Err(Error::Request(message));
        }
        log::warn!("using BF16, as {message}");
        Ok(model)
    }

    /// The spines that have been built from these weights, each with whether all its row blocks are still there.
    #[doc(hidden)]
    pub fn built_spines(&self, model: &Model) -> Result<Vec<(SpineForm, bool)>> {
        let blob_store = self.spines_blob_store();
        let Some(label) = blob_store.label::<Label>()? else { return Ok(Vec::new()) };
        let names = HashSet::<_>::from_iter(blob_store.names());
        let is_whole = |form: &str, manifest: &Manifest| {
            // It may have been built for another share.
            let wanted =
                model.catalog.held().flat_map(|it| SpineForm::converted_named(form).map(|form| form.row_blocks(it)));
            let is_listed = |RowBlock { span, .. }: RowBlock| {
                manifest.get(&*span.file).is_some_and(|listed| listed.iter().any(|(start, ..)| *start == span.offset))
            };
            wanted.flatten().all(is_listed)
                && manifest.iter().all(|(file, row_blocks)| {
                    row_blocks
                        .iter()
                        .all(|(start, end, len)| *len == 0 || names.contains(&format!("{form}/{file}/{start}-{end}")))
                })
        };
        let forms =
            label.forms.iter().filter_map(|(form, own)| Some((SpineForm::converted_named(form)?, is_whole(form, own))));
        Ok(if label.identity == model.identity()? { forms.collect() } else { Vec::new() })
    }

    /// Builds a spine from a model that has its published one, or finishes or repairs one. Each of the `workers` needs
    /// about 130 MB. Returns the spine's bytes before and after.
    #[doc(hidden)]
    pub fn convert(
        &self,
        model: &Model,
        form: SpineForm,
        workers: usize,
        on_progress: impl Fn(u64, u64) + Sync,
    ) -> Result<[u64; 2]> {
        if self.is_synthetic() {
            return Err(Error::Request(format!("{} has every spine already; choose one with --spine", model.name())));
        }
        let blob_store = self.spines_blob_store();
        let identity = model.identity()?;
        let _turn = blob_store.take_turn()?;
        let mut label = blob_store.label::<Label>()?.unwrap_or_default();
        if label.identity != identity {
            // The label is emptied first and filled last, so that no row block outlives the weights that it came from.
            blob_store.set_label(&Label::default())?;
            blob_store.empty()?;
            label = Label { model: self.anchor(), identity, forms: Vec::new() };
            blob_store.set_label(&label)?;
        }

        let row_blocks: Vec<_> = model.catalog.held().flat_map(|matrix| form.row_blocks(matrix)).collect();
        self.lay_out_spines(self.unbuilt_bytes(model, form), &[])?;
        let total = row_blocks.iter().map(|row_block| row_block.span.len as u64).sum();
        // A spine stands for the model, whatever mirrors a later run has.
        let has_mirrors = self.copies.all.len() > 1 && self.location.deltafin.is_none();
        let source = if has_mirrors { self.limited(self.first_copy()) } else { model.source.clone() };
        let lengths = parallel::map(workers, &row_blocks, |row_block| {
            convert_row_block(&*source, &blob_store, form, row_block)
                .inspect(|_| on_progress(row_block.span.len as u64, total))
        })?;

        let mut manifest = Manifest::new();
        let mut saved = 0;
        for (RowBlock { span, .. }, len) in row_blocks.iter().zip(lengths) {
            manifest.entry(span.file.to_string()).or_default().push((span.offset, span.range().end, len));
            saved += if len > 0 { span.len - len } else { 0 };
        }
        manifest.values_mut().for_each(|row_blocks| row_blocks.sort_unstable());
        label.forms.retain(|(name, _)| name != form.name());
        label.forms.push((form.name().into(), manifest));
        blob_store.set_label(&label)?;
        self.lay_out_spines(0, &[])?;
        let before = model.catalog.spine_bytes();
        Ok([before, before - saved].map(|bytes| bytes as u64))
    }
}

fn convert_row_block(
    source: &dyn Source,
    blob_store: &BlobStore,
    form: SpineForm,
    RowBlock { span, .. }: &RowBlock,
) -> Result<usize> {
    let name = form.row_block_name(span);
    if let Ok(built) = (blob_store as &dyn Source).read_all(&name, span.len as u64)
        && form.format(span, built.len()).is_some()
    {
        return Ok(built.len());
    }
    let mut bf16 = vec![0; span.len];
    source.read(&span.file, span.offset, &mut bf16)?;
    let Some(encoded) = form.encode(&bf16) else { return Ok(0) };
    blob_store.put(&name, 0o666, |append| append(&encoded))?;
    Ok(encoded.len())
}

/// A model that reads a manifest's row blocks from the blob store.
fn converted(
    mut model: Model,
    form: SpineForm,
    manifest: &Manifest,
    blob_store: BlobStore,
    identity: &str,
) -> Result<Model> {
    for matrix in &mut Arc::make_mut(&mut model.catalog).matrices {
        matrix.converted = listed_row_blocks(form, manifest, matrix).ok_or_else(|| damaged(form, &blob_store))?;
    }
    let source = WithSpine { rest: model.source, blob_store, identity: identity.into(), label: Mutex::default() };
    Ok(Model { source: Arc::new(source), spine: form, ..model })
}

/// `None` unless the manifest's row blocks make up the matrix, or it has none of them.
fn listed_row_blocks(form: SpineForm, manifest: &Manifest, matrix: &MatrixEntry) -> Option<Vec<RowBlock>> {
    let span = &matrix.span;
    let row_bytes = (span.len / matrix.outputs) as u64;
    let listed = manifest.get(&*span.file).into_iter().flatten();
    let mut row_blocks = Vec::new();
    let mut row = 0;
    for &(start, end, len) in listed.filter(|(start, ..)| span.range().contains(start)) {
        let rows = (end.checked_sub(start)? / row_bytes).min((matrix.outputs - row) as u64) as usize;
        let row_block = matrix.published(row..row + rows);
        if rows == 0 || row_block.span.range() != (start..end) {
            return None;
        }
        row_blocks.push(if len == 0 { row_block } else { form.converted(row_block, len)? });
        row += rows;
    }
    [0, matrix.outputs].contains(&row).then_some(row_blocks)
}

fn damaged(form: SpineForm, blob_store: &BlobStore) -> moonwell_storage::Error {
    let name = form.name();
    moonwell_storage::Error::Store(format!(
        "the {name} spine in {blob_store} is damaged; `moonwell convert --spine {name}` repairs it"
    ))
}

struct WithSpine {
    rest: Arc<dyn Source>,
    blob_store: BlobStore,
    identity: String,
    /// The label when it was last found to have that identity.
    label: Mutex<Option<Stamp>>,
}

impl WithSpine {
    /// Another model's row blocks would have the same names, and checksums of their own. They come after their label.
    fn check_label(&self, file: &str) -> moonwell_storage::Result<()> {
        let mut known = moonwell_storage::lock(&self.label);
        let now = self.blob_store.label_stamp();
        let is_known = now.is_some() && now == *known;
        if !is_known && self.blob_store.label::<Label>()?.is_none_or(|label| label.identity != self.identity) {
            return Err(moonwell_storage::Error::changed_in_use(file, &self.blob_store));
        }
        *known = now;
        Ok(())
    }
}

impl fmt::Display for WithSpine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.rest.fmt(f)
    }
}

impl Source for WithSpine {
    fn describe(&self, file: &str) -> moonwell_storage::Result<FileInfo> {
        if SpineForm::parse_row_block_name(file).is_some() {
            self.blob_store.describe(file)
        } else {
            self.rest.describe(file)
        }
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> moonwell_storage::Result<()> {
        let Some((form, ..)) = SpineForm::parse_row_block_name(file) else { return self.rest.read(file, offset, into) };
        let outcome = self.blob_store.read(file, offset, into);
        self.check_label(file)?;
        outcome.map_err(|error| match error {
            moonwell_storage::Error::Io { .. } | moonwell_storage::Error::MissingDrive { .. } => error,
            _ => damaged(form, &self.blob_store),
        })
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> moonwell_storage::Result<()> {
        self.rest.read_hot(file, offset, into)
    }

    fn method(&self) -> Option<String> {
        let own = self.blob_store.method().map(|method| format!("{method} of the spine"));
        self.rest.method().into_iter().chain(own).reduce(|rest, own| format!("{rest}, but {own}"))
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.rest)
    }
}

impl Model {
    /// With the spine that a conversion would probably give. Only the synthetic source can be read so.
    pub(crate) fn with_usual_spine(mut self, form: SpineForm) -> Self {
        for matrix in &mut Arc::make_mut(&mut self.catalog).matrices {
            matrix.converted = form.usual_row_blocks(matrix);
        }
        Self { spine: form, ..self }
    }
}

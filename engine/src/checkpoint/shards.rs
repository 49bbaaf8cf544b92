//! Finding the shards, and reading their headers.

use std::collections::{BTreeSet, HashMap};

use moonwell_storage::{Source, parallel};
use safetensors::tensor::Metadata;

use super::{files, foreign};
use crate::error::{Error, Result, size};

const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE: &str = "model.safetensors";
const MOST_SHARDS: usize = 10_000;
/// The safetensors format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

pub struct Shard {
    pub name: String,
    size: u64,
}

/// Every shard, or an error that names the missing ones.
pub fn find(source: &dyn Source) -> Result<Vec<Shard>> {
    let names = names(source)?;
    let found = parallel::map(source.parallelism(), &names, |name| files::optional(source.describe(name)))?;
    let absent: Vec<_> =
        names.iter().zip(&found).filter(|(_, info)| info.is_none()).map(|(name, _)| &name[..]).collect();
    let listed = match absent[..] {
        [] => {
            let shards = names.into_iter().zip(found.into_iter().flatten());
            return Ok(shards.map(|(name, info)| Shard { name, size: info.size }).collect());
        }
        [first, second, _, _, .., last] => format!("{first}, {second}, ... {last}"),
        _ => absent.join(", "),
    };
    Err(files::missing(source, &format!("{} of its {} shards ({listed})", absent.len(), names.len())))
}

/// One numbered name gives all the others, which saves reading K3's index: 60 MB of names and nothing else.
fn names(source: &dyn Source) -> Result<Vec<String>> {
    let Some(index) = files::optional(source.describe(INDEX))? else {
        if let Some(names) = source.list()?.iter().find_map(|name| series(name)) {
            return Ok(names);
        } else if files::optional(source.describe(SINGLE))?.is_some() {
            return Ok(vec![SINGLE.into()]);
        }
        foreign::check_listing(source)?;
        return Err(files::missing(source, &format!("the weights: there is no {INDEX}, and no shard")));
    };
    let mut start = vec![0; index.size.min(4096) as usize];
    source.read(INDEX, 0, &mut start)?;
    if let Some(names) = String::from_utf8_lossy(&start).split('"').find_map(series) {
        return Ok(names);
    }

    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let index: Index = files::read_json(source, INDEX)?.ok_or_else(|| files::missing(source, INDEX))?;
    match index.weight_map.into_values().collect::<BTreeSet<_>>() {
        names if (1..=MOST_SHARDS).contains(&names.len()) => Ok(names.into_iter().collect()),
        names => Err(files::damaged(INDEX, format!("it lists {} shards", names.len()))),
    }
}

/// The whole series that a name such as `model-00001-of-000096.safetensors` belongs to.
fn series(name: &str) -> Option<Vec<String>> {
    let (number, total) = name.strip_prefix("model-")?.strip_suffix(".safetensors")?.split_once("-of-")?;
    let count = total.parse().ok().filter(|count| (1..=MOST_SHARDS).contains(count))?;
    let digits = Some(number.len()).filter(|&digits| digits < 10)?;
    let names: Vec<_> = (1..=count).map(|n| format!("model-{n:0digits$}-of-{total}.safetensors")).collect();
    names.iter().any(|other| other == name).then_some(names)
}

impl Shard {
    /// The tensors, and the offset that theirs count from.
    pub fn header(&self, source: &dyn Source) -> Result<(Metadata, u64)> {
        let name = &self.name;
        let mut start = [0; 32];
        source.read(name, 0, &mut start[..self.size.min(32) as usize])?;
        files::refuse_pointer(name, &start)?;
        if start.starts_with(b"GGUF") {
            foreign::refuse_gguf()?;
        }
        let len = u64::from_le_bytes(start.as_chunks().0[0]);
        if self.size > 8 && (len > LARGEST_HEADER || start[8] != b'{') {
            return Err(files::damaged(name, "it does not start as a safetensors file does"));
        }
        self.check_not_short(8 + len.max(1))?;

        let mut header = vec![0; len as usize];
        source.read(name, 8, &mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header).map_err(|cause| files::damaged(name, cause))?;
        let end = (8 + len).saturating_add(metadata.data_len() as u64);
        self.check_not_short(end)?;
        if self.size > end {
            return Err(files::damaged(name, format!("it has {} after its last tensor", size(self.size - end))));
        }
        Ok((metadata, 8 + len))
    }

    fn check_not_short(&self, end: u64) -> Result<()> {
        if self.size >= end {
            return Ok(());
        }
        let name = &self.name;
        let lack = size(end - self.size);
        Err(Error::Checkpoint(format!("{name} ends {lack} early (interrupted download?); download it again")))
    }
}

//! The few seeded weights that every tensor is a window on. Each *plane* of them repeats for ever.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use half::bf16;
use moonwell_storage::{Error, Folder, Result, Source, size};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::backend::formats::int8::{self, GROUP};
use crate::backend::formats::packed::{self, Packed};
use crate::checkpoint::Config;
use crate::random::noise;

/// A prime above the vocabulary's size, so that no two rows of the head are alike.
const GROUPS: usize = 262_147;
const EXPERTS: usize = 4;
/// On a drive a plane is repeated up to this, so that the drive's own cache does not hold it.
const FILE_BYTES: usize = 2 << 30;
/// What one core copies at a time.
const PIECE: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plane {
    Bf16,
    /// The same weights packed, and as int8.
    Mantissas,
    Offsets,
    Codes,
    Scales,
    Experts,
    Norms,
    Floats,
}

pub struct Pool {
    /// Of an expert's matrices.
    expert_shape: [usize; 2],
    hidden: usize,
    planes: [OnceLock<Vec<u8>>; 8],
    packed: OnceLock<Vec<u8>>,
    drive: Option<Drive>,
    copiers: Option<ThreadPool>,
}

struct Drive {
    path: PathBuf,
    folder: Folder,
    written: [OnceLock<io::Result<()>>; 8],
}

/// About normal, with a deviation of 1.
fn normal(seed: u64, index: usize) -> f32 {
    let parts: [u16; 4] = bytemuck::cast(noise(seed, index as u64));
    (parts.map(f32::from).iter().sum::<f32>() / 65_535.0 - 2.0) * 3f32.sqrt()
}

fn bf16s(count: usize, value: impl Fn(usize) -> f32) -> Vec<u8> {
    (0..count).flat_map(|index| bf16::from_f32(value(index)).to_le_bytes()).collect()
}

impl Pool {
    /// With a folder, the large planes are read from files there, which are written when they are first needed.
    pub fn new(config: &Config, folder: Option<PathBuf>) -> Result<Self> {
        let drive =
            folder.map(|path| Folder::open(&path).map(|folder| Drive { path, folder, written: Default::default() }));
        // Some cores are left to the engine.
        let copiers = std::thread::available_parallelism().map_or(1, usize::from).min(16) * 3 / 4;
        Ok(Self {
            expert_shape: [config.moe_intermediate_size, config.expert_width()],
            hidden: config.hidden_size,
            planes: Default::default(),
            packed: OnceLock::new(),
            copiers: (copiers > 4).then(|| ThreadPoolBuilder::new().num_threads(copiers).build().ok()).flatten(),
            drive: drive.transpose()?,
        })
    }

    pub fn drive(&self) -> Option<&dyn Source> {
        self.drive.as_ref().map(|drive| &drive.folder as _)
    }

    /// The bytes from one place where a window may start to the next. The first five planes keep in step.
    pub fn grain(&self, plane: Plane) -> u64 {
        let weights: usize = self.expert_shape.iter().product();
        let bytes = match plane {
            Plane::Bf16 => 2 * GROUP,
            Plane::Mantissas | Plane::Codes => GROUP,
            Plane::Offsets => GROUP / 2,
            Plane::Scales | Plane::Norms => 2,
            Plane::Experts => 3 * (weights / 2 + weights / 32),
            Plane::Floats => 4,
        };
        bytes as u64
    }

    pub fn packed(&self) -> &[u8] {
        self.packed.get_or_init(|| packed::encode(self.bytes(Plane::Bf16)).0)
    }

    fn bytes(&self, plane: Plane) -> &[u8] {
        let weights = GROUPS * GROUP;
        let int8 = || int8::encode(self.bytes(Plane::Bf16)).expect("they are finite");
        let own = |make: &dyn Fn() -> Vec<u8>| &self.planes[plane as usize].get_or_init(make)[..];
        match plane {
            // None is so small that it would escape when packed.
            Plane::Bf16 => own(&|| {
                let scale = (self.hidden as f32).sqrt().recip();
                bf16s(weights, |index| Some(normal(1, index)).filter(|z| z.abs() > 1e-3).unwrap_or(1e-3) * scale)
            }),
            Plane::Mantissas => Packed::new(self.packed(), weights).mantissas,
            Plane::Offsets => Packed::new(self.packed(), weights).offsets,
            Plane::Codes => own(&|| int8()[..weights].into()),
            Plane::Scales => own(&|| int8()[weights..][..2 * GROUPS].into()),
            Plane::Experts => own(&|| self.experts()),
            // Their spread makes one layer's input a fair guess at the next one's, and no better than the real model's.
            Plane::Norms => own(&|| bf16s(GROUPS, |index| 1.0 + 0.3 * normal(2, index))),
            Plane::Floats => own(&|| (0..GROUPS).flat_map(|index| (0.5 * normal(3, index)).to_le_bytes()).collect()),
        }
    }

    fn experts(&self) -> Vec<u8> {
        let weights: usize = self.expert_shape.iter().product();
        let mut bytes = Vec::new();
        let least_scale = 124 - self.expert_shape[1].ilog2() as u8 / 2;
        for seed in 10..10 + 3 * EXPERTS as u64 {
            bytes.extend((0..weights as u64 / 16).flat_map(|index| noise(seed, index).to_le_bytes()));
            bytes.extend((0..weights as u64 / 32).map(|index| least_scale + (noise(!seed, index) % 2) as u8));
        }
        bytes
    }

    pub fn read_from_memory(&self, plane: Plane, position: u64, into: &mut [u8]) {
        let bytes = self.bytes(plane);
        for (at, part) in laps(bytes.len(), position, into) {
            part.copy_from_slice(&bytes[at..][..part.len()]);
        }
    }

    /// A drive gives one large read its whole rate, and it takes many cores to copy as fast as the best deliver.
    fn read_on_many_cores(&self, plane: Plane, position: u64, into: &mut [u8]) {
        // Made here, so that no copier waits for it.
        self.bytes(plane);
        let copy = |(index, piece)| self.read_from_memory(plane, position + (index * PIECE) as u64, piece);
        match self.copiers.as_ref().filter(|_| into.len() > PIECE) {
            Some(copiers) => copiers.install(|| into.par_chunks_mut(PIECE).enumerate().for_each(copy)),
            None => copy((0, into)),
        }
    }

    pub fn read(&self, plane: Plane, position: u64, into: &mut [u8]) -> Result<()> {
        let Some(drive) = self.drive.as_ref().filter(|_| !matches!(plane, Plane::Norms | Plane::Floats)) else {
            self.read_on_many_cores(plane, position, into);
            return Ok(());
        };
        let bytes = self.bytes(plane);
        let copies = (FILE_BYTES / bytes.len()).min(128);
        let name = format!("moonwell-synthetic-1-{plane:?}").to_lowercase();
        let path = drive.path.join(&name);
        if let Err(cause) = drive.written[plane as usize].get_or_init(|| write_copies(&path, bytes, copies)) {
            let path = path.display();
            return Err(Error::Store(format!("cannot write {path}: {cause}; name a folder with 10 GB free")));
        }
        laps(copies * bytes.len(), position, into).try_for_each(|(at, part)| drive.folder.read(&name, at as u64, part))
    }
}

/// A read of bytes that repeat every `period`, cut where they start again. Each part comes with its place in them.
fn laps(period: usize, position: u64, into: &mut [u8]) -> impl Iterator<Item = (usize, &mut [u8])> {
    let at = (position % period as u64) as usize;
    let (first, rest) = into.split_at_mut(into.len().min(period - at));
    std::iter::once((at, first)).chain(rest.chunks_mut(period).map(|part| (0, part)))
}

fn write_copies(path: &Path, bytes: &[u8], copies: usize) -> io::Result<()> {
    let len = (copies * bytes.len()) as u64;
    if fs::metadata(path).is_ok_and(|metadata| metadata.len() == len) {
        return Ok(());
    }
    log::info!("writing {} to {}; delete it when you are done", size(len), path.display());
    let mut file = File::create(path)?;
    moonwell_storage::keep_out_of_cache(&file);
    (0..copies).try_for_each(|_| file.write_all(bytes))?;
    moonwell_storage::sync(&file)
}

//! Which size of tile is quickest on a GPU, by a short timing of each. It is remembered, as it takes some seconds.

use std::collections::BTreeMap;
use std::time::Instant;

use moonwell_storage::parallel;
use moonwell_storage::store::Home;
use serde::{Deserialize, Serialize};

use super::pace::{arithmetic, traffic};
use super::start::threads;
use super::tiles::{FEW, Kind, REVISION, Size, Sizes, TILE};
use super::{Gpu, buffer, weights_in};
use crate::backend::{Backend, BatchedGemm, Factor, Format, Groups, Job, Pick, Shapes, Tensor};
use crate::error::Result;

/// A timing is of about so many seconds of work, beside which its submission takes little.
const SAMPLE: f64 = 0.008;
/// The sizes take so many turns, and the best of each counts, as a GPU is slow until it is warm.
const TURNS: usize = 5;
/// Of weights, which a GPU's caches should not hold.
const MOST_BYTES: usize = 256 << 20;
/// K3's usual number in a matrix of the spine. With more, sizes would win that leave a large GPU part idle on those.
const MOST_OUTPUTS: usize = 12_288;
/// With these, the last tiles to run are a small part of all.
const MANY_ROWS: usize = 8 * TILE;

#[derive(Default, Serialize, Deserialize)]
struct Record {
    sizes: BTreeMap<String, Size>,
}

/// Each with the depth that it is timed at.
fn kinds(shapes: &Shapes) -> Vec<(Kind, usize)> {
    let mut kinds = vec![(Kind::BatchedGemm, shapes.rank)];
    for &(format, depth) in &shapes.matrices {
        let (heights, depth) = match format {
            Format::Mxfp4 => (&[1, 8, TILE][..], depth),
            _ => (&[1, 4, 8, 16, FEW, TILE][..], shapes.hidden),
        };
        if kinds.iter().all(|(kind, _)| *kind != Kind::Matmul(format, 1)) {
            kinds.extend(heights.iter().map(|&rows| (Kind::Matmul(format, rows), depth)));
        }
    }
    kinds
}

/// One product, and how often it is repeated.
struct Sample {
    kind: Kind,
    x: Tensor,
    weights: Tensor,
    y: Tensor,
    times: usize,
}

impl Sample {
    /// With about so much [work](super::pace).
    fn new(gpu: &Gpu, (kind, depth): (Kind, usize), work: usize) -> Self {
        let (rows, bytes) = match kind {
            Kind::Matmul(format, rows) => (if rows < TILE { rows } else { MANY_ROWS }, format.bytes(depth)),
            Kind::BatchedGemm => (MANY_ROWS, 4 * depth),
        };
        let each = traffic(bytes).max(arithmetic(2 * rows * depth));
        let most = MOST_BYTES.min(gpu.info.largest_buffer) / bytes.max(4 * rows);
        let most = if matches!(kind, Kind::Matmul(Format::Mxfp4, _)) { most } else { most.min(MOST_OUTPUTS) };
        let outputs = ((work / each).min(most) / TILE).max(1) * TILE;
        // These bytes are an ordinary weight in every format, and values make no difference to the time.
        let filled = |count: usize, width| {
            let (row, rows) = (gpu.upload(&vec![f32::from_bits(0x3c3c_3c3c); width], width), gpu.tensor(count, width));
            gpu.gather(&row, &Pick::all(std::iter::repeat_n(0, count)), &rows);
            rows
        };
        let weights = filled((outputs * bytes).div_ceil(4 * depth), depth);
        let times = (work / (outputs * each)).max(1);
        Self { kind, x: filled(rows, depth), weights, y: gpu.tensor(rows, outputs), times }
    }

    fn seconds(&self, gpu: &mut Gpu, size: Size) -> Result<f64> {
        let Self { x, weights, y, .. } = self;
        gpu.sizes = Sizes::all(size);
        let whole = weights_in(buffer(weights).clone().into(), 0, None);
        let began = Instant::now();
        for _ in 0..self.times {
            match self.kind {
                Kind::Matmul(format, _) => {
                    gpu.matmul(x, &whole, format, &[Job { weights: 0, x_row: 0, y_row: 0, rows: x.count }], y);
                }
                Kind::BatchedGemm => {
                    let (w, groups) = (Factor::F32(weights), Groups::ONE);
                    gpu.batched_gemm(BatchedGemm {
                        x,
                        w,
                        y,
                        transposed: false,
                        accumulate: false,
                        attending: x.count,
                        groups,
                    });
                }
            }
        }
        (gpu as &dyn Backend).finish().map(|()| began.elapsed().as_secs_f64())
    }
}

impl Gpu {
    /// Only what `home` does not remember is timed. A record that cannot be read or written costs only that time.
    pub(super) fn quickest_sizes(&self, shapes: &Shapes, home: Option<&Home>) -> Result<Sizes> {
        let identity = format!("{} {:?} {} {REVISION}", self.info.arithmetic, self.paths, env!("CARGO_PKG_VERSION"));
        let kept = home.map(|home| home.blob_store_for("tiles", &identity));
        let mut record: Record = kept.as_ref().and_then(|kept| kept.label().ok()?).unwrap_or_default();
        let name = |(kind, depth): &(Kind, usize)| match kind {
            Kind::Matmul(format, rows) => format!("{} {rows} x {depth}", format.name()),
            Kind::BatchedGemm => format!("attention x {depth}"),
        };
        let kinds = kinds(shapes);
        let new: Vec<_> = kinds.iter().filter(|kind| !record.sizes.contains_key(&name(kind))).copied().collect();

        let checker = self.checkers();
        let compile = |&kind: &_| {
            let mut gpu = checker();
            let sample = Sample::new(&gpu, kind, 0);
            Size::ALL.into_iter().try_for_each(|size| sample.seconds(&mut gpu, size).map(drop))
        };
        parallel::map(threads(), &new, compile)?;
        for kind in &new {
            record.sizes.insert(name(kind), self.quickest_size(*kind)?);
        }
        if let Some(kept) = kept.filter(|_| !new.is_empty()) {
            let _ = kept.set_label(&record);
        }
        Ok(Sizes { chosen: kinds.iter().map(|kind| (kind.0, record.sizes[&name(kind)])).collect(), ..Sizes::default() })
    }

    fn quickest_size(&self, kind: (Kind, usize)) -> Result<Size> {
        // With no peak, a product goes to its own kernel however few tiles it has.
        let mut gpu = Self::on(self.device.clone(), super::Info { peak: None, ..self.info.clone() }, self.paths);
        let sample = Sample::new(&gpu, kind, (SAMPLE * self.device.pace.peak) as usize);
        (&gpu as &dyn Backend).finish()?;
        let mut quickest = (f64::MAX, Size::Small);
        for size in Size::ALL.repeat(TURNS) {
            let seconds = sample.seconds(&mut gpu, size)?;
            if seconds < quickest.0 {
                quickest = (seconds, size);
            }
        }
        Ok(quickest.1)
    }
}

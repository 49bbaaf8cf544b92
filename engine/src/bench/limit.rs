//! The least that some sweeps could ask of each pipe, were the whole budget given to weights: the spine first, then
//! for each layer the experts that it used last. It owes nothing to what the engine happened to read. Pure logic.

use super::probe::Bandwidths;

/// Bytes.
pub struct Sizes {
    pub spine: u64,
    pub expert: u64,
    /// For weights, in all, and on a discrete GPU.
    pub room: u64,
    pub room_on_device: u64,
}

/// Bytes through each pipe, and operations.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    pub storage: u64,
    pub upload: u64,
    pub memory: u64,
    pub operations: u64,
}

impl Demand {
    /// With the pipe that takes that long.
    pub fn seconds(&self, bandwidths: &Bandwidths) -> (f64, &'static str) {
        let from_host = if bandwidths.cpu.is_some() { "host to GPU, and the CPU's read" } else { "host to GPU" };
        let others = [
            (self.storage as f64 / bandwidths.storage, "storage"),
            (
                bandwidths.upload.map_or(0.0, |rate| self.upload as f64 / (rate + bandwidths.cpu.unwrap_or(0.0))),
                from_host,
            ),
            (self.operations as f64 / bandwidths.peak, "f32 peak"),
        ];
        let memory = (self.memory as f64 / bandwidths.memory, "plain read");
        others.into_iter().fold(memory, |longest, other| if other.0 > longest.0 { other } else { longest })
    }
}

pub struct Replay {
    sizes: Sizes,
    /// Each layer's experts, the last used first.
    layers: Vec<Vec<usize>>,
}

impl Replay {
    pub fn new(sizes: Sizes, layers: usize) -> Self {
        Self { sizes, layers: vec![Vec::new(); layers] }
    }

    /// Adds a sweep that wanted these experts of each layer.
    pub fn add(&mut self, routes: &[Vec<usize>], demand: &mut Demand) {
        let Sizes { spine, expert, room, room_on_device } = &self.sizes;
        let layers = self.layers.len();
        demand.storage += spine.saturating_sub(*room);
        demand.upload += spine.saturating_sub(*room_on_device);
        demand.memory += spine;
        for (layer, (recent, ids)) in self.layers.iter_mut().zip(routes).enumerate() {
            let staging = |room: &u64| (room.saturating_sub(*spine) / expert + layer as u64) as usize / layers;
            let mut wanted = ids.clone();
            wanted.sort_unstable();
            wanted.dedup();
            let is_wanted = |id: &&usize| wanted.binary_search(id).is_ok();
            let missed =
                |staging| (wanted.len() - recent.iter().take(staging).filter(is_wanted).count()) as u64 * expert;
            demand.storage += missed(staging(room));
            demand.upload += missed(staging(room_on_device));
            demand.memory += missed(0);
            *recent = wanted.iter().chain(recent.iter().filter(|id| !is_wanted(id))).copied().collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demand(room: u64, room_on_device: u64) -> Demand {
        let (mut replay, mut demand) =
            (Replay::new(Sizes { spine: 1000, expert: 10, room, room_on_device }, 1), Demand::default());
        [vec![1, 2, 2], vec![2, 3], vec![1, 3]].into_iter().for_each(|ids| replay.add(&[ids], &mut demand));
        demand
    }

    #[test]
    fn the_spine_comes_first_and_then_the_experts_used_last() {
        assert_eq!(demand(900, 100), Demand { storage: 300 + 60, upload: 2700 + 60, memory: 3000 + 60, operations: 0 });
        assert_eq!(demand(1039, 1020), Demand { storage: 30, upload: 40, memory: 3060, operations: 0 });
        let bandwidths = Bandwidths { storage: 1.0, upload: Some(2.0), cpu: None, memory: 1000.0, peak: 1.0 };
        assert_eq!(
            [900, 1039].map(|room| demand(room, room - 19).seconds(&bandwidths)),
            [(360.0, "storage"), (30.0, "storage")]
        );
        assert_eq!(demand(1039, 0).seconds(&bandwidths), (1530.0, "host to GPU"));
        assert_eq!(demand(1039, 0).seconds(&Bandwidths { cpu: Some(4.0), ..bandwidths }).0, 510.0);
    }
}

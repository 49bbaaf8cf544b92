//! What a pull would download, and the space that it needs.

use serde::Serialize;

use super::cache::Ranking;
use super::checksums::Piece;
use super::disk::Volume;
use super::members::volumes;
use super::pull::cut;
use super::{Stored, Want};
use crate::drives::Drive;
use crate::ranges::len;
use crate::{Result, STORED_BLOCK, Source};

/// In bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Cost {
    pub wanted: u64,
    /// What the store lacks of that, and how much of it no local copy has either.
    pub missing: u64,
    pub download: u64,
    /// The most that the pull will take of its drives, and what they have once the caches give way.
    pub space: u64,
    pub free: u64,
    /// What the model has on those drives already.
    #[serde(skip)]
    pub held: u64,
}

impl Cost {
    pub fn shortfall(&self) -> u64 {
        self.space.saturating_sub(self.free)
    }
}

impl Stored {
    /// `from` is the model with all its copies. Whatever the store has on other drives than these is to leave them.
    pub fn cost(&self, wants: &[Want], from: &dyn Source, drives: &[Drive]) -> Result<Cost> {
        let volumes = volumes(drives)?;
        let cluster = volumes.iter().map(|volume| volume.cluster).max().unwrap_or(0);
        let mut near = self.store.roots();
        near.retain(|root| Volume::of(root).is_ok_and(|own| volumes.iter().any(|volume| volume.id == own.id)));
        let is_near = |piece: &Piece| near.iter().any(|root| *piece.root == *root);
        let leaving = self.leaving(drives)?;
        let is_leaving = |piece: &Piece| !piece.is_cached() && leaving.iter().any(|root| *piece.root == *root);
        let has_caches = near.contains(&self.store.folder);
        let mut evictable = if has_caches { Ranking::of(self.neighbours()).bytes } else { 0 };
        let mut cost = Cost::default();
        let mut largest_assembly = 0;
        for (file, info) in self.store.files()? {
            let extents = self.store.rescan(&file)?;
            let want = wants.iter().find(|want| want.file == file);
            let will_assemble = want.is_some_and(Want::is_whole) && !extents.is_assembled;
            let mut rounding = 0;
            for range in want.iter().flat_map(|want| &want.ranges) {
                let gaps = extents.gaps(range.clone());
                let missing: u64 = gaps.iter().map(len).sum();
                rounding += gaps.iter().cloned().flat_map(cut).count() as u64 * (cluster + STORED_BLOCK as u64);
                cost.wanted += len(range);
                cost.missing += missing;
                cost.download += gaps.iter().filter(|gap| !from.holds(&file, (*gap).clone())).map(len).sum::<u64>();
                cost.space += if will_assemble { len(range) - extents.bytes(range.clone(), is_near) } else { missing };
                let promoted = extents.bytes(range.clone(), |piece| piece.is_cached() && is_near(piece));
                evictable = evictable.saturating_sub(promoted);
                cost.held += promoted;
            }
            cost.held += extents.bytes(0..info.size, |piece| !piece.is_cached() && is_near(piece));
            if !will_assemble {
                cost.space += rounding + extents.bytes(0..info.size, |piece| is_leaving(piece) && !is_near(piece));
            }
            let may_move = extents.is_assembled && (drives.len() > 1 || extents.pieces.iter().any(is_leaving));
            if will_assemble || may_move {
                largest_assembly = largest_assembly.max(info.size + rounding);
            }
        }
        // A file lies beside its pieces while it is assembled. Sums and the file system take under a thousandth.
        cost.space += largest_assembly + cost.space / 1000;
        cost.free = volumes.iter().map(|volume| volume.free).sum::<u64>() + evictable;
        Ok(cost)
    }
}

//! Which ranges of a file are on disk: finding them, reading them and adding to them.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::checksums::{self, Kind, Piece};
use super::disk::{self, FOR_ALL, TempFile};
use super::{CACHE, PIECES, STRIPS, Store, cache, drive_of};
use crate::drives::{Strip, queue};
use crate::ranges::{self, cover, len};
use crate::uncached::Method;
use crate::{Error, Result, STORED_BLOCK, Source, lock};

/// A file's pieces when they were last looked for. They may overlap, if two processes fetched at once, or while the
/// file is being moved.
#[derive(Default)]
pub struct ExtentMap {
    /// By their starts, the longer first.
    pub pieces: Vec<Piece>,
    /// How far the pieces up to each one reach.
    reaches: Vec<u64>,
    /// Whether assembled pieces have all of it.
    pub is_assembled: bool,
}

impl ExtentMap {
    pub fn new(mut pieces: Vec<Piece>) -> Self {
        pieces.sort_by_key(|piece| (piece.range.start, std::cmp::Reverse(piece.range.end), !piece.is_assembled()));
        let reaches = pieces.iter().scan(0, |reach, piece| {
            *reach = piece.range.end.max(*reach);
            Some(*reach)
        });
        let map = Self { reaches: reaches.collect(), pieces, is_assembled: false };
        let all = map.pieces.first().filter(|piece| piece.is_assembled()).map(|piece| piece.range.clone());
        Self { is_assembled: all.is_some_and(|all| map.bytes(all.clone(), Piece::is_assembled) == len(&all)), ..map }
    }

    pub fn touching(&self, range: Range<u64>) -> impl Iterator<Item = &Piece> {
        let from = self.reaches.partition_point(|&reach| reach <= range.start);
        let near = self.pieces[from..].iter().take_while(move |piece| piece.range.start < range.end);
        near.filter(move |piece| piece.range.end > range.start)
    }

    pub fn cover(&self, range: Range<u64>, counts: impl Fn(&Piece) -> bool) -> Vec<(Range<u64>, Option<&Piece>)> {
        let mut held = Vec::new();
        for piece in self.touching(range.clone()).filter(|piece| counts(piece)) {
            held.extend(piece.ranges(range.clone()).into_iter().map(|own| (own, piece)));
        }
        held.sort_by_key(|(own, _)| own.start);
        cover(range, held.iter().map(|(own, piece)| (own, *piece)))
    }

    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let stretches = self.cover(range, |_| true).into_iter();
        stretches.filter(|(_, piece)| piece.is_none()).map(|(stretch, _)| stretch).collect()
    }

    /// How much of a range is in pieces that count.
    pub fn bytes(&self, range: Range<u64>, counts: impl Fn(&Piece) -> bool) -> u64 {
        self.cover(range, counts).iter().filter(|(_, piece)| piece.is_some()).map(|(stretch, _)| len(stretch)).sum()
    }
}

/// The ranges that the files in a folder are named for.
fn named_ranges(folder: &Path) -> impl Iterator<Item = Range<u64>> + use<> {
    disk::entries(folder).filter_map(|entry| ranges::parse(entry.file_name().to_str()?))
}

fn pieces_under(root: &Arc<Path>, file: &str, size: u64) -> Vec<Piece> {
    let mut pieces = Vec::new();
    // In the order in which data moves, so that what is moving is not missed in both places.
    for (folder, kind) in [(CACHE, Kind::Cached), (PIECES, Kind::Range)] {
        let ranges = named_ranges(&root.join(folder).join(file)).filter(|range| range.end <= size);
        pieces.extend(ranges.map(|range| Piece::new(root, file, range, kind.clone())));
    }
    let strips = named_ranges(&root.join(STRIPS).join(file)).filter_map(|blocks| Strip::new(size, blocks));
    pieces.extend(strips.map(|strip| Piece::new(root, file, 0..size, Kind::Strip(strip))));
    pieces.extend(Some(Piece::new(root, file, 0..size, Kind::Whole)).filter(|whole| whole.path.is_file()));
    pieces
}

impl Store {
    pub(super) fn extents(&self, file: &str) -> Result<Arc<ExtentMap>> {
        let known = lock(&self.extents).get(file).cloned();
        known.map_or_else(|| self.rescan(file), Ok)
    }

    pub(super) fn rescan(&self, file: &str) -> Result<Arc<ExtentMap>> {
        self.check_drives()?;
        let Some(size) = self.record(file)?.and_then(|record| record.size) else { return Ok(Arc::default()) };
        let pieces = self.roots().into_iter().flat_map(|root| pieces_under(&root.into(), file, size));
        let extents = Arc::new(ExtentMap::new(pieces.collect()));
        lock(&self.extents).insert(file.into(), extents.clone());
        Ok(extents)
    }

    pub(super) fn forget(&self, file: &str) {
        lock(&self.extents).remove(file);
    }

    /// Reads what is here and sound, and returns the ranges that are not.
    pub(super) fn read(&self, file: &str, offset: u64, into: &mut [u8], method: &Method) -> Result<Vec<Range<u64>>> {
        let mut gaps = vec![ranges::of(offset, into)];
        let mut unsound = Vec::new();
        // Another process may have fetched, evicted or assembled since we last looked. What it moves to another drive
        // can even be missed by one look.
        for look in 0..3 {
            if gaps.is_empty() || (look == 2 && self.roots().len() == 1) {
                break;
            }
            let extents = if look == 0 { self.extents(file)? } else { self.rescan(file)? };
            let mut parts = Vec::new();
            for (stretch, piece) in std::mem::take(&mut gaps).into_iter().flat_map(|gap| extents.cover(gap, |_| true)) {
                match piece {
                    Some(piece) => parts.push((stretch, drive_of(&piece.root), piece)),
                    None => gaps.push(stretch),
                }
            }
            let failures = queue::read_parts(parts, offset, into, |piece, offset, bytes| {
                method.note(piece.read(file, offset, bytes)?);
                if piece.is_cached() && self.is_ours {
                    cache::count_use(&piece.path);
                }
                Ok(())
            });
            for (stretch, piece, error) in failures {
                if matches!(error, Error::NotFound { .. }) {
                    gaps.push(stretch);
                } else {
                    self.set_aside(file, piece, error)?;
                    unsound.push(stretch);
                }
            }
            gaps.sort_by_key(|gap| gap.start);
        }
        self.check_unchanged(file)?;
        Ok([gaps, unsound].concat())
    }

    fn set_aside(&self, file: &str, piece: &Piece, error: Error) -> Result<()> {
        self.check_drives()?;
        if !self.is_ours {
            return Err(error);
        }
        log::warn!("{error}; reading those bytes from their source");
        if !piece.is_assembled() && matches!(error, Error::Damaged { .. }) {
            let _ = fs::remove_file(&piece.path);
            self.forget(file);
        }
        Ok(())
    }

    /// It is not flushed: should the power fail, its sums will tell.
    pub(super) fn put(&self, root: &Path, kind: Kind, file: &str, offset: u64, bytes: &[u8]) -> Result<Piece> {
        let piece = Piece::new(&root.into(), file, ranges::of(offset, bytes), kind);
        let mut temp = TempFile::new(root, FOR_ALL)?;
        let padding = &[0; STORED_BLOCK][..checksums::padding(&piece.range) as usize];
        [padding, bytes, &checksums::sums(file, offset, bytes)].iter().try_for_each(|part| temp.write(part))?;
        temp.publish(&piece.path)?;
        self.forget(file);
        Ok(piece)
    }

    /// Reads a range from a source, and keeps it as a piece that is never evicted.
    pub(super) fn fetch(&self, root: &Path, file: &str, range: &Range<u64>, from: &dyn Source) -> Result<Piece> {
        let mut bytes = vec![0; len(range) as usize];
        from.read(file, range.start, &mut bytes)?;
        self.put(root, Kind::Range, file, range.start, &bytes)
    }

    /// Takes the cached pieces that touch some ranges out of eviction's reach.
    pub(super) fn promote(&self, file: &str, wanted: &[Range<u64>]) -> Result<Arc<ExtentMap>> {
        let extents = self.rescan(file)?;
        let mut has_moved = false;
        for piece in wanted.iter().flat_map(|range| extents.touching(range.clone())).filter(|piece| piece.is_cached()) {
            // One that has just been evicted is a gap like any other.
            let _ = disk::move_file(&piece.path, &Piece::new(&piece.root, file, piece.range.clone(), Kind::Range).path);
            has_moved = true;
        }
        if has_moved { self.rescan(file) } else { Ok(extents) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn range() -> impl Strategy<Value = Range<u64>> {
        (0..40u64, 1..20u64).prop_map(|(start, len)| start..start + len)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_cover_has_each_byte_once_and_from_a_piece_if_any_has_it(held in prop::collection::vec(range(), 0..6), wanted in range()) {
            let piece = |range: &Range<u64>| Piece::new(&Path::new("").into(), "", range.clone(), Kind::Range);
            let extents = ExtentMap::new(held.iter().map(piece).collect());
            let cover = extents.cover(wanted.clone(), |_| true);
            let bytes = cover.into_iter().flat_map(|(stretch, piece)| {
                stretch.map(move |at| (at, piece.map(|piece| piece.range.contains(&at))))
            });
            let expected = wanted.map(|at| (at, held.iter().any(|range| range.contains(&at)).then_some(true)));
            prop_assert_eq!(bytes.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
        }
    }
}

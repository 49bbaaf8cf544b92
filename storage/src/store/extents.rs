//! Which ranges of a file are on disk: finding them, reading them and adding to them.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checksums::{self, Piece};
use super::disk::{self, FOR_ALL, TempFile};
use super::{CACHE, CHECKPOINT, PIECES, SUMS, Store, cache};
use crate::ranges::{self, cover, len, part};
use crate::uncached::Method;
use crate::{BLOCK, Error, FileInfo, Result, Source, lock};

/// A file's pieces when they were last looked for. They may overlap, if two processes fetched at once.
#[derive(Default)]
pub struct ExtentMap {
    /// By their starts, the longer first.
    pub pieces: Vec<Piece>,
    /// How far the pieces up to each one reach.
    reaches: Vec<u64>,
}

impl ExtentMap {
    fn new(mut pieces: Vec<Piece>) -> Self {
        pieces.sort_by_key(|piece| (piece.range.start, std::cmp::Reverse(piece.range.end), piece.side_file.is_none()));
        let reaches = pieces.iter().scan(0, |reach, piece| {
            *reach = piece.range.end.max(*reach);
            Some(*reach)
        });
        Self { reaches: reaches.collect(), pieces }
    }

    pub fn whole(&self) -> Option<&Piece> {
        self.pieces.first().filter(|piece| piece.side_file.is_some())
    }

    pub fn touching(&self, range: Range<u64>) -> impl Iterator<Item = &Piece> {
        let from = self.reaches.partition_point(|&reach| reach <= range.start);
        let near = self.pieces[from..].iter().take_while(move |piece| piece.range.start < range.end);
        near.filter(move |piece| piece.range.end > range.start)
    }

    fn cover(&self, range: Range<u64>, counts: impl Fn(&Piece) -> bool) -> Vec<(Range<u64>, Option<&Piece>)> {
        cover(range.clone(), self.touching(range).filter(|piece| counts(piece)).map(|piece| (&piece.range, piece)))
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

fn piece_path(root: &Path, kind: &str, file: &str, range: &Range<u64>) -> PathBuf {
    root.join(kind).join(file).join(format!("{}-{}", range.start, range.end))
}

fn whole(root: &Path, file: &str, size: u64) -> Piece {
    let path = root.join(CHECKPOINT).join(file);
    let side_file = Some(root.join(SUMS).join(file));
    Piece { range: 0..size, path, side_file, is_cached: false }
}

impl Store {
    pub(super) fn extents(&self, file: &str) -> Result<Arc<ExtentMap>> {
        let known = lock(&self.extents).get(file).cloned();
        known.map_or_else(|| self.rescan(file), Ok)
    }

    /// Looks in the order in which data moves, so that what is moving is not missed in both places.
    pub(super) fn rescan(&self, file: &str) -> Result<Arc<ExtentMap>> {
        self.notice_drives();
        self.check_drives()?;
        let Some(size) = self.record(file)?.and_then(|record| record.size) else { return Ok(Arc::default()) };
        let roots = self.roots();
        let mut pieces = Vec::new();
        for (root, kind) in roots.iter().flat_map(|root| [(root, CACHE), (root, PIECES)]) {
            for entry in disk::entries(&root.join(kind).join(file)) {
                let name = entry.file_name();
                let ends = name.to_str().and_then(|name| name.split_once('-'));
                let range = ends.and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
                let Some(range) = range.filter(|range| !range.is_empty() && range.end <= size) else { continue };
                pieces.push(Piece { range, path: entry.path(), side_file: None, is_cached: kind == CACHE });
            }
        }
        pieces.extend(roots.iter().map(|root| whole(root, file, size)).filter(|whole| whole.path.is_file()));
        let extents = Arc::new(ExtentMap::new(pieces));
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
        // Another process may have fetched, evicted or assembled since we last looked.
        for look in [Self::extents, Self::rescan] {
            if gaps.is_empty() {
                break;
            }
            let extents = look(self, file)?;
            for (stretch, piece) in std::mem::take(&mut gaps).into_iter().flat_map(|gap| extents.cover(gap, |_| true)) {
                let Some(piece) = piece else {
                    gaps.push(stretch);
                    continue;
                };
                match piece.read(file, stretch.start, part(into, offset, &stretch)) {
                    Ok(is_direct) => {
                        method.note(is_direct);
                        if piece.is_cached {
                            cache::count_use(&piece.path);
                        }
                    }
                    Err(Error::NotFound { .. }) => gaps.push(stretch),
                    Err(error) => {
                        log::warn!("{error}; reading those bytes from their source");
                        if piece.side_file.is_none() && matches!(error, Error::Damaged { .. }) {
                            let _ = fs::remove_file(&piece.path);
                            self.forget(file);
                        }
                        unsound.push(stretch);
                    }
                }
            }
        }
        self.check_unchanged(file)?;
        Ok([gaps, unsound].concat())
    }

    /// It is not flushed: should the power fail, its sums will tell.
    pub(super) fn put(&self, root: &Path, kind: &str, file: &str, offset: u64, bytes: &[u8]) -> Result<PathBuf> {
        let range = ranges::of(offset, bytes);
        let mut temp = TempFile::new(root, FOR_ALL)?;
        let parts = [&[0; BLOCK][..checksums::padding(&range) as usize], bytes, &checksums::sums(file, offset, bytes)];
        parts.iter().try_for_each(|part| temp.write(part))?;
        let path = piece_path(root, kind, file, &range);
        temp.publish(&path)?;
        self.forget(file);
        Ok(path)
    }

    /// Reads a range from a source, and keeps it as a piece that is never evicted.
    pub(super) fn fetch(&self, root: &Path, file: &str, range: &Range<u64>, from: &dyn Source) -> Result<()> {
        let mut bytes = vec![0; len(range) as usize];
        from.read(file, range.start, &mut bytes)?;
        self.put(root, PIECES, file, range.start, &bytes).map(drop)
    }

    /// Takes the cached pieces that touch some ranges out of eviction's reach.
    pub(super) fn promote(&self, file: &str, wanted: &[Range<u64>]) -> Result<Arc<ExtentMap>> {
        let extents = self.rescan(file)?;
        let mut has_moved = false;
        for piece in wanted.iter().flat_map(|range| extents.touching(range.clone())).filter(|piece| piece.is_cached) {
            // One that has just been evicted is a gap like any other.
            let _ = disk::move_file(&piece.path, &piece_path(&self.folder, PIECES, file, &piece.range));
            has_moved = true;
        }
        if has_moved { self.rescan(file) } else { Ok(extents) }
    }

    /// Writes a file whole, checks it against its published sha256, and only then drops its pieces.
    /// Returns whether it matched.
    pub(super) fn assemble(
        &self,
        root: &Path,
        file: &str,
        info: &FileInfo,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        let mut data = TempFile::new(root, FOR_ALL)?;
        let (sums, sha256) = checksums::digest(file, info.size, |offset, bytes| {
            read(offset, bytes)?;
            data.write(bytes)
        })?;
        if !info.admits(&sha256) {
            return Ok(false);
        }
        let path = root.join(CHECKPOINT).join(file);
        disk::write(root, &root.join(SUMS).join(file), FOR_ALL, &sums)?;
        data.flush()?.publish(&path)?;
        // The rename must be on the disk before the pieces leave it. Not every file system can promise that.
        let _ = path.parent().map(|folder| fs::File::open(folder)?.sync_all());
        self.drop_pieces(file);
        Ok(true)
    }

    pub(super) fn drop_pieces(&self, file: &str) {
        for root in self.roots() {
            for kind in [PIECES, CACHE] {
                let _ = disk::remove_files(&root.join(kind).join(file), |name| disk::is_pair(name, 10));
            }
        }
        self.forget(file);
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
            let piece = |range: &Range<u64>| Piece { range: range.clone(), path: "".into(), side_file: None, is_cached: false };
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

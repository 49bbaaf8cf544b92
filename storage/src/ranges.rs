//! Arithmetic on ranges of a file's bytes.

use std::ops::Range;

pub fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// From `START-END`, if that is not empty.
pub fn parse(name: &str) -> Option<Range<u64>> {
    let (start, end) = name.split_once('-')?;
    let range = start.parse().ok()?..end.parse().ok()?;
    (!range.is_empty()).then_some(range)
}

/// The range that a buffer for `offset` onwards stands for.
pub(crate) fn of(offset: u64, buffer: &[u8]) -> Range<u64> {
    offset..offset + buffer.len() as u64
}

/// The part of a buffer for `offset` onwards that a range falls on.
pub fn part<'a>(buffer: &'a mut [u8], offset: u64, range: &Range<u64>) -> &'a mut [u8] {
    &mut buffer[(range.start - offset) as usize..(range.end - offset) as usize]
}

/// Consecutive parts of `step` bytes. The last may be shorter.
pub(crate) fn steps(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(step as usize).map(move |start| start..range.end.min(start + step))
}

/// A range cut into stretches, each with the holder that has it, if one does. They touch it, and come by their starts.
pub fn cover<'a, T>(
    range: Range<u64>,
    holders: impl Iterator<Item = (&'a Range<u64>, T)>,
) -> Vec<(Range<u64>, Option<T>)> {
    let mut stretches = Vec::new();
    let mut at = range.start;
    for (held, holder) in holders {
        let start = held.start.max(at);
        let end = held.end.clamp(at, range.end);
        stretches.extend([(at..start, None), (start..end, Some(holder))]);
        at = end;
    }
    stretches.push((at..range.end, None));
    stretches.retain(|(stretch, _)| !stretch.is_empty());
    stretches
}

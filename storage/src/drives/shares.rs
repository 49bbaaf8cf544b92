//! How much of a model each drive is given, and how long reading then takes. Pure logic.

use super::Drive;

/// A drive that is so many times slower than the best would only hold up the reads that it joined.
const TOO_SLOW: u64 = 8;
/// Moving a model is worth no smaller gain than this.
const WORTH_MOVING: f64 = 1.05;

fn rate(drive: &Drive) -> f64 {
    drive.rate.max(1) as f64
}

/// What each may be given of so many bytes. If they do not fit above the floors, those all give way alike.
fn rooms(drives: &[Drive], bytes: f64) -> Vec<f64> {
    let floor = |drive: &Drive| drive.floor.min(drive.room) as f64;
    let spare = drives.iter().map(|drive| drive.room as f64).sum::<f64>() - bytes;
    let kept = (spare / drives.iter().map(floor).sum::<f64>().max(1.0)).clamp(0.0, 1.0);
    drives.iter().map(|drive| drive.room as f64 - kept * floor(drive)).collect()
}

/// Divides bytes by speed, as far as there is room. What there is no room for goes by speed too.
fn divide(drives: &[Drive], rooms: &[f64], mut bytes: f64) -> Vec<f64> {
    let mut order: Vec<_> = (0..drives.len()).collect();
    order.sort_by(|&a, &b| (rooms[a] / rate(&drives[a])).total_cmp(&(rooms[b] / rate(&drives[b]))));
    let all: f64 = drives.iter().map(rate).sum();
    let mut left = all;
    let mut parts = vec![0.0; drives.len()];
    for index in order {
        parts[index] = (bytes * rate(&drives[index]) / left).min(rooms[index]).max(0.0);
        bytes -= parts[index];
        left -= rate(&drives[index]);
    }
    parts.iter().zip(drives).map(|(part, drive)| part + bytes.max(0.0) * rate(drive) / all).collect()
}

fn less(rooms: &[f64], taken: &[f64]) -> Vec<f64> {
    rooms.iter().zip(taken).map(|(room, taken)| room - taken).collect()
}

fn takes_copies(drive: &Drive, all: &[Drive]) -> bool {
    all.iter().all(|other| other.rate / TOO_SLOW <= drive.rate)
}

/// Sets each drive's part of the shards and of a converted spine, which have so many bytes. Shares that the drives
/// have already are kept if they are nearly as good.
pub fn share_out(drives: &mut [Drive], shards: u64, spine: u64) {
    let [shard_bytes, spine_bytes] = [shards.max(1), spine].map(|bytes| bytes as f64);
    let rooms = rooms(drives, shard_bytes + spine_bytes);
    let mut held = divide(drives, &rooms, spine_bytes);
    let parts = divide(drives, &less(&rooms, &held), shard_bytes);
    // A byte of the spine is read far more often than one of an expert, so a drive that is short of room takes those.
    let all: f64 = drives.iter().map(rate).sum();
    let mut spare = (rooms.iter().sum::<f64>() - shard_bytes - spine_bytes).max(0.0);
    for (index, drive) in drives.iter().enumerate() {
        if parts[index] < 0.99 * shard_bytes * rate(drive) / all && takes_copies(drive, drives) {
            let more = (spine_bytes.min(rooms[index]) - held[index]).clamp(0.0, spare);
            held[index] += more;
            spare -= more;
        }
    }
    let mut anew = drives.to_vec();
    for (drive, part) in anew.iter_mut().zip(divide(drives, &less(&rooms, &held), shard_bytes)) {
        drive.share = part / shard_bytes;
    }
    share_spine(&mut anew, shards, spine);

    let is_whole = (drives.iter().map(|drive| drive.share).sum::<f64>() - 1.0).abs() < 1e-6;
    let fits = |(drive, room): (&Drive, &f64)| drive.share * shard_bytes <= (drive.room as f64).midpoint(*room);
    share_spine(drives, shards, spine);
    let is_slower = |spine| seconds(drives, 1.0, spine) > WORTH_MOVING * seconds(&anew, 1.0, spine);
    if !is_whole || !drives.iter().zip(&rooms).all(fits) || is_slower(0.0) || is_slower(spine_bytes.min(2.0)) {
        drives.clone_from_slice(&anew);
    }
}

/// Sets each drive's part of a converted spine, beside its share of so many bytes of shards. Spare room takes second
/// copies, so that a row block can come from whichever drive is not busy with experts.
pub fn share_spine(drives: &mut [Drive], shards: u64, spine: u64) {
    let bytes = spine.max(1) as f64;
    let taken: Vec<_> = drives.iter().map(|drive| drive.share * shards as f64).collect();
    let rooms = less(&rooms(drives, shards as f64 + bytes), &taken);
    let mut start = 0.0;
    for (index, part) in divide(drives, &rooms, bytes).into_iter().enumerate() {
        let held = if takes_copies(&drives[index], drives) { rooms[index].min(bytes).max(part) } else { part };
        // A hair more, so that rounding leaves no position out.
        drives[index].spine = start..start + held / bytes * (1.0 + 1e-9);
        start += part / bytes;
    }
}

/// Whether the shards alone leave some drive idle for long.
pub fn are_unequal(drives: &[Drive]) -> bool {
    seconds(drives, drives.iter().map(rate).sum(), 0.0) > 1.1
}

/// The least time in which so many bytes of the shards and of a converted spine can be read.
pub fn seconds(drives: &[Drive], shards: f64, spine: f64) -> f64 {
    let spine_read_in = |seconds: f64| -> f64 {
        let own = |drive: &Drive| (seconds * rate(drive) - drive.share * shards).min(drive.spine_share() * spine);
        drives.iter().map(own).sum()
    };
    let mut least = drives.iter().map(|drive| drive.share * shards / rate(drive)).fold(0.0, f64::max);
    let mut most = least + drives.iter().map(|drive| spine / rate(drive)).fold(0.0, f64::max);
    for _ in 0..60 {
        let middle = least.midpoint(most);
        *(if spine_read_in(middle) >= spine { &mut most } else { &mut least }) = middle;
    }
    most
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SHARDS: u64 = 1_560_000_000_000;
    const SPINE: u64 = 84_000_000_000;

    fn shared_out(text: &str) -> Vec<Drive> {
        let mut drives: Vec<_> = text.split(' ').map(|drive| Drive::described(drive).unwrap()).collect();
        share_out(&mut drives, SHARDS, SPINE);
        drives
    }

    #[test]
    fn rates_add_up_and_a_small_fast_drive_takes_the_spine() {
        let equal = shared_out("7GB/s:500GB 7GB/s:500GB 7GB/s:500GB 7GB/s:500GB");
        assert!((seconds(&equal, 28e9, 0.0) - 1.0).abs() < 1e-6 && equal[0].spine_share() < 1.0);
        let unequal = shared_out("6.6GB/s:300GB 3GB/s:1TB 3GB/s:1TB");
        assert!(unequal[0].share < 0.15 && unequal[0].spine_share() >= 1.0);
        assert!((seconds(&unequal, 25.8e9, 39e9) - 64.8 / 12.6).abs() < 1e-6);
        assert!(seconds(&unequal, 25.8e9, 0.0) > 0.85 * 25.8 / 6.0);
        assert!(shared_out("7GB/s 0.1GB/s")[1].spine_share() < 0.02, "a slow drive has no second copies");
    }

    #[test]
    fn a_model_is_moved_only_for_a_gain_or_for_room() {
        let before = shared_out("4GB/s:2TB 2GB/s:2TB");
        let share_after = |change: fn(&mut Drive)| {
            let mut drives = before.clone();
            change(&mut drives[1]);
            share_out(&mut drives, SHARDS, SPINE);
            drives[1].share
        };
        assert_eq!(share_after(|drive| drive.rate += 100_000_000), before[1].share);
        assert!((share_after(|drive| drive.rate *= 2) - 0.5).abs() < 1e-6);
        assert!(share_after(|drive| drive.room /= 5) < 0.25);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn all_is_placed_and_what_fits_the_drives_together_fits_each(
            sizes in prop::collection::vec((1..100u64, 0..1500u64), 1..6),
            position in 0.0..1.0f64,
        ) {
            let text: Vec<_> = sizes.iter().map(|(rate, free)| format!("{rate}00MB/s:{free}GB")).collect();
            let drives = shared_out(&text.join(" "));
            prop_assert!((drives.iter().map(|drive| drive.share).sum::<f64>() - 1.0).abs() < 1e-9);
            prop_assert!(drives.iter().any(|drive| drive.has_row_block(position)));
            let taken = |drive: &Drive| drive.share * SHARDS as f64 + drive.spine_share() * SPINE as f64;
            let fits = drives.iter().map(|drive| drive.room).sum::<u64>() >= SHARDS + SPINE;
            prop_assert!(!fits || drives.iter().all(|drive| taken(drive) <= drive.room as f64 + 1e3), "{drives:?}");
        }
    }
}

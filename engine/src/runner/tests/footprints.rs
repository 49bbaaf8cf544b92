//! The memory that is planned, against what is allocated.

use super::*;
use crate::backend::tests::peak_of_rows;
use crate::image::Pixels;

#[test]
fn the_footprint_covers_what_a_batch_allocates() {
    for (preset, count) in
        [("k3-tiny", 1), ("k3-tiny", 900), ("k31-tiny", 900), ("linear-tiny", 40), ("linear-tiny", 900)]
    {
        let (model, page) = (open(&support::fixture(preset)).0, 64);
        let (ex, _) = &mut model.load(cpu(2), &Settings { page, ..Settings::default() }).unwrap();
        let mut run = || {
            let chunks = vec![chunk(KvCache::default(), &vec![7; count])];
            let batch = Batch::start(ex, &model.network, chunks, Vec::new()).unwrap();
            complete(ex, &model, batch, 1).unwrap();
        };
        // The most experts run together once they are all in memory. Until then, that depends on when reads end.
        let peak = peak_of_rows(&mut run).max(peak_of_rows(run));
        let need = footprint(&model.config, None, page);
        let planned = need.batch
            + need.sequence
            + count * (need.token + need.position)
            + count.min(need.query_block) * need.query;
        assert!((planned / 2..=planned).contains(&peak), "{preset}, {count} rows: {peak} of {planned}");
    }
}

#[test]
fn the_footprint_covers_what_the_vision_tower_allocates() {
    let (model, pixels) =
        (open(&support::fixture("k3-tiny")).0, Pixels { width: 560, height: 420, rgb: vec![9; 3 * 560 * 420] });
    let (ex, plan) = &mut model.load(cpu(2), &Settings::default()).unwrap();
    let (peak, planned) =
        (peak_of_rows(|| drop(model.tower().unwrap().encode(ex, &pixels, || true))), 300 * plan.footprint.image_token);
    assert!((planned / 2..=planned).contains(&peak), "{peak} of {planned}");
}

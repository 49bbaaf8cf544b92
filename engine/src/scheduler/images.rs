//! Taking a sweep's images through the tower, in the memory that its rows will have.

use std::ops::Range;

use super::{Generation, Scheduler};
use crate::backend::Rows;
use crate::error::Result;
use crate::image::Image;

impl Scheduler {
    /// The rows of the images among some positions, each with its first row. `None` if the client left meanwhile.
    pub(super) fn see(
        &mut self,
        generation: &Generation,
        positions: &Range<usize>,
    ) -> Result<Option<Vec<(usize, Rows)>>> {
        let mut all = Vec::new();
        for (places, image) in &generation.images {
            let part = places.start.max(positions.start)..places.end.min(positions.end);
            if part.is_empty() {
                continue;
            }
            let rows = match self.last_image.take().filter(|(digest, _)| *digest == image.digest) {
                Some((_, rows)) => Some(rows),
                None => self.run_tower(generation, image, places.len())?,
            };
            let Some(rows) = rows else { return Ok(None) };
            all.push((part.start - positions.start, rows.rows(part.start - places.start..part.end - places.start)));
            self.last_image = (part.end < places.end).then_some((image.digest, rows));
        }
        Ok(Some(all))
    }

    fn run_tower(&mut self, generation: &Generation, image: &Image, tokens: usize) -> Result<Option<Rows>> {
        let (tower, work) = (self.model.tower()?, &self.plan.work);
        let pixels = image.pixels(tower.config.patch_size)?;
        self.kept.leave_rows(0, &self.plan);
        let left_over = work.image_bytes.saturating_sub(tokens * self.plan.footprint.image_token);
        self.pass.backend.keep_spare(work.spare_bytes.min(left_over));
        let rows = tower.see(&mut self.pass, &pixels, || !generation.is_cancelled());
        self.pass.backend.keep_spare(work.spare_bytes);
        rows
    }
}

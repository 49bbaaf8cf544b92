//! Opening a GPU, and trusting it only as far as it passes the self-check.

use std::cell::RefCell;

use super::device::{self, Device};
use super::pool::Pool;
use super::recorder::Recorder;
use super::{Gpu, Paths};
use crate::backend::{APPROXIMATE, Backend, Shapes, check};
use crate::error::{Error, Result};

/// From the fastest to the safest, each with what to tell the user.
const LADDER: [(Paths, &str); 4] = [
    (Paths { f16_subnormals: true, many_rows: true }, ""),
    (Paths { f16_subnormals: false, many_rows: true }, "decoding experts by slower arithmetic"),
    (Paths { f16_subnormals: true, many_rows: false }, "using only the one-row kernels, which read prompts slowly"),
    (Paths { f16_subnormals: false, many_rows: false }, "using only the plainest kernels, which are slow"),
];

impl Gpu {
    /// `None` if there is no GPU. Nothing has been checked yet.
    pub fn find(allow_software: bool, wants_matrix_units: bool) -> Result<Option<Self>> {
        let Some(adapter) = device::find_adapter(allow_software) else { return Ok(None) };
        let device = Device::open(&adapter, wants_matrix_units)?;
        let (info, recorder) = (device::describe(&adapter), RefCell::new(Recorder::new(&device)));
        Ok(Some(Self { device, info, paths: LADDER[0].0, pool: Pool::default(), recorder }))
    }

    /// Takes the fastest paths that pass, and returns a warning if those are not the fastest of all.
    pub fn self_check(&mut self, twin: &dyn Backend, shapes: &Shapes) -> Result<Option<String>> {
        climb_down(|paths| {
            self.paths = paths;
            check(self, twin, shapes, 1)
        })
    }

    /// From now on, multiplies many rows at once in 16 bits, if it was opened with matrix units and they pass the check.
    pub fn approximate(&mut self, twin: &dyn Backend, shapes: &Shapes) -> Result<()> {
        if self.has_matrix_units() && self.paths.many_rows {
            let exact = self.info.arithmetic.clone();
            self.info.arithmetic += APPROXIMATE;
            if check(self, twin, shapes, 1)?.is_some() {
                self.info.arithmetic = exact;
            }
        }
        Ok(())
    }

    pub fn has_matrix_units(&self) -> bool {
        self.device.approximation.is_some()
    }
}

fn climb_down(mut fault_with: impl FnMut(Paths) -> Result<Option<String>>) -> Result<Option<String>> {
    let Some(fault) = fault_with(LADDER[0].0)? else { return Ok(None) };
    let failure = format!("the GPU failed its self-check ({fault})");
    for (paths, remedy) in &LADDER[1..] {
        if fault_with(*paths)?.is_none() {
            return Ok(Some(format!("{failure}; {remedy}. Results stay exact; please report this")));
        }
    }
    Err(Error::Device(format!("{failure}; please report this, and use --device cpu meanwhile")))
}

#[cfg(test)]
impl Gpu {
    /// Makes the engine treat this GPU as one with this kind of memory.
    pub fn pretend(mut self, memory: crate::backend::Memory) -> Self {
        self.info.memory = memory;
        self
    }

    /// Runs `test` with each choice of paths.
    pub fn with_each_path(&mut self, mut test: impl FnMut(&Self)) {
        for (paths, _) in LADDER.iter().rev() {
            self.paths = *paths;
            test(self);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(is_broken: fn(Paths) -> bool) -> (Paths, Result<Option<String>>) {
        let mut last = LADDER[0].0;
        let outcome = climb_down(|paths| {
            last = paths;
            Ok(is_broken(paths).then(|| "the fault".into()))
        });
        (last, outcome)
    }

    #[test]
    fn a_failed_check_is_reported_and_only_the_broken_path_is_given_up() {
        assert!(matches!(outcome(|_| false), (Paths { f16_subnormals: true, many_rows: true }, Ok(None))));
        let (paths, warning) = outcome(|paths| paths.f16_subnormals);
        assert_eq!(paths, Paths { f16_subnormals: false, many_rows: true });
        assert!(warning.unwrap().unwrap().contains("self-check (the fault); decoding experts"));
        assert_eq!(outcome(|paths| paths.many_rows).0, Paths { f16_subnormals: true, many_rows: false });
        assert!(outcome(|_| true).1.unwrap_err().to_string().contains("--device cpu"));
    }
}

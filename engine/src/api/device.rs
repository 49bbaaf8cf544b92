//! Which chip does the arithmetic.

use std::rc::Rc;
use std::time::Instant;

use super::{Device, Settings};
use crate::backend::gpu::{Gpu, Wanted, adapters};
use crate::backend::{Backend, Info, Memory, Shapes, cpu};
use crate::error::{Error, Result, size};
use crate::install::Model;
use crate::runner::shapes;
use crate::weights::Machine;

/// A GPU is kept unless the CPU is so many times as fast, as it also leaves the cores to other work.
const CLEARLY: f64 = 1.2;

/// Each with its number.
pub fn gpu_names() -> Vec<String> {
    adapters().iter().enumerate().map(|(number, adapter)| format!("{number} ({})", adapter.name)).collect()
}

impl Settings {
    /// The numbers of those to use beside the first device.
    pub(crate) fn other_gpus(&self, model: &Model, first: &Info) -> Vec<usize> {
        if !self.gpus.is_empty() || model.is_small() || !matches!(first.memory, Memory::Discrete { .. }) {
            return self.gpus.iter().skip(1).copied().filter(|_| first.memory != Memory::Host).collect();
        }
        // A card that has two drivers is listed twice.
        let all = adapters();
        let is_new =
            |number: &usize| all[..*number].iter().all(|it| it.slot.is_empty() || it.slot != all[*number].slot);
        (1..all.len()).filter(|&number| all[number].is_discrete).filter(is_new).collect()
    }
}

pub fn open_backend(model: &Model, settings: &Settings, warnings: &mut Vec<String>) -> Result<Rc<dyn Backend>> {
    open_backend_for(&shapes(&model.config, &model.catalog, settings.page), model, settings, warnings)
}

/// A GPU is tuned and checked in these shapes.
pub fn open_backend_for(
    shapes: &Shapes,
    model: &Model,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Rc<dyn Backend>> {
    let backend = choose_backend(shapes, model, settings, warnings)?;
    if backend.info().is_approximate() {
        warnings.push("--approx multiplies prompts in 16 bits, so results are not exact".into());
    } else if settings.approximates {
        warnings.push("--approx changes nothing here, as this device has no matrix units that moonwell can use".into());
    }
    Ok(backend)
}

fn choose_backend(
    shapes: &Shapes,
    model: &Model,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Rc<dyn Backend>> {
    let open_cpu = || cpu::open(settings.thread_count()).map(Rc::<dyn Backend>::from);
    if settings.device == Device::Cpu {
        return open_cpu();
    }
    let is_asked_for = settings.device == Device::Gpu || !settings.gpus.is_empty();
    let number = settings.gpus.first().copied().unwrap_or(0);
    let wanted = Wanted {
        number,
        allows_software: is_asked_for,
        approximates: settings.approximates,
        cpu_helps: settings.cpu_helps,
        tunes: !model.is_small(),
        home: model.home.as_ref(),
    };
    let (gpu, warning) = match Gpu::start(&wanted, shapes) {
        Ok(Some(started)) => started,
        Ok(None) if number > 0 => {
            return Err(Error::Device(format!("there is no GPU {number}; name one of {}", gpu_names().join(", "))));
        }
        Ok(None) if is_asked_for => {
            return Err(Error::Device("no GPU was found; install its Vulkan driver, or use --device cpu".into()));
        }
        Err(error) if is_asked_for => return Err(error),
        outcome => {
            warnings.extend(outcome.err().map(|error| format!("running on the CPU, because {error}")));
            return open_cpu();
        }
    };
    // One that shares the CPU's memory reads it no faster, unless it is Apple's.
    if !is_asked_for && matches!(gpu.info().memory, Memory::Unified(_)) && !cfg!(target_vendor = "apple") {
        let cpu = open_cpu()?;
        let began = Instant::now();
        let peak = cpu.peak() as f64 / began.elapsed().as_secs_f64();
        let [ours, theirs] = [&Info { peak: Some(peak), ..cpu.info().clone() }, gpu.info()]
            .map(|info| Machine::here(info, settings.thread_count()));
        if let Some(reason) = why_the_cpu(model, settings, &ours, &theirs) {
            warnings.push(format!("running on the CPU, which is quicker, as {reason}; --device gpu overrules that"));
            return Ok(cpu);
        }
    }
    warnings.extend(warning);
    Ok(Rc::new(gpu))
}

fn why_the_cpu(model: &Model, settings: &Settings, cpu: &Machine, gpu: &Machine) -> Option<String> {
    let forecast = |machine: &Machine| {
        let plan = model.plan(machine, &Settings { drafts: false, ..settings.clone() }).ok()?;
        Some((plan.cost.on_shared_memory(&plan, &model.catalog, machine.device.peak?), plan.host_budget))
    };
    let (ours, all) = forecast(cpu)?;
    let name = &gpu.device.name;
    let [own_peak, peak] = [cpu, gpu].map(|machine| machine.device.peak.unwrap_or(0.0) / 1e12);
    match forecast(gpu) {
        Some((theirs, _)) if theirs <= CLEARLY * ours => None,
        Some((_, usable)) if usable < all / 10 * 9 => {
            Some(format!("{name} may use only {} of {}", size(usable), size(all)))
        }
        Some(_) => Some(format!("{name} makes {peak:.2} TFLOP/s, and the CPU {own_peak:.2}")),
        None => Some(format!("{name} may not use enough memory")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_apu_is_used_with_all_its_memory_unless_it_is_weak_or_held_to_little() {
        let model = Model::open(crate::registry().open(crate::SYNTHETIC_K3).unwrap()).unwrap();
        let info = cpu::open(1).unwrap().info().clone();
        let machine = |memory, peak| {
            let device = Info { name: "it".into(), memory, peak: Some(peak), ..info.clone() };
            Machine { ram: 128 << 30, available: None, cgroup: None, in_use: 0, threads: 16, device }
        };
        let why = |limit, peak| {
            why_the_cpu(
                &model,
                &Settings::default(),
                &machine(Memory::Host, 2e12),
                &machine(Memory::Unified(limit), peak),
            )
        };
        assert_eq!(why(None, 15e12), None);
        assert_eq!(why(Some(23_000_000_000), 15e12).unwrap(), "it may use only 23.0 GB of 107.4 GB");
        assert_eq!(why(None, 0.3e12).unwrap(), "it makes 0.30 TFLOP/s, and the CPU 2.00");
        assert!(
            model.plan(&machine(Memory::Unified(None), 15e12), &Settings::default()).unwrap().host_budget
                > 95_000_000_000
        );
    }
}

//! What the kernels need of a GPU, by AMD's compiler, which runs with none. Apple's GPUs have 128 registers a thread.
#![allow(unsafe_code)]

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ash::vk;
use naga::back::spv;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy::Restrict};

use super::Gpu;
use super::dry::Dispatch;
use super::variants::pipelines;
use crate::support::{files_under, skip};

const DRIVER: &str = "/usr/share/vulkan/icd.d/radeon_icd.x86_64.json";
const FOLDER: &str = "MOONWELL_SPIRV";
const TEST: &str = "every_small_kernel_of_k3_fits_128_registers_with_no_scratch";

/// With arrays' bounds checked, as they are on Metal.
fn translate(dispatch: &Dispatch) -> Vec<u32> {
    let (module, info) = dispatch.module();
    let options = spv::Options {
        lang_version: (1, 6),
        bounds_check_policies: BoundsCheckPolicies { index: Restrict, ..Default::default() },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        ..Default::default()
    };
    spv::write_vec(&module, &info, &options, None).unwrap()
}

/// The driver prints each one's statistics. wgpu cannot open a device that has no GPU behind it.
fn compile_each(folder: &Path) -> Result<(), vk::Result> {
    let compute = vk::ShaderStageFlags::COMPUTE;
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
    let features = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
    let buffer = vk::DescriptorSetLayoutBinding::default().descriptor_type(vk::DescriptorType::STORAGE_BUFFER);
    let buffers = Vec::from_iter((0..8).map(|index| buffer.binding(index).descriptor_count(1).stage_flags(compute)));
    let immediates = [vk::PushConstantRange::default().stage_flags(compute).size(128)];
    // SAFETY: each description outlives its call, naga has validated the modules, and the layout holds any kernel's
    // bindings. Nothing is run, and the process ends with all of it still open.
    unsafe {
        let entry = std::mem::ManuallyDrop::new(ash::Entry::load().unwrap());
        let instance =
            entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
        let physical = *instance.enumerate_physical_devices()?.first().ok_or(vk::Result::ERROR_INCOMPATIBLE_DRIVER)?;
        let wanted = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_features(&features);
        let device = instance.create_device(physical, &wanted, None)?;
        let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&buffers);
        let sets = [device.create_descriptor_set_layout(&set, None)?];
        let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&immediates);
        let layout = device.create_pipeline_layout(&layout, None)?;
        for file in files_under(folder) {
            eprintln!("Kernel: {}", file.file_name().unwrap().display());
            let code = bytemuck::pod_collect_to_vec(&fs::read(file).unwrap());
            let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default().stage(compute).module(module).name(c"main");
            let pipeline = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
            device
                .create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None)
                .map_err(|(_, cause)| cause)?;
        }
    }
    Ok(())
}

/// The driver reads its variables as it loads, so the compiling is done by another process.
#[test]
fn every_small_kernel_of_k3_fits_128_registers_with_no_scratch() {
    if let Some(folder) = env::var_os(FOLDER) {
        return compile_each(folder.as_ref()).unwrap_or_else(|cause| eprintln!("{cause}"));
    }
    let (Some(mut gpu), folder) = (Gpu::any(), tempfile::tempdir().unwrap()) else { return };
    let kernels = pipelines(&mut gpu, |gpu, run| run(gpu));
    for (key, dispatch) in &kernels {
        fs::write(folder.path().join(format!("{key:?}")), bytemuck::cast_slice(&translate(dispatch))).unwrap();
    }
    let variables =
        [("VK_DRIVER_FILES", DRIVER), ("RADV_FORCE_FAMILY", "navi21"), ("RADV_DEBUG", "shaderstats,nocache")];
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args([TEST, "--nocapture"]).env(FOLDER, folder.path()).envs(variables).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    let reports: Vec<_> = report.split("Kernel: ").skip(1).collect();
    if reports.is_empty() {
        return skip("AMD's compiler does not start; install Debian 12's mesa-vulkan-drivers").unwrap_or(());
    }
    let misfits = reports.iter().filter(|report| {
        let count = |what| report.lines().find_map(|line| line.strip_prefix(what)?.parse::<u32>().ok()).expect(report);
        let [registers, spilled, scratch] = ["VGPRs: ", "Spilled VGPRs: ", "Scratch size: "].map(count);
        println!("{registers} registers, {scratch} bytes of scratch: {}", report.lines().next().unwrap());
        registers > 128 || spilled + scratch > 0
    });
    assert_eq!((misfits.count(), reports.len()), (0, kernels.len()));
}

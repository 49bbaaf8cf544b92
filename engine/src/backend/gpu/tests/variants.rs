//! All the pipelines of K3, to give to other compilers than this machine's.

use std::collections::BTreeMap;

use naga::back::pipeline_constants::process_overrides;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use super::dry::{Dispatch, dispatches};
use super::pipelines::Key;
use super::*;
use crate::Model;
use crate::backend::seeded::slice;
use crate::backend::trial::{Cut, Trial};
use crate::install::{SYNTHETIC_K3, SYNTHETIC_K3_1};

pub const SPINE_FORMATS: [Format; 3] = [Format::Bf16, Format::Packed { escapes: 0 }, Format::Int8];

impl Dispatch {
    pub fn key(&self) -> Key {
        (self.shader.name, self.overrides.clone())
    }

    /// With its overrides in place.
    pub fn module(&self) -> (naga::Module, ModuleInfo) {
        let module = naga::front::wgsl::parse_str(self.shader.source).unwrap();
        let capabilities = Capabilities::IMMEDIATES | Capabilities::SHADER_FLOAT16 | Capabilities::COOPERATIVE_MATRIX;
        let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module).unwrap();
        let constants = self.overrides.iter().map(|&(name, value)| (name.into(), value as f64)).collect();
        let entry_point = Some((naga::ShaderStage::Compute, "main"));
        let (module, info) = process_overrides(&module, &info, entry_point, &constants).unwrap();
        (module.into_owned(), info.into_owned())
    }
}

pub fn shapes_of(address: &str) -> Shapes {
    let model = Model::open(crate::registry().open(address).unwrap()).unwrap();
    crate::runner::shapes(&model.config, &model.catalog, 1024)
}

/// A dispatch of each pipeline that K3 or K3.1 could use, in any form, on the GPU as `each` sets it up.
pub fn pipelines(gpu: &mut Gpu, each: impl Fn(&mut Gpu, &dyn Fn(&Gpu))) -> BTreeMap<Key, Dispatch> {
    let mut all = dispatches(|| {
        for address in [SYNTHETIC_K3, SYNTHETIC_K3_1] {
            // A piece for each height of tile. The number of outputs makes no variant.
            let mut shapes = Shapes { pieces: vec![1, 4, 8, 16, 24, 64], outputs: 8, ..shapes_of(address) };
            let spine = shapes.matrices.extract_if(.., |(format, _)| *format != Format::Mxfp4);
            let spine: Vec<_> = spine.flat_map(|(_, depth)| SPINE_FORMATS.map(|format| (format, depth))).collect();
            shapes.matrices.extend(spine);
            for operation in shapes.operations() {
                let trial = Trial::new(operation, &shapes, 1);
                for f16_subnormals in [true, false] {
                    gpu.paths.f16_subnormals = f16_subnormals;
                    each(gpu, &|gpu| drop(trial.run(gpu, Cut::Pieces).unwrap()));
                }
            }
        }
        gpu.plain_read(&slice(gpu, &[0; 16]).unwrap(), 16);
        gpu.peak();
    });
    // The recorder adds the tally by itself, and binds it as it does the peak.
    let peak = dispatches(|| _ = gpu.peak()).remove(0);
    all.push(Dispatch { shader: &shaders::TALLY, parameters: Vec::new(), ..peak });
    all.into_iter().map(|dispatch| (dispatch.key(), dispatch)).collect()
}

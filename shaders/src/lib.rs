//! moonwell's WGSL kernels, for the engine alone: nothing here is a stable interface.
//!
//! Each kernel is one file beside this crate's manifest, with an entry point `main`, and is preceded by the files
//! of `prelude/` that it names below.

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub name: &'static str,
    pub source: &'static str,
}

macro_rules! shaders {
    ($($constant:ident = $name:literal in $precision:literal $(+ $prelude:literal)*;)*) => {
        $(pub static $constant: Shader = Shader {
            name: concat!($name, " in ", $precision),
            source: concat!(
                include_str!(concat!("../prelude/", $precision, ".wgsl")),
                include_str!("../prelude/common.wgsl"),
                $(include_str!(concat!("../prelude/", $prelude, ".wgsl")),)*
                include_str!(concat!("../", $name, ".wgsl")),
            ),
        };)*

        #[cfg(test)]
        static ALL: &[&Shader] = &[$(&$constant),*];
    };
}

shaders! {
    SPINE_FEW = "spine_few" in "single" + "chain" + "matmul" + "spine";
    SPINE_MANY = "spine_many" in "single" + "chain" + "matmul" + "spine" + "tile";
    MXFP4_ONE = "mxfp4_one" in "single" + "chain" + "matmul";
    MXFP4_MANY = "mxfp4_many" in "single" + "chain" + "matmul" + "tile";
    SPINE_MANY_HALF = "spine_many" in "half" + "chain" + "matmul" + "spine" + "tile";
    MXFP4_MANY_HALF = "mxfp4_many" in "half" + "chain" + "matmul" + "tile";
    PRODUCT = "product" in "single" + "chain" + "tile";
    NORM = "norm" in "single" + "reduce" + "row";
    PAIRWISE = "pairwise" in "single";
    GATHER = "gather" in "single";
    MIX_RESIDUALS = "mix_residuals" in "single" + "reduce" + "row";
    CONVOLVE = "convolve" in "single";
    DELTA_RULE = "delta_rule" in "single";
    SOFTMAX_PAGE = "softmax_page" in "single" + "reduce";
    ROUTE = "route" in "single" + "reduce";
    TALLY = "tally" in "single";
    PLAIN_READ = "plain_read" in "single";
    PEAK = "peak" in "single" + "chain";
}

#[cfg(test)]
mod tests {
    use naga::back::{msl, pipeline_constants::process_overrides};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;

    fn translate(shader: &Shader, switches: bool) -> String {
        let source = shader.source;
        let module = naga::front::wgsl::parse_str(source).unwrap_or_else(|e| panic!("{}", e.emit_to_string(source)));
        let capabilities = Capabilities::IMMEDIATES | Capabilities::SHADER_FLOAT16;
        let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
        let info = info.unwrap_or_else(|e| panic!("{}", e.emit_to_string(source)));

        let mut constants = naga::back::PipelineConstants::default();
        for (_, constant) in module.overrides.iter() {
            let Some(name) = constant.name.clone() else { continue };
            if module.types[constant.ty].inner == naga::TypeInner::Scalar(naga::Scalar::BOOL) {
                constants.insert(name, f64::from(switches));
            } else if constant.init.is_none() {
                constants.insert(name, 4.0);
            }
        }
        let (module, info) = process_overrides(&module, &info, None, &constants).unwrap();
        let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
        let (text, translation) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(matches!(translation.entry_point_names[..], [Ok(_)]), "{}", shader.name);
        text
    }

    #[test]
    fn every_shader_translates_to_msl_without_metals_hazards() {
        for shader in ALL {
            for switches in [false, true] {
                let text = translate(shader, switches);
                assert!(!text.contains("metal::tanh"), "{} must use safe_tanh", shader.name);
                assert!(text.matches("metal::exp(").count() <= 1, "{} must use safe_exp", shader.name);
            }
        }
    }

    #[test]
    fn every_file_is_listed() {
        let files = std::fs::read_dir(env!("CARGO_MANIFEST_DIR")).unwrap().map(|entry| entry.unwrap().path());
        let listed = ALL.iter().filter(|shader| shader.name.ends_with("single"));
        assert_eq!(files.filter(|path| path.extension().is_some_and(|e| e == "wgsl")).count(), listed.count());
    }
}

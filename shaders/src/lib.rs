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
    ($($constant:ident = $name:literal $(with $($prelude:literal),+)?;)*) => {
        $(pub static $constant: Shader = Shader {
            name: stringify!($constant),
            source: concat!(
                $($(include_str!(concat!("../prelude/", $prelude, ".wgsl")),)+)?
                include_str!("../prelude/common.wgsl"),
                include_str!(concat!("../", $name, ".wgsl")),
            ),
        };)*

        #[cfg(test)]
        static ALL: &[(&str, &Shader)] = &[$(($name, &$constant)),*];
    };
}

shaders! {
    SPINE_ONE = "spine_one" with "chain", "matmul", "spine", "steps";
    SPINE_FEW = "spine_few" with "chain", "matmul", "spine", "steps";
    SPINE_MANY = "spine_many" with "chain", "matmul", "spine", "tile";
    MXFP4_ONE = "mxfp4_one" with "chain", "matmul";
    MXFP4_FEW = "mxfp4_few" with "chain", "matmul";
    MXFP4_MANY = "mxfp4_many" with "chain", "matmul", "tile";
    APPROXIMATE_8 = "approximate" with "blocks_8", "chain", "matmul", "matrix_units", "spine";
    APPROXIMATE_16 = "approximate" with "blocks_16", "chain", "matmul", "matrix_units", "spine";
    PRODUCT = "product" with "chain", "factors", "tile";
    PRODUCT_FEW = "product_few" with "chain", "factors";
    APPROXIMATE_PRODUCT_8 = "approximate_product" with "blocks_8", "chain", "factors", "matrix_units";
    APPROXIMATE_PRODUCT_16 = "approximate_product" with "blocks_16", "chain", "factors", "matrix_units";
    NORM = "norm" with "reduce", "row";
    LAYER_NORM = "layer_norm" with "reduce";
    WIDEN = "widen";
    ELEMENTWISE = "elementwise";
    GATHER = "gather";
    MIX_RESIDUALS = "mix_residuals" with "reduce", "row";
    CONVOLVE = "convolve";
    DELTA_RULE = "delta_rule";
    SOFTMAX_PAGE = "softmax_page" with "reduce";
    ROUTE = "route" with "reduce";
    CHOSEN_JOBS = "chosen_jobs";
    INDEX_SCORES = "index_scores";
    TOP_K = "top_k";
    TAKE_ROWS = "take_rows";
    TALLY = "tally";
    PLAIN_READ = "plain_read";
    PEAK = "peak" with "chain";
}

#[cfg(test)]
mod tests {
    use naga::back::{msl, pipeline_constants::process_overrides};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;

    fn translate(shader: &Shader, switches: bool) -> String {
        let source = shader.source;
        let module = naga::front::wgsl::parse_str(source).unwrap_or_else(|e| panic!("{}", e.emit_to_string(source)));
        let capabilities = Capabilities::IMMEDIATES | Capabilities::SHADER_FLOAT16 | Capabilities::COOPERATIVE_MATRIX;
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
        for (_, shader) in ALL {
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
        let listed: std::collections::HashSet<_> = ALL.iter().map(|(file, _)| file).collect();
        assert_eq!(files.filter(|path| path.extension().is_some_and(|e| e == "wgsl")).count(), listed.len());
    }
}

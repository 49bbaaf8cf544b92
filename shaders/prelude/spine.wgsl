// The forms of a matrix of the spine: BF16 unless one of these is set. Loading and decoding are apart, so that a
// kernel can have several loads under way. `engine/matmul/src/formats/` describes the forms.

override PACKED: bool;
override INT8: bool;

// `unit` counts from the start of the matrix.
fn load_unit(job: Job, unit: u32) -> vec4u {
    let units = p.outputs * (p.depth / 8u);
    if PACKED {
        let first = job.weights + 1u;
        return vec4(weight_pairs[2u * first + unit], weight_words[4u * first + 2u * units + unit], 0u);
    } else if INT8 {
        let scales = weight_words[4u * job.weights + 2u * units + unit / 16u];
        return vec4(weight_pairs[2u * job.weights + unit], (scales >> (unit / 8u % 2u * 16u)) << 16u, 0u);
    }
    return weights[job.weights + unit];
}

// Four pairs of BF16.
fn unpacked(job: Job, loaded: vec4u) -> vec4u {
    if loaded.z == 0u { return weights[job.weights + loaded.x]; }
    let bytes = loaded.xxyy >> vec4(0u, 16u, 0u, 16u);
    let mantissas = (((bytes & vec4(0xffu)) | ((bytes & vec4(0xff00u)) << vec4(8u))) * 0x0101u) & vec4(0x807f807fu);
    let offsets = (((vec4(loaded.z) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu)) * 0x00080080u) & vec4(0x07800780u);
    return (mantissas | offsets) + weight_words[4u * job.weights];
}

fn signed_bytes(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn decode_unit(job: Job, loaded: vec4u) -> Unit {
    if PACKED {
        return bf16_unit(unpacked(job, loaded));
    } else if INT8 {
        return Unit(signed_bytes(loaded.x), signed_bytes(loaded.y)) * bitcast<f32>(loaded.z);
    }
    return bf16_unit(loaded);
}


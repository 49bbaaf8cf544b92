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

fn merged(mask: u32, inside: u32, outside: u32) -> u32 { return (inside & mask) | (outside & ~mask); }

// Four weights as pairs of BF16: the first with the third, and the second with the fourth. Two offsets are in each half.
fn crossed_pairs(bytes: u32, offsets: u32, base: u32) -> vec2u {
    return vec2(
        merged(0x7f807f80u, (offsets & 0x000f000fu) * 128u + base, merged(0x80008000u, bytes << 8u, bytes)),
        merged(0x7f807f80u, (offsets & 0x00f000f0u) * 8u + base, merged(0x80008000u, bytes, bytes >> 8u)),
    );
}

fn crossed(a: u32, b: u32) -> vec2u { return vec2(merged(0xffffu, a, b << 16u), merged(0xffffu, a >> 16u, b)); }

fn unpacked(job: Job, loaded: vec4u) -> Unit {
    let base = weight_words[4u * job.weights];
    var low = crossed_pairs(loaded.x, merged(0xffu, loaded.z, loaded.z << 8u), base);
    var high = crossed_pairs(loaded.y, merged(0xffu, loaded.z >> 16u, loaded.z >> 8u), base);
    if loaded.z == 0u {
        let whole = weights[job.weights + loaded.x];
        low = crossed(whole.x, whole.y);
        high = crossed(whole.z, whole.w);
    }
    return Unit(bf16_pairs(low.x, low.y).xzyw, bf16_pairs(high.x, high.y).xzyw);
}

fn signed_bytes(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn decode_unit(job: Job, loaded: vec4u) -> Unit {
    if PACKED {
        return unpacked(job, loaded);
    } else if INT8 {
        return Unit(signed_bytes(loaded.x), signed_bytes(loaded.y)) * bitcast<f32>(loaded.z);
    }
    return bf16_unit(loaded);
}


// The forms of a matrix of the spine: BF16 unless one of these is set. Loading and decoding are apart, so that a
// kernel can have several loads under way. `engine/matmul/src/formats/` describes the forms.

override PACKED: bool;
override INT8: bool;

// `unit` counts from the start of the matrix.
fn load_unit(job: Job, unit: u32) -> vec4u {
    let units = job.outputs * (p.depth / 8u);
    if PACKED {
        let first = job.weights + 1u;
        return vec4(weight_pairs[2u * first + unit], weight_words[4u * first + 2u * units + unit], 0u);
    } else if INT8 {
        let scales = weight_words[4u * job.weights + 2u * units + unit / 16u];
        return vec4(weight_pairs[2u * job.weights + unit], scales, unit / 8u % 2u * 16u);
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

fn escapes(loaded: vec4u) -> bool { return PACKED && loaded.z == 0u; }

// The first half of decoding, for a unit that does not escape and for one that does.
fn usual_words(job: Job, loaded: vec4u) -> vec4u {
    if !PACKED { return loaded; }
    let base = weight_words[4u * job.weights];
    return vec4(
        crossed_pairs(loaded.x, merged(0xffu, loaded.z, loaded.z << 8u), base),
        crossed_pairs(loaded.y, merged(0xffu, loaded.z >> 16u, loaded.z >> 8u), base),
    );
}

fn escaped_words(job: Job, loaded: vec4u) -> vec4u {
    let whole = weights[job.weights + loaded.x];
    return vec4(crossed(whole.x, whole.y), crossed(whole.z, whole.w));
}

fn signed_bytes(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

// The second half.
fn widen(words: vec4u) -> Unit {
    if INT8 { return Unit(signed_bytes(words.x), signed_bytes(words.y)) * bitcast<f32>((words.z >> words.w) << 16u); }
    let unit = bf16_unit(words);
    if PACKED { return Unit(unit[0].xzyw, unit[1].xzyw); }
    return unit;
}

fn decode_unit(job: Job, loaded: vec4u) -> Unit {
    var words = usual_words(job, loaded);
    if escapes(loaded) { words = escaped_words(job, loaded); }
    return widen(words);
}


// A unit is 8 consecutive weights. Every matrix kernel decodes units with these functions, and adds them up one fused
// multiply-add at a time in rising column order, which is why they agree to the bit.

alias Unit = mat2x4f;
alias Square = mat4x4f;

// Clear when the self-check finds that this GPU flushes f16 subnormals.
override F16_SUBNORMALS: bool = true;

fn bf16_pairs(a: u32, b: u32) -> vec4f {
    return bitcast<vec4f>(vec4(a << 16u, a & 0xffff0000u, b << 16u, b & 0xffff0000u));
}

fn bf16_unit(bits: vec4u) -> Unit { return Unit(bf16_pairs(bits.x, bits.y), bf16_pairs(bits.z, bits.w)); }

// Four E2M1 codes times 2^-14, by integer arithmetic.
fn e2m1_plain(codes: vec4u) -> vec4f {
    let size = codes & vec4(7u);
    let doubled = select(((size & vec4(1u)) | vec4(2u)) << (max(size >> vec4(1u), vec4(1u)) - vec4(1u)), size, size < vec4(2u));
    return bitcast<vec4f>(bitcast<vec4u>(vec4f(doubled) / 32768.0) | ((codes & vec4(8u)) << vec4(28u)));
}

// Eight E2M1 codes, low nibble first, times 2^-14: what their bits mean when placed in an f16.
fn mxfp4_unit(codes: u32) -> Unit {
    if !F16_SUBNORMALS {
        return Unit(e2m1_plain(vec4(codes) >> vec4(0u, 4u, 8u, 12u)), e2m1_plain(vec4(codes) >> vec4(16u, 20u, 24u, 28u)));
    }
    // Each byte gets a code in bits 1 to 4, and the sum carries its sign on to bit 7. The last masks remove what lies between.
    let even = (codes & 0x0f0f0f0fu) * 2u + 0x70707070u;
    let odd = ((codes & 0xf0f0f0f0u) >> 3u) + 0x70707070u;
    let a = unpack2x16float((even << 8u) & 0x8e008e00u);
    let b = unpack2x16float((odd << 8u) & 0x8e008e00u);
    let c = unpack2x16float(even & 0x8e008e00u);
    let d = unpack2x16float(odd & 0x8e008e00u);
    return Unit(vec4(a.x, b.x, c.x, d.x), vec4(a.y, b.y, c.y, d.y));
}

// Four sums go on by four columns: `w[k]` holds column k of four weight rows.
fn chain(sums: vec4f, w: Square, x: vec4f) -> vec4f {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sums))));
}

// One sum goes on by a unit.
fn chain_one(sum: f32, w: Unit, x: Unit) -> f32 {
    let half = fma(w[0].w, x[0].w, fma(w[0].z, x[0].z, fma(w[0].y, x[0].y, fma(w[0].x, x[0].x, sum))));
    return fma(w[1].w, x[1].w, fma(w[1].z, x[1].z, fma(w[1].y, x[1].y, fma(w[1].x, x[1].x, half))));
}

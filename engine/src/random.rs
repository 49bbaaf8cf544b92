//! Seeded noise that is the same on every machine and in every release.

/// SplitMix64's value at any index, without the values before it.
pub fn noise(seed: u64, index: u64) -> u64 {
    let z = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// Uniform in `[0, 1)`.
pub fn uniform(seed: u64, index: u64) -> f64 {
    (noise(seed, index) >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    /// A seed that a user has written down must keep its meaning.
    #[test]
    fn noise_is_splitmix64() {
        assert_eq!([0, 1].map(|index| super::noise(1_234_567, index)), [6457827717110365317, 3203168211198807973]);
    }
}

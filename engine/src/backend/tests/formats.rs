//! Encoding weights, and decoding them again.

mod int8 {
    use half::bf16;
    use moonwell_matmul::formats::bf16_at;
    use moonwell_matmul::formats::int8::*;

    use crate::backend::Format;
    use crate::backend::seeded::Seeded;

    #[test]
    fn each_weight_is_within_half_a_step_of_its_own_group() {
        let mut bf16 = Seeded::new(1).matrix(Format::Bf16, 7, 104);
        bf16[..2 * GROUP].fill(0);
        bf16[2 * GROUP..][..2].copy_from_slice(&bf16::from_f32(-900.0).to_le_bytes());
        let encoded = encode(&bf16).unwrap();
        for index in 0..7 * 104 {
            let largest = [0.0, 900.0].get(index / GROUP).copied().unwrap_or((3.0f32 / 104.0).sqrt());
            let error = Int8::new(&encoded, 7 * 104).weight(index) - bf16_at(&bf16, index);
            assert!(error.abs() <= largest / 250.0, "weight {index} is off by {error}");
        }
        bf16[..2].copy_from_slice(&bf16::NAN.to_le_bytes());
        assert_eq!(encode(&bf16), None);
    }
}

mod packed {
    use moonwell_matmul::formats::packed::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn round_trips(weights: &[u16]) -> bool {
        let bf16: &[u8] = bytemuck::cast_slice(weights);
        let (packed, escapes) = encode(bf16);
        let decoded = (0..weights.len() / 8).flat_map(|unit| Packed::new(&packed, weights.len()).unit(unit));
        packed.len() == bytes(weights.len(), escapes) && decoded.eq(bf16.iter().copied())
    }

    #[test]
    fn every_bit_pattern_round_trips_inside_and_outside_the_window() {
        let all: Vec<_> = (0..=u16::MAX).collect();
        assert!(round_trips(&all) && all.chunks(2048).all(round_trips));
    }

    #[test]
    #[ignore = "needs a trained model"]
    fn trained_weights_pack_into_76_percent() {
        let path = std::env::var_os("MOONWELL_TRAINED");
        let Some(path) = path.or_else(|| crate::support::skip("set MOONWELL_TRAINED (see docs/testing.md)")) else {
            return;
        };
        let (file, mut whole, mut packed) = (std::fs::read(path).unwrap(), 0, 0);
        for (_, tensor) in safetensors::SafeTensors::deserialize(&file).unwrap().iter() {
            if tensor.dtype() == safetensors::Dtype::BF16 && tensor.shape().len() == 2 {
                assert!(round_trips(&Vec::from_iter(
                    tensor.data().as_chunks().0.iter().copied().map(u16::from_le_bytes)
                )));
                (whole, packed) = (whole + tensor.data().len(), packed + encode(tensor.data()).0.len());
            }
        }
        let share = packed as f64 / whole as f64;
        println!("{whole} bytes of matrices pack into {:.2}%", 100.0 * share);
        assert!(share <= 0.76);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_weights_round_trip(units in prop::collection::vec(any::<[u16; 8]>(), 1..40), spread in 7..16u32, at: u16) {
            let near = |bits: &u16| (bits & 0x8000) ^ (bits % (1 << spread)).wrapping_add(at);
            prop_assert!(round_trips(&units.as_flattened().iter().map(near).collect::<Vec<_>>()));
        }
    }
}

//! A seeded fuzzer that mutates samples, by their bytes and by their JSON. It is not guided by coverage.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use serde_json::Value;

/// Values that parsers trip over.
const AWKWARD: &str = r#"[0, 1, -1, 2, 3, 8, 32, 255, 65536, 2147483647, 4294967295, 4294967296, 9223372036854775807,
    18446744073709551615, -9223372036854775808, 0.5, 1e-300, 1e38, 1e300, true, false, null, [], {}, [[]], [null],
    "", " ", "\u0000", "é🌙", "%", "\"", "\\", "<|open|>"]"#;

/// Seeded, and uniform enough.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % limit
    }

    pub fn pick<'a, T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.below(all.len() as u64) as usize]
    }

    fn stretch(&mut self, len: usize) -> std::ops::Range<usize> {
        let (start, longest) = (self.below(len as u64 + 1) as usize, *self.pick(&[2, 8, 64]));
        start..len.min(start + self.below(longest) as usize)
    }

    fn somewhere<'a>(&mut self, value: &'a mut Value) -> &'a mut Value {
        let count = value.as_array().map(Vec::len).or(value.as_object().map(|object| object.len())).unwrap_or(0);
        let index = (count > 0 && self.below(12) > 0).then(|| self.below(count as u64) as usize);
        match (value, index) {
            (Value::Array(items), Some(index)) => self.somewhere(&mut items[index]),
            (Value::Object(members), Some(index)) => self.somewhere(members.values_mut().nth(index).unwrap()),
            (value, _) => value,
        }
    }

    fn mutate_json(&mut self, value: &mut Value, mut donor: Value) {
        let (place, awkward) = (self.somewhere(value), serde_json::from_str::<Vec<Value>>(AWKWARD).unwrap());
        match (self.below(4), place) {
            (0, place) => *place = self.somewhere(&mut donor).take(),
            (1 | 2, Value::Object(members)) => members.retain(|_, _| self.below(4) > 0),
            (1 | 2, Value::Array(items)) if !items.is_empty() => items.push(self.pick(items).clone()),
            (1 | 2, Value::Number(number)) => {
                let old = number.as_i64().unwrap_or(1);
                *number =
                    (*self.pick(&[old.wrapping_add(1), old.wrapping_sub(1), old.wrapping_mul(2), old / 2])).into();
            }
            (1, Value::String(text)) => {
                *text =
                    String::from_utf8_lossy(&self.mutate_bytes(text.as_bytes(), donor.to_string().as_bytes())).into()
            }
            (_, place) => *place = self.pick(&awkward).clone(),
        }
    }

    fn mutate_bytes(&mut self, bytes: &[u8], donor: &[u8]) -> Vec<u8> {
        let (cut, byte) = (self.stretch(bytes.len()), [self.below(256) as u8]);
        let (awkward, borrowed) = (&AWKWARD.as_bytes()[self.stretch(AWKWARD.len())], &donor[self.stretch(donor.len())]);
        let repeated = bytes[cut.clone()].repeat(*self.pick(&[2, 200]));
        let filling = *self.pick(&[&[][..], &byte, awkward, borrowed, borrowed, &repeated]);
        [&bytes[..cut.start], filling, if self.below(20) == 0 { &[] } else { &bytes[cut.end..] }].concat()
    }

    fn mutate(&mut self, bytes: &[u8], donor: &[u8]) -> Vec<u8> {
        let Some(mut value) = serde_json::from_slice(bytes).ok().filter(|_| self.below(8) > 0) else {
            return self.mutate_bytes(bytes, donor);
        };
        self.mutate_json(&mut value, serde_json::from_slice(donor).unwrap_or_default());
        value.to_string().into()
    }
}

/// How long a test that can go on for ever was asked to.
pub fn duration(variable: &str) -> Option<Duration> {
    std::env::var(variable).ok().map(|seconds| Duration::from_secs(seconds.parse().unwrap()))
}

/// Tries so many inputs, or with `MOONWELL_FUZZ_SECONDS` others for that long. `accepts` is told which sample an input
/// came from. Some inputs must be accepted and some refused, or the fuzzing has not reached the parser.
pub fn fuzz(samples: &[impl AsRef<[u8]>], count: u64, mut accepts: impl FnMut(usize, &[u8]) -> bool) {
    let (began, limit) = (Instant::now(), duration("MOONWELL_FUZZ_SECONDS"));
    let (mut dice, mut verdicts) = (Dice(limit.map_or(0, |limit| limit.as_secs())), [0; 2]);
    while limit.map_or(verdicts[0] + verdicts[1] < count, |limit| began.elapsed() < limit) {
        let index = dice.below(samples.len() as u64) as usize;
        let mut input = samples[index].as_ref().to_vec();
        for _ in 0..*dice.pick(&[1, 1, 2, 4]) {
            let donor = dice.pick(samples);
            input = dice.mutate(&input, donor.as_ref());
        }
        let verdict = catch_unwind(AssertUnwindSafe(|| accepts(index, &input)));
        verdicts[usize::from(verdict.unwrap_or_else(|_| panic!("from sample {index}: {}", input.escape_ascii())))] += 1;
    }
    println!("{} inputs were refused, and {} accepted", verdicts[0], verdicts[1]);
    assert!(!verdicts.contains(&0));
}

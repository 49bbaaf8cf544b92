// What the kernels for few rows of the spine share. A thread has a lane of OUTPUTS weight rows. At each step it takes
// AHEAD units of each, and starts loading the next step's before it computes.

override DEPTH: u32;
override OUTPUTS: u32;
override AHEAD: u32;
override UNITS: u32 = DEPTH / 8u;
override STEP: u32 = AHEAD * LANES;

// One more than the lanes, which spreads the final sums over the memory banks.
const STRIDE = LANES + 1u;

alias Words = array<vec4u, 8>; // [unit, output]

fn exists(unit: u32) -> bool { return UNITS % STEP == 0u || unit < UNITS; }

fn load_step(job: Job, first_output: u32, first_unit: u32) -> Words {
    var loaded: Words;
    for (var i = 0u; i < AHEAD * OUTPUTS; i++) {
        let unit = first_unit + i / OUTPUTS * LANES;
        loaded[i] = load_unit(job, min(first_output + i % OUTPUTS, job.outputs - 1u) * UNITS + select(UNITS - 1u, unit, exists(unit)));
    }
    return loaded;
}

// One branch for all that escape leaves the compiler free to order the rest.
fn words_of(job: Job, step: Words) -> Words {
    var loaded = step;
    var words: Words;
    var any_escapes = false;
    for (var i = 0u; i < AHEAD * OUTPUTS; i++) {
        words[i] = usual_words(job, loaded[i]);
        any_escapes |= escapes(loaded[i]);
    }
    if any_escapes {
        for (var i = 0u; i < AHEAD * OUTPUTS; i++) { if escapes(loaded[i]) { words[i] = escaped_words(job, loaded[i]); } }
    }
    return words;
}

//! What the checks of each kind of config share.

use serde_json::Value;

/// Far above any real size, and low enough that products of sizes do not overflow.
pub const LARGEST_SIZE: usize = 1 << 20;
pub const MOST_LAYERS: usize = 1024;

/// The error is the cause alone.
pub type Checked<T = ()> = Result<T, String>;

/// Each size comes with its name, what it must be a multiple of, and its limit.
pub fn check_bounds(sizes: &[(&str, usize, usize, usize)]) -> Checked {
    for &(name, size, multiple, most) in sizes {
        if size == 0 || size > most {
            return Err(format!("{name} must be positive and at most {most}"));
        } else if !size.is_multiple_of(multiple) {
            return Err(format!("{name} must be a multiple of {multiple}"));
        }
    }
    Ok(())
}

/// For settings that the forward pass takes for granted. Running with another value would go wrong in silence.
pub fn check_assumed(config: &Value, assumptions: &[(&str, Value)]) -> Checked {
    match assumptions.iter().find(|(key, assumed)| !config[key].is_null() && config[key] != *assumed) {
        Some((key, assumed)) => Err(format!("{key} is {}, and only {assumed} is supported", config[key])),
        None => Ok(()),
    }
}

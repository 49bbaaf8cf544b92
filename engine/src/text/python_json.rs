//! JSON as the model saw it in training: written by Python, with sorted keys and no spaces.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde_json::value::RawValue;
use serde_json::{Error, Result};

const DEEPEST: usize = 128;

/// Works on the text as sent, because integers of any length keep their digits.
pub fn write(value: &RawValue) -> Result<String> {
    write_at(value, 0)
}

fn write_at(value: &RawValue, depth: usize) -> Result<String> {
    if depth > DEEPEST {
        return Err(Error::custom(format!("it is nested more than {DEEPEST} deep")));
    }
    let text = value.get();
    Ok(match text.as_bytes()[0] {
        b'{' => {
            let members = serde_json::from_str::<BTreeMap<String, &RawValue>>(text)?.into_iter();
            let members = members.map(|(key, value)| Ok(format!("{}:{}", quote(&key), write_at(value, depth + 1)?)));
            format!("{{{}}}", members.collect::<Result<Vec<_>>>()?.join(","))
        }
        b'[' => {
            let items = serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter().map(|item| write_at(item, depth + 1));
            format!("[{}]", items.collect::<Result<Vec<_>>>()?.join(","))
        }
        b'"' => quote(&serde_json::from_str::<String>(text)?),
        b'-' | b'0'..=b'9' if text.contains(['.', 'e', 'E']) => float(text.parse().map_err(Error::custom)?),
        _ if text == "-0" => "0".into(),
        _ => text.into(),
    })
}

pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Rust chooses the same digits and the same form as Python. Only its exponent is spelt otherwise.
fn float(value: f64) -> String {
    let text = format!("{value:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

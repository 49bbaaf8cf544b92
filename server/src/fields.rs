//! Reading a request's fields, with errors that name them. A null field is an absent one.

use std::ops::RangeInclusive;

use axum::http::StatusCode;
use moonwell_engine::{Lease, mend_surrogates};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::memory;

pub struct Fields(Value);

/// Empty for anything but a list.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Fields {
    /// The lease grows to what parsing the body, and making a prompt of it, takes.
    pub fn within(body: &str, lease: &mut Lease) -> Result<Self> {
        lease.resize(memory::of_parsing(body))?;
        let fault = match serde_json::from_str(&mend_surrogates(body)) {
            Ok(value @ Value::Object(_)) => return Ok(Self(value)),
            Ok(_) => "it is not an object".into(),
            Err(cause) if cause.to_string().starts_with("recursion") => "it is nested more than 128 deep".into(),
            Err(cause) => cause.to_string(),
        };
        Err(ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {fault}")))
    }

    pub fn all(&self) -> &Value {
        &self.0
    }

    /// A name may go down through objects, with dots.
    pub fn at(&self, name: &str) -> &Value {
        name.split('.').fold(&self.0, |value, key| &value[key])
    }

    pub fn raw(&self, name: &str) -> Option<Box<RawValue>> {
        to_raw_value(Some(self.at(name)).filter(|value| !value.is_null())?).ok()
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str, expected: &str) -> Result<Option<T>> {
        Option::deserialize(self.at(name)).map_err(|_| ApiError::field(name, format!("must be {expected}")))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.get(name, "true or false")?.unwrap_or(default))
    }

    pub fn number(&self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let value = self.at(name);
        match value.as_f64() {
            Some(number) if range.contains(&number) => Ok(Some(number)),
            None if value.is_null() => Ok(None),
            _ => Err(ApiError::field(name, format!("must be a number from {} to {}", range.start(), range.end()))),
        }
    }

    pub fn count(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let (least, most) = range.into_inner();
        match self.number(name, least as f64..=most as f64) {
            Ok(number) if number.is_none_or(|number| number.fract() == 0.0) => Ok(number.map(|number| number as usize)),
            _ if most == usize::MAX => Err(ApiError::field(name, format!("must be a whole number from {least} up"))),
            _ => Err(ApiError::field(name, format!("must be a whole number from {least} to {most}"))),
        }
    }

    /// Refuses fields that we know and cannot honour, unless they ask for nothing or have a value that we can.
    pub fn refuse(&self, fields: &[(&str, &[Value], &str)]) -> Result<()> {
        for (name, honoured, remedy) in fields {
            let value = self.at(name);
            let is_idle =
                value.is_null() || *value == false || *value == "" || *value == json!([]) || *value == json!({});
            let is_same = |other: &Value| other == value || (other.is_number() && other.as_f64() == value.as_f64());
            if !is_idle && !honoured.iter().any(is_same) {
                return Err(ApiError::unsupported(name, remedy));
            }
        }
        Ok(())
    }
}

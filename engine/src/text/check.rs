//! Checking a whole answer against a schema that its grammar could only come close to.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use fancy_regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::pattern::has_look_around;
use super::schema::{each_part, has_parts};
use crate::error::{Error, Result};

/// References can make a small schema take for ever, or lead in a circle.
const MOST_STEPS: usize = 10_000_000;
const DEEPEST: usize = 400;
const REGEX_BYTES: usize = 1 << 20;

pub struct Check {
    schema: Value,
    patterns: HashMap<String, Regex>,
}

/// The keyword that a value breaks.
type Verdict<'a> = std::result::Result<(), &'a str>;

fn is_loosened(part: &Map<String, Value>) -> bool {
    let pattern = part.get("pattern").and_then(Value::as_str);
    part.contains_key("oneOf")
        || part.get("uniqueItems") == Some(&Value::Bool(true))
        || part.get("propertyNames").is_some_and(|names| *names != serde_json::json!({"type": "string"}))
        || pattern.is_some_and(has_look_around)
        // A grammar cannot keep a name from coming twice.
        || part.get("minProperties").and_then(Value::as_f64) > Some(1.0)
}

/// What a check could not judge. llguidance refuses these too, but it is not shown all of such a schema.
fn obstacle(part: &Map<String, Value>) -> Option<&'static str> {
    let unknown = "if contains dependencies dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties \
        $dynamicRef $recursiveRef";
    let branches = part.get("oneOf").map_or(&[][..], listed);
    if part.get("not").is_some_and(|not| *not != serde_json::json!({})) {
        Some("not")
    } else if branches.iter().filter(|branch| branch.get("format").is_some()).count() > 1 {
        Some("a oneOf of formats; use anyOf")
    } else if part.get("$id").is_some_and(|id| !id.as_str().is_some_and(|id| id.starts_with('#'))) {
        Some("an $id below its root")
    } else {
        unknown.split(' ').find(|keyword| part.contains_key(*keyword))
    }
}

/// The same text for values that a schema calls equal.
fn canonical(value: &Value) -> String {
    match value {
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(canonical)).join(",")),
        Value::Object(members) => {
            let mut members: Vec<_> = members.iter().map(|(key, own)| format!("{key:?}:{}", canonical(own))).collect();
            members.sort();
            format!("{{{}}}", members.join(","))
        }
        other => other.to_string(),
    }
}

fn is_of_type(value: &Value, name: &Value) -> bool {
    match name.as_str().unwrap_or_default() {
        "null" => value.is_null(),
        "boolean" => value.is_boolean(),
        "number" => value.is_number(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "string" => value.is_string(),
        "array" => value.is_array(),
        _ => value.is_object(),
    }
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl Check {
    /// `None` if the grammar alone is enough.
    pub fn of(schema: &Value) -> Result<Option<Self>> {
        let mut schema = schema.clone();
        schema.as_object_mut().and_then(|root| root.shift_remove("$id"));
        let mut is_needed = false;
        let mut patterns = HashSet::new();
        let mut references = Vec::new();
        let mut found = None;
        each_part(&mut schema, &mut |part| {
            is_needed |= is_loosened(part);
            patterns.extend(part.get("pattern").and_then(Value::as_str).map(String::from));
            patterns.extend(
                part.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Map::keys).cloned(),
            );
            references.extend(part.get("$ref").cloned());
            found = found.or(obstacle(part));
        });
        if !is_needed {
            return Ok(None);
        }
        let refuse = |cause: String| Error::Request(format!("the schema cannot be enforced ({cause}); simplify it"));
        let compile = |pattern: String| {
            let built = RegexBuilder::new(&pattern).delegate_size_limit(REGEX_BYTES).build();
            Ok((pattern, built.map_err(|cause| refuse(format!("in a pattern, {cause}")))?))
        };
        let check = Self { schema, patterns: patterns.into_iter().map(compile).collect::<Result<_>>()? };
        if references.iter().any(|reference| check.target(reference).is_none()) {
            found = Some("a $ref that is no path into its $defs or its own parts");
        }
        if let Some(found) = found {
            return Err(refuse(format!("its answers have to be checked whole, and it has {found}")));
        }
        Ok(Some(check))
    }

    fn target(&self, reference: &Value) -> Option<&Value> {
        let path = reference.as_str()?.strip_prefix('#')?;
        self.schema.pointer(path).filter(|_| path.split('/').nth(1).is_none_or(has_parts))
    }

    pub fn run(&self, json: &str) -> Result<()> {
        let steps = Cell::new(0);
        let verdict =
            serde_json::from_str(json).map_or(Err("depth"), |value| self.fit(&self.schema, &value, 0, &steps));
        match verdict {
            _ if steps.get() > MOST_STEPS => Err(Error::Mismatch("it is too complex to check".into())),
            verdict => verdict.map_err(|keyword| Error::Mismatch(format!("it breaks its {keyword}"))),
        }
    }

    fn matches(&self, pattern: &str, text: &str, steps: &Cell<usize>) -> bool {
        let found = self.patterns.get(pattern).and_then(|regex| regex.is_match(text).ok());
        found.inspect(|_| steps.set(steps.get() + 10)).unwrap_or_else(|| {
            steps.set(MOST_STEPS + 1);
            false
        })
    }

    fn fit<'a>(&'a self, schema: &'a Value, value: &Value, depth: usize, steps: &Cell<usize>) -> Verdict<'a> {
        steps.set(if depth > DEEPEST { MOST_STEPS + 1 } else { steps.get() + 1 });
        if steps.get() > MOST_STEPS || *schema == false {
            return Err("false");
        }
        let fit = |schema, value: &Value| self.fit(schema, value, depth + 1, steps);
        let items = value.as_array().map_or(&[][..], Vec::as_slice);
        let members = || value.as_object().into_iter().flatten();
        let by_pattern = |key: &str| {
            let patterns = schema["patternProperties"].as_object().into_iter().flatten();
            Vec::from_iter(patterns.filter(|(pattern, _)| self.matches(pattern, key, steps)).map(|(_, own)| own))
        };
        let tuple = schema["prefixItems"].as_array().or(schema["items"].as_array()).map_or(&[][..], Vec::as_slice);
        for (keyword, own) in schema.as_object().into_iter().flatten() {
            let fitting = || listed(own).iter().filter(|branch| fit(branch, value).is_ok()).count();
            let holds = match &keyword[..] {
                "$ref" => self.target(own).map_or(Err("$ref"), |target| fit(target, value)).map(|()| true)?,
                "allOf" => listed(own).iter().try_for_each(|part| fit(part, value)).map(|()| true)?,
                "anyOf" => fitting() > 0,
                "oneOf" => fitting() == 1,
                "not" => fit(own, value).is_err(),
                "type" => listed(own).iter().any(|name| is_of_type(value, name)),
                "const" => canonical(own) == canonical(value),
                "enum" => listed(own).iter().map(canonical).collect::<Vec<_>>().contains(&canonical(value)),
                "pattern" => own.as_str().zip(value.as_str()).is_none_or(|(own, text)| self.matches(own, text, steps)),
                "prefixItems" | "items" if own.is_array() => {
                    tuple.iter().zip(items).try_for_each(|(own, item)| fit(own, item)).map(|()| true)?
                }
                "additionalItems" if !schema["items"].is_array() => true,
                "items" | "additionalItems" => {
                    items.iter().skip(tuple.len()).try_for_each(|item| fit(own, item)).map(|()| true)?
                }
                "uniqueItems" => {
                    *own != true || items.iter().map(canonical).collect::<HashSet<_>>().len() == items.len()
                }
                "required" => {
                    !value.is_object()
                        || listed(own).iter().filter_map(Value::as_str).all(|key| value.get(key).is_some())
                }
                "propertyNames" => members().all(|(key, _)| fit(own, &key[..].into()).is_ok()),
                "properties" => members().try_for_each(|(key, member)| fit(&own[key], member)).map(|()| true)?,
                "patternProperties" => {
                    members().all(|(key, member)| by_pattern(key).iter().all(|own| fit(own, member).is_ok()))
                }
                "additionalProperties" => members().all(|(key, member)| {
                    schema["properties"].get(key).is_some() || !by_pattern(key).is_empty() || fit(own, member).is_ok()
                }),
                _ => is_within(keyword, own, value),
            };
            if !holds {
                return Err(keyword);
            }
        }
        Ok(())
    }
}

/// For the keywords that take a number. Any other is a note, or has been refused.
fn is_within(keyword: &str, bound: &Value, value: &Value) -> bool {
    let measure = match keyword {
        "minLength" | "maxLength" => value.as_str().map(|text| text.chars().count() as f64),
        "minItems" | "maxItems" => value.as_array().map(|items| items.len() as f64),
        "minProperties" | "maxProperties" => value.as_object().map(|members| members.len() as f64),
        _ => value.as_f64(),
    };
    measure.zip(bound.as_f64()).is_none_or(|(measure, bound)| match keyword {
        "minLength" | "minItems" | "minProperties" | "minimum" => measure >= bound,
        "maxLength" | "maxItems" | "maxProperties" | "maximum" => measure <= bound,
        "exclusiveMinimum" => measure > bound,
        "exclusiveMaximum" => measure < bound,
        // Decimal fractions are not exact in binary.
        "multipleOf" => ((measure / bound).round() * bound - measure).abs() <= 4.0 * f64::EPSILON * measure.abs(),
        _ => true,
    })
}

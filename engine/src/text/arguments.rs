//! A tool's parameters as a grammar for each argument, which the model writes one by one.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::python_json::quote;
use super::schema::{NOTES, json, required, requires_only_listed};
use super::xtml::kind_of;

const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// Each argument gets its own copy of the definitions, so their grammars may be this many times the schema's size.
const MOST_COPIES: usize = 32;
/// How deep an argument's references and unions are followed, and how many branches or types each may have.
const DEEPEST: usize = 4;
const MOST_BRANCHES: usize = 8;

/// Each type that an argument may have, with the grammar of such a value.
type Values = Vec<(&'static str, String)>;

fn has_only(schema: &Map<String, Value>, keys: &[&str]) -> bool {
    schema.keys().all(|key| keys.contains(&&key[..]) || NOTES.contains(&&key[..]))
}

/// One property of a tool's parameters. The model writes it with its type, and a string without quotes or escapes.
pub struct Argument<'a> {
    pub key: &'a str,
    pub is_required: bool,
    pub values: Values,
}

/// `None` if the schema cannot be kept argument by argument.
pub fn of(root: &Value) -> Option<Vec<Argument<'_>>> {
    let keys = ["type", "properties", "required", "additionalProperties", DEFINITIONS[0], DEFINITIONS[1]];
    let schema = root.as_object().filter(|schema| has_only(schema, &keys) && requires_only_listed(schema))?;
    let text = root.to_string();
    let refers_elsewhere = text
        .split("\"$ref\":\"#")
        .skip(1)
        .any(|rest| !DEFINITIONS.iter().any(|key| rest.starts_with(&format!("/{key}/"))));
    if refers_elsewhere || schema.get("additionalProperties").is_some_and(|others| others != false) {
        return None;
    }
    let mut room = MOST_COPIES * text.len();
    let required: HashSet<_> = required(schema).iter().filter_map(Value::as_str).collect();
    let mut arguments = Vec::new();
    for (key, property) in root["properties"].as_object().into_iter().flatten() {
        let values = values(root, property, DEEPEST, &mut room).filter(|values| !values.is_empty())?;
        arguments.push(Argument { key, is_required: required.contains(&key[..]), values });
    }
    Some(arguments)
}

/// `room` is how many more bytes of grammar may be made.
fn values(root: &Value, schema: &Value, depth: usize, room: &mut usize) -> Option<Values> {
    let object = schema.as_object()?;
    let depth = depth.checked_sub(1)?;
    let mut all = Values::new();
    match (&schema["$ref"], &schema["anyOf"], &schema["type"]) {
        (Value::String(path), ..) if has_only(object, &["$ref"]) => {
            return values(root, root.pointer(path.strip_prefix('#')?)?, depth, room);
        }
        (_, Value::Array(branches), _) if has_only(object, &["anyOf"]) && branches.len() <= MOST_BRANCHES => {
            for branch in branches {
                all.extend(values(root, branch, depth, room)?);
            }
        }
        (.., kind) => {
            let kinds = kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice);
            for kind in kinds.iter().take(MOST_BRANCHES) {
                let values = values_of_type(root, object, kind.as_str()?)?;
                *room = room.checked_sub(values.iter().map(|(_, grammar)| grammar.len()).sum())?;
                all.extend(values);
            }
        }
    }
    Some(all)
}

/// Empty if the schema has none of that type.
fn values_of_type(root: &Value, schema: &Map<String, Value>, kind: &str) -> Option<Values> {
    let tagged = if kind == "integer" { "number" } else { kind };
    let name = ["string", "number", "boolean", "null", "object", "array"].into_iter().find(|name| *name == tagged)?;
    let listed = match schema.get("const") {
        Some(only) => Some(std::slice::from_ref(only)),
        None => schema.get("enum").and_then(Value::as_array).map(Vec::as_slice),
    };
    if listed.is_some_and(|listed| !listed.iter().any(|value| kind_of(&value.to_string()) == name)) {
        return Some(Values::new());
    }
    let grammar = if name == "string" {
        bare_string(schema, listed)?
    } else {
        let definitions = DEFINITIONS.into_iter().filter_map(|key| Some((key.into(), root.get(key)?.clone())));
        json(&Value::from_iter(definitions.chain(schema.clone()).chain([("type".into(), kind.into())])))
    };
    Some(vec![(name, grammar)])
}

/// Without its quotes, a string can be held to a list or to a length, and to nothing else.
fn bare_string(schema: &Map<String, Value>, listed: Option<&[Value]>) -> Option<String> {
    match listed {
        Some(listed) if has_only(schema, &["type", "enum", "const"]) => {
            Some(listed.iter().filter_map(Value::as_str).map(quote).collect::<Vec<_>>().join(" | "))
        }
        None if has_only(schema, &["type", "enum", "minLength", "maxLength"]) => {
            let length = |value: &Value| Some(u32::try_from(value.as_u64()?).ok()?.to_string());
            let least = schema.get("minLength").map_or(Some("0".into()), length)?;
            let most = schema.get("maxLength").map_or(Some(String::new()), length)?;
            Some(format!("/(?s:.{{{least},{most}}})/"))
        }
        _ => None,
    }
}

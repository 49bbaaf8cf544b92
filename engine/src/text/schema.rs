//! JSON schemas as pieces of a Lark grammar.

use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::python_json::quote;

/// Any text that is not empty.
pub const TEXT: &str = "/(?s:.+)/";
/// Keywords that constrain nothing.
const NOTES: [&str; 7] = ["title", "description", "default", "examples", "$schema", "$comment", "deprecated"];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// Formats that say what a string means, and that any string has.
const MEANINGS: [&str; 5] = ["path", "file-path", "directory-path", "password", "binary"];
/// Each argument gets its own copy of the definitions, so their grammars may be this many times the schema's size.
const MOST_COPIES: usize = 32;

/// JSON that follows a schema, with at most one space between its tokens.
pub fn json(schema: &Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"anyOf": [schema]}) };
    require_tags(&mut schema);
    let mut is_combined = false;
    each_part(&mut schema, &mut |part| {
        simplify(part);
        let has = |keys: &[&str]| keys.iter().any(|key| part.contains_key(*key));
        is_combined |= has(&["allOf", "oneOf"]) || has(&["properties", "required"]) && has(&["$ref", "anyOf"]);
    });
    // Where schemas are combined, closing one changes what the others mean.
    if !is_combined {
        each_part(&mut schema, &mut close);
    }
    schema["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    format!("%json {schema}")
}

/// Visits a schema, and every one inside it.
fn each_part(schema: &mut Value, visit: &mut dyn FnMut(&mut Map<String, Value>)) {
    let Some(schema) = schema.as_object_mut() else { return };
    visit(schema);
    for (key, value) in schema {
        match (&key[..], value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(inner)) => {
                inner.values_mut().for_each(|inner| each_part(inner, visit))
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems", Value::Array(inner)) => {
                inner.iter_mut().for_each(|inner| each_part(inner, visit))
            }
            ("items" | "additionalProperties", inner) => each_part(inner, visit),
            _ => {}
        }
    }
}

/// Once each branch of a tagged union must have its tag, no value fits two, and `anyOf` does for `oneOf`.
fn require_tags(schema: &mut Value) {
    let mut tags = Vec::new();
    each_part(schema, &mut |part| {
        let union = part.get("discriminator").filter(|_| !part.contains_key("anyOf")).cloned().unwrap_or_default();
        if let (Some(targets), tag @ Value::String(_)) = (union["mapping"].as_object(), &union["propertyName"])
            && let Some(branches) = part.shift_remove("oneOf")
        {
            tags.extend(
                targets.values().filter_map(|to| Some((to.as_str()?.strip_prefix('#')?.to_owned(), tag.clone()))),
            );
            part.shift_remove("discriminator");
            part.insert("anyOf".into(), branches);
        }
    });
    for (path, tag) in tags {
        if let Some(Value::Object(branch)) = schema.pointer_mut(&path)
            && let Value::Array(required) = branch.entry("required").or_insert(json!([]))
            && !required.contains(&tag)
        {
            required.push(tag);
        }
    }
}

/// Puts what Pydantic and zod often write in terms that llguidance knows.
fn simplify(schema: &mut Map<String, Value>) {
    if schema.get("propertyNames") == Some(&json!({"type": "string"})) {
        schema.shift_remove("propertyNames");
    }
    match schema.get("format").and_then(Value::as_str) {
        Some("uuid4") if !schema.contains_key("pattern") => {
            schema.insert(
                "pattern".into(),
                "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$".into(),
            );
        }
        Some(format) if MEANINGS.contains(&format) => {}
        _ => return,
    }
    schema.shift_remove("format");
}

/// Keeps an object to the properties that it lists, unless the schema speaks of others.
fn close(schema: &mut Map<String, Value>) {
    let is_open =
        ["additionalProperties", "patternProperties", "minProperties"].iter().any(|key| schema.contains_key(*key));
    if schema.contains_key("properties") && !is_open && requires_only_listed(schema) {
        schema.insert("additionalProperties".into(), false.into());
    }
}

fn required(schema: &Map<String, Value>) -> &[Value] {
    schema.get("required").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn requires_only_listed(schema: &Map<String, Value>) -> bool {
    required(schema).iter().all(|name| name.as_str().and_then(|name| schema.get("properties")?.get(name)).is_some())
}

fn has_only(schema: &Map<String, Value>, keys: &[&str]) -> bool {
    schema.keys().all(|key| keys.contains(&&key[..]) || NOTES.contains(&&key[..]))
}

/// One property of a tool's parameters. The model writes it with its type, and a string without quotes or escapes.
pub struct Argument<'a> {
    pub key: &'a str,
    pub is_required: bool,
    /// Each type that it may have, with the grammar of such a value.
    pub values: Vec<(&'static str, String)>,
}

/// `None` if the schema cannot be kept argument by argument.
pub fn arguments(root: &Value) -> Option<Vec<Argument<'_>>> {
    let keys = ["type", "properties", "required", "additionalProperties", DEFINITIONS[0], DEFINITIONS[1]];
    let schema = root.as_object().filter(|schema| has_only(schema, &keys) && requires_only_listed(schema))?;
    let (text, properties) = (root.to_string(), root["properties"].as_object());
    let refers_elsewhere = text
        .split("\"$ref\":\"#")
        .skip(1)
        .any(|rest| !DEFINITIONS.iter().any(|key| rest.starts_with(&format!("/{key}/"))));
    if refers_elsewhere || schema.get("additionalProperties").is_some_and(|others| others != false) {
        return None;
    }
    let room = Cell::new(MOST_COPIES * text.len());
    let argument = |(key, property)| {
        let values = values(root, property, 4, &room).filter(|values| !values.is_empty())?;
        Some(Argument {
            key: String::as_str(key),
            is_required: required(schema).iter().any(|name| name == key),
            values,
        })
    };
    properties.into_iter().flatten().map(argument).collect()
}

fn values(root: &Value, schema: &Value, depth: usize, room: &Cell<usize>) -> Option<Vec<(&'static str, String)>> {
    let (object, depth) = (schema.as_object()?, depth.checked_sub(1)?);
    let branches: Vec<_> = match (&schema["$ref"], &schema["anyOf"], &schema["type"]) {
        (Value::String(path), ..) if has_only(object, &["$ref"]) => vec![root.pointer(path.strip_prefix('#')?)?],
        (_, Value::Array(branches), _) if has_only(object, &["anyOf"]) && branches.len() <= 8 => {
            branches.iter().collect()
        }
        (.., kind) => {
            let kinds = kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice);
            let values = kinds.iter().take(8).map(|kind| {
                let values = value(root, object, kind.as_str()?)?;
                room.set(room.get().checked_sub(values.iter().map(|(_, grammar)| grammar.len()).sum())?);
                Some(values)
            });
            return values.collect::<Option<Vec<_>>>().map(|values| values.concat());
        }
    };
    branches
        .into_iter()
        .map(|branch| values(root, branch, depth, room))
        .collect::<Option<Vec<_>>>()
        .map(|values| values.concat())
}

/// The values of one type, if the schema has any.
fn value(root: &Value, schema: &Map<String, Value>, kind: &str) -> Option<Vec<(&'static str, String)>> {
    let name_of = |value: &Value| super::chat::kind_of(&value.to_string());
    let name = ["string", "number", "boolean", "null", "object", "array"]
        .into_iter()
        .find(|name| *name == kind.replace("integer", "number"))?;
    let listed =
        schema.get("const").map(std::slice::from_ref).or(schema.get("enum").and_then(|all| Some(&all.as_array()?[..])));
    let listed: Option<Vec<_>> = listed.map(|all| all.iter().filter(|value| name_of(value) == name).collect());
    let length =
        |key| schema.get(key).map(|length: &Value| length.as_u64().filter(|length| *length <= u32::MAX.into()));
    let grammar = match (listed, length("minLength"), length("maxLength")) {
        (Some(listed), ..) if listed.is_empty() => return Some(Vec::new()),
        _ if name != "string" => {
            let definitions = DEFINITIONS.into_iter().filter_map(|key| Some((key.into(), root.get(key)?.clone())));
            json(&Value::from_iter(definitions.chain(schema.clone()).chain([("type".into(), kind.into())])))
        }
        _ if !has_only(schema, &["type", "enum", "const", "minLength", "maxLength"]) => return None,
        (Some(listed), None, None) => {
            listed.iter().filter_map(|text| text.as_str()).map(quote).collect::<Vec<_>>().join(" | ")
        }
        (Some(_), ..) => return None,
        (None, least, most) => {
            let (least, most) =
                (least.unwrap_or(Some(0))?, most.map_or(Some(String::new()), |most| Some(most?.to_string()))?);
            format!("/(?s:.{{{least},{most}}})/")
        }
    };
    Some(vec![(name, grammar)])
}

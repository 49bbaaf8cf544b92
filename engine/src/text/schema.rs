//! JSON schemas as pieces of a Lark grammar.

use serde_json::{Map, Value, json};

/// Formats that say what a string means, and that any string has.
const MEANINGS: [&str; 5] = ["path", "file-path", "directory-path", "password", "binary"];

/// Keywords that constrain nothing.
pub const NOTES: [&str; 7] = ["title", "description", "default", "examples", "$schema", "$comment", "deprecated"];
const TYPES: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];
/// These make a schema of an object, whatever else it has.
const DECISIVE: [&str; 6] = ["$ref", "enum", "const", "anyOf", "oneOf", "allOf"];
/// These do so only if it has nothing but keywords, as examples have `items` and a `format` too.
const CONSTRAINTS: &str = "properties required additionalProperties patternProperties propertyNames minProperties \
    maxProperties dependentRequired items prefixItems minItems maxItems uniqueItems contains pattern minLength maxLength \
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf not if then else";

fn is_constraint(key: &str) -> bool {
    CONSTRAINTS.split(' ').any(|known| known == key)
}

/// Whether it reads as a schema, if only as one that anything fits.
pub fn is_schema(schema: &Value) -> bool {
    let Some(keys) = schema.as_object().map(Map::keys) else { return schema.is_boolean() };
    let is_keyword =
        |key: &String| is_constraint(key) || NOTES.contains(&&key[..]) || key.starts_with('$') || key == "definitions";
    is_decided(schema) || keys.into_iter().all(is_keyword)
}

fn is_decided(schema: &Value) -> bool {
    let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    types.iter().any(|kind| TYPES.iter().any(|known| kind == known))
        || DECISIVE.iter().any(|key| schema.get(key).is_some())
}

/// Whether it is a schema that some JSON does not fit.
pub fn constrains(schema: &Value) -> bool {
    is_decided(schema)
        || (is_schema(schema) && schema.as_object().is_some_and(|keys| keys.keys().any(|key| is_constraint(key))))
}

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

pub fn required(schema: &Map<String, Value>) -> &[Value] {
    schema.get("required").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

pub fn requires_only_listed(schema: &Map<String, Value>) -> bool {
    required(schema).iter().all(|name| name.as_str().and_then(|name| schema.get("properties")?.get(name)).is_some())
}

//! JSON schemas as pieces of a Lark grammar.

use serde_json::{Map, Value, json};

use super::pattern::without_look_arounds;

/// Those that llguidance knows. Any other is only a note, as the standard has it.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const OTHER_PARTS: &str = "anyOf oneOf allOf prefixItems items additionalItems additionalProperties propertyNames";
const COUNTS: [&str; 6] = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];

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

/// JSON that follows a schema, with at most one space between its tokens. What this lets through of `oneOf`,
/// `uniqueItems`, `propertyNames` and look-arounds is left to a [`Check`](super::check::Check).
pub fn json(schema: &Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"anyOf": [schema]}) };
    require_tags(&mut schema);
    let mut is_combined = false;
    // Only one that is seen here is sure to be checked.
    let mut has_one_of = false;
    each_part(&mut schema, &mut |part| {
        let has = |keys: &[&str]| keys.iter().any(|key| part.contains_key(*key));
        has_one_of |= has(&["oneOf"]);
        is_combined |= has(&["allOf"]) || has(&["properties", "required"]) && has(&["$ref", "anyOf", "oneOf"]);
    });
    let root = schema.clone();
    each_part(&mut schema, &mut |part| {
        name_properties(part, &root);
        simplify(part);
    });
    // Where schemas are combined, closing one changes what the others mean.
    if !is_combined {
        each_part(&mut schema, &mut close);
    }
    schema["x-guidance"] = json!({"coerce_one_of": has_one_of, "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    format!("%json {schema}")
}

/// Whether a keyword's value is a schema, or a list or a map of them.
pub fn has_parts(key: &str) -> bool {
    MAPS.contains(&key) || OTHER_PARTS.split(' ').any(|known| known == key)
}

/// Visits a schema, and every one inside it.
pub fn each_part(schema: &mut Value, visit: &mut dyn FnMut(&mut Map<String, Value>)) {
    let Some(schema) = schema.as_object_mut() else { return };
    visit(schema);
    for (key, value) in schema.iter_mut().filter(|(key, _)| has_parts(key)) {
        match value {
            Value::Object(inner) if MAPS.contains(&&key[..]) => {
                inner.values_mut().for_each(|inner| each_part(inner, visit))
            }
            Value::Array(inner) => inner.iter_mut().for_each(|inner| each_part(inner, visit)),
            inner => each_part(inner, visit),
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

/// Puts `propertyNames` as a list of properties or a pattern for them, where it is one of those.
fn name_properties(schema: &mut Map<String, Value>, root: &Value) {
    let Some(names) = schema.shift_remove("propertyNames") else { return };
    let names = names["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(&names);
    let others = schema.get("additionalProperties").cloned().unwrap_or(true.into());
    if others == false || schema.contains_key("patternProperties") {
        return;
    }
    let length = |key| names[key].as_f64().map(|count| count.to_string());
    let by_length = (length("minLength").or(length("maxLength")).is_some()).then(|| {
        format!("^(?s:.{{{},{}}})$", length("minLength").unwrap_or("0".into()), length("maxLength").unwrap_or_default())
    });
    let by_format = (names["format"] == "uuid").then(|| "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$".into());
    let pattern = names["pattern"].as_str().map(|pattern| without_look_arounds(pattern).swap_remove(0));
    if let Some(listed) = names["enum"].as_array().map(Vec::as_slice).or(names.get("const").map(std::slice::from_ref)) {
        let Value::Object(properties) = schema.entry("properties").or_insert(json!({})) else { return };
        listed.iter().filter_map(Value::as_str).for_each(|name| _ = properties.entry(name).or_insert(others.clone()));
    } else if let Some(pattern) = pattern.or(by_format).or(by_length).filter(|_| !schema.contains_key("properties")) {
        schema.insert("patternProperties".into(), json!({pattern: others}));
    } else if *names != false {
        return;
    }
    schema.insert("additionalProperties".into(), false.into());
}

/// Puts what Pydantic and zod write in terms that llguidance knows.
fn simplify(schema: &mut Map<String, Value>) {
    schema.shift_remove("uniqueItems");
    for (_, count) in schema.iter_mut().filter(|(key, _)| COUNTS.contains(&&key[..])) {
        count.as_f64().filter(|own| own.fract() == 0.0 && *own >= 0.0).inspect(|own| *count = (*own as u64).into());
    }
    if let Some(anchor) = schema.get("$id").and_then(|id| id.as_str()?.strip_prefix('#')).map(String::from) {
        schema.shift_remove("$id");
        schema.extend((!anchor.is_empty() && !anchor.starts_with('/')).then(|| ("$anchor".into(), anchor.into())));
    }
    if schema.get("format") == Some(&json!("uuid4")) {
        let pattern = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$";
        schema.entry("pattern").or_insert(pattern.into());
    }
    if schema.get("format").is_some_and(|format| !FORMATS.iter().any(|known| format == known)) {
        schema.shift_remove("format");
    }
    let mut more = Vec::new();
    if let Some(Value::String(pattern)) = schema.get_mut("pattern") {
        let mut patterns = without_look_arounds(pattern).into_iter();
        *pattern = patterns.next().unwrap_or_default();
        more.extend(patterns.map(|pattern| json!({"pattern": pattern})));
    }
    // It is how zod says "never".
    if schema.get("not") == Some(&json!({})) {
        more.extend(schema.shift_remove("not").map(|_| json!(false)));
    }
    if !more.is_empty()
        && let Value::Array(all) = schema.entry("allOf").or_insert(json!([]))
    {
        all.extend(more);
    }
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

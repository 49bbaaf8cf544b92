//! The tools that OpenAI defines and its clients run. To the model, each is a function named as its type.

use serde_json::{Value, json};

/// Each type, and the field in which a call has its arguments.
const FIELDS: [(&str, &str); 4] =
    [("shell", "action"), ("local_shell", "action"), ("apply_patch", "operation"), ("tool_search", "arguments")];

pub fn field(kind: &str) -> Option<&'static str> {
    FIELDS.iter().find(|(known, _)| *known == kind).map(|(_, field)| *field)
}

/// With a description and parameters, as a function is declared.
pub fn declaration(tool: &Value) -> Value {
    let text = json!({"type": "string"});
    let texts = json!({"type": "array", "items": text});
    let (description, properties, required) = match tool["type"].as_str() {
        Some("shell") => (
            "Runs shell commands in order.",
            json!({"commands": texts, "timeout_ms": {"type": "integer"}}),
            json!(["commands"]),
        ),
        Some("local_shell") => (
            "Runs one program, given with its arguments.",
            json!({"command": texts, "working_directory": text, "timeout_ms": {"type": "integer"}}),
            json!(["command"]),
        ),
        Some("apply_patch") => (
            "Creates, updates or deletes a file. In a diff, each line starts with + (added), - (removed) or a space \
             (context), and @@ starts a hunk. A new file's lines all start with +.",
            json!({"type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]}, "path": text, "diff": text}),
            json!(["type", "path"]),
        ),
        _ => ("Finds more tools.", json!({"query": text}), json!(["query"])),
    };
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    let or = |field: &str, default: Value| tool.get(field).filter(|own| !own.is_null()).cloned().unwrap_or(default);
    json!({"description": or("description", description.into()), "parameters": or("parameters", parameters)})
}

/// An item of output, less its ids.
pub fn call(kind: &str, arguments: &str) -> Option<Value> {
    let mut arguments = serde_json::from_str(arguments).ok().filter(Value::is_object).unwrap_or(json!({}));
    let mut item = json!({"type": format!("{kind}_call"), "status": "completed"});
    match kind {
        "local_shell" => {
            [("type", json!("exec")), ("env", json!({}))].into_iter().for_each(|(key, own)| arguments[key] = own)
        }
        "tool_search" => item["execution"] = "client".into(),
        _ => {}
    }
    item[field(kind)?] = arguments;
    Some(item)
}

/// What the model wrote of such an item.
pub fn arguments(kind: &str, item: &Value) -> Option<Value> {
    let mut arguments = item[field(kind)?].clone();
    if let Some(members) = arguments.as_object_mut() {
        members.retain(|key, own| !own.is_null() && !(kind == "local_shell" && (key == "type" || *own == json!({}))));
    }
    Some(arguments)
}

//! Schemas for the tests of this module and its neighbours.

use serde_json::{Value, json};

use super::Schema;

pub(crate) const DRAFT_7: &str = "http://json-schema.org/draft-07/schema#";

pub(crate) fn schema(json: Value) -> Schema {
    Schema::compile(json).unwrap()
}

pub(crate) fn object(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}

pub(crate) fn closed(properties: Value, required: &[&str]) -> Value {
    with(object(properties, required), "additionalProperties", json!(false))
}

pub(crate) fn with(mut json: Value, key: &str, value: Value) -> Value {
    json[key] = value;
    json
}

/// The output of `model_json_schema()` in Pydantic 2.14.
pub(crate) fn pydantic() -> Value {
    serde_json::from_str(include_str!("pydantic.json")).unwrap()
}

/// In the manner of zod-to-json-schema: draft 07, a root `$ref`, and references into other fields.
pub(crate) fn zod() -> Value {
    json!({
        "$schema": DRAFT_7,
        "$ref": "#/definitions/User",
        "definitions": {"User": closed(json!({
            "id": {"type": "string", "format": "uuid"},
            "email": {"type": "string", "pattern": "^(?!\\.)(?!.*\\.\\.)[A-Za-z0-9_'+\\-\\.]*@[a-z.]+$"},
            "backup": {"anyOf": [{"not": {}}, {"$ref": "#/definitions/User/properties/email"}]},
            "point": {"type": "array", "minItems": 2, "maxItems": 2, "items": [{"type": "number"}, {"type": "string"}]},
            "role": {"type": "string", "enum": ["admin", "guest"], "default": "guest"},
            "friends": {"type": "array", "items": {"$ref": "#/definitions/User"}}
        }), &["id"])}
    })
}

/// Two closed versions under one `anyOf`, told apart by a constant.
pub(crate) fn versioned() -> Value {
    let text = json!({"type": "string"});
    json!({"anyOf": [
        closed(json!({"schema_version": {"const": "1.0"}, "text": text}), &["schema_version", "text"]),
        closed(
            json!({"schema_version": {"const": "2.0"}, "title": text, "body": text, "lang": {"default": "en"}}),
            &["schema_version", "title", "body"]
        )
    ]})
}

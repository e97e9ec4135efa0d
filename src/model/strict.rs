//! Narrows a schema to the part of JSON Schema that a provider can enforce.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::draft::{items_of, text_of};
use super::schema::{DEFINITIONS, visit_references};
use crate::spec::Provider;

const FORMATS: [&str; 9] = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];

/// Returns the schema with its objects closed to unlisted properties, or `None` if the provider cannot express it.
///
/// The providers differ on a constraint that strict mode lacks, such as `minLength`. For OpenAI the result is `None`,
/// so the caller sends the whole schema in lenient mode, and a local server can still enforce it. Anthropic has no
/// lenient mode, so the constraint is left out.
pub(super) fn narrow(schema: &Value, provider: Provider) -> Option<Value> {
    let mut narrowed = narrow_node(schema, provider)?;
    let mut definitions = BTreeMap::new();
    for keyword in DEFINITIONS {
        for (name, definition) in narrowed.get_mut(keyword).and_then(Value::as_object_mut).into_iter().flatten() {
            definitions.insert(format!("#/{keyword}/{name}"), references(definition));
        }
    }
    let known = |target: &String| definitions.contains_key(target) || (provider == Provider::OpenAi && target == "#");
    let resolves = references(&mut narrowed).iter().all(known);
    (resolves && (provider == Provider::OpenAi || !is_recursive(definitions))).then_some(narrowed)
}

fn references(schema: &mut Value) -> Vec<String> {
    let mut targets = Vec::new();
    visit_references(schema, &mut |target| targets.push(target.clone()));
    targets
}

/// Removes the definitions that refer to no remaining one, until only cycles could be left.
fn is_recursive(mut definitions: BTreeMap<String, Vec<String>>) -> bool {
    loop {
        let before = definitions.clone();
        definitions.retain(|_, targets| targets.iter().any(|target| before.contains_key(target)));
        if definitions.len() == before.len() {
            return !definitions.is_empty();
        }
    }
}

fn narrow_node(schema: &Value, provider: Provider) -> Option<Value> {
    let openai = provider == Provider::OpenAi;
    let scalar = |value: &Value| !value.is_object() && !value.is_array();
    let mut out = Map::new();
    for (keyword, value) in schema.as_object()? {
        let value = match keyword.as_str() {
            "type" | "required" | "description" | "$ref" => value.clone(),
            "const" if scalar(value) => value.clone(),
            "enum" if items_of(value).iter().all(scalar) => value.clone(),
            "additionalProperties" if *value == false => value.clone(),
            "const" | "enum" | "additionalProperties" => return None,
            "items" => narrow_node(value, provider)?,
            "properties" | "$defs" | "definitions" => {
                let named = value
                    .as_object()?
                    .iter()
                    .map(|(name, schema)| Some((name.clone(), narrow_node(schema, provider)?)));
                Value::Object(named.collect::<Option<_>>()?)
            }
            "anyOf" | "oneOf" => {
                let choices =
                    value.as_array()?.iter().map(|schema| narrow_node(schema, provider)).collect::<Option<_>>()?;
                if out.insert("anyOf".into(), choices).is_some() {
                    return None;
                }
                continue;
            }
            "allOf" | "prefixItems" | "patternProperties" | "if" | "dependentSchemas" | "$dynamicRef" => return None,
            "format" if FORMATS.contains(&text_of(value)) => value.clone(),
            "minItems" if openai || value.as_u64().is_some_and(|least| least <= 1) => value.clone(),
            "maxItems" | "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" | "pattern"
                if openai =>
            {
                value.clone()
            }
            "minLength" | "maxLength" | "uniqueItems" | "contains" | "minProperties" | "maxProperties"
            | "propertyNames" | "dependentRequired" | "not"
                if openai =>
            {
                return None;
            }
            _ => continue,
        };
        out.insert(keyword.clone(), value);
    }
    complete_node(out, schema, provider)
}

/// Checks that the keywords kept from `schema` make a node that the provider accepts, and adds what it requires.
fn complete_node(mut out: Map<String, Value>, schema: &Value, provider: Provider) -> Option<Value> {
    if out.contains_key("$ref") {
        out.shift_remove("description");
        return (out.len() == 1).then(|| out.into());
    }
    if out.contains_key("anyOf") {
        return out.keys().all(|keyword| keyword == "anyOf" || keyword == "description").then(|| out.into());
    }
    if !out.contains_key("type") {
        let values = schema.get("const").map_or(items_of(&schema["enum"]), std::slice::from_ref);
        if values.is_empty() || !values.iter().all(Value::is_string) {
            return None;
        }
        out.insert("type".into(), "string".into());
    }
    let may_be = |kind: &str| schema["type"] == kind || items_of(&schema["type"]).iter().any(|listed| listed == kind);
    if may_be("array") && !out.contains_key("items") {
        return None;
    }
    if may_be("object") {
        let properties = schema["properties"].as_object()?;
        let required = items_of(&schema["required"]);
        // Closing an object that lists no properties would leave the model only `{}`.
        let free_form = properties.is_empty() && !out.contains_key("additionalProperties");
        let unlisted = required.iter().any(|name| !properties.contains_key(text_of(name)));
        if free_form || unlisted || (provider == Provider::OpenAi && required.len() < properties.len()) {
            return None;
        }
        out.insert("additionalProperties".into(), false.into());
    }
    Some(out.into())
}

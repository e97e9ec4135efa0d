//! The JSON Schema of `muster.toml`, for editors. It is derived from the types that the manifest is parsed into, and
//! the comments on their fields are its descriptions.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Value, json};

use super::tables::Manifest;

/// Returns the schema in draft 7, which the editors' TOML plugins understand. It covers the keys and their types. The
/// rules that involve several keys are left to `muster check`.
pub(crate) fn json_schema() -> Value {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(remove_null));
    let mut schema = settings.into_generator().into_root_schema_for::<Manifest>();
    schema.insert("title".to_owned(), "muster.toml".into());
    schema.insert("description".to_owned(), "The manifest of a Muster system.".into());
    schema.to_value()
}

/// TOML has no null, so an editor must not offer one for an optional key.
fn remove_null(schema: &mut Schema) {
    if schema.get("default") == Some(&Value::Null) {
        schema.remove("default");
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| *choice != json!({"type": "null"}));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use walkdir::WalkDir;

    use super::super::document::Document;
    use super::*;

    fn errors(text: &str) -> Vec<String> {
        let manifest: Value = toml::from_str(text).unwrap();
        let validator = jsonschema::validator_for(&json_schema()).unwrap();
        validator.iter_errors(&manifest).map(|error| error.to_string()).collect()
    }

    /// The path and the text of each file under `folder` whose name ends with `suffix`.
    fn files(folder: &str, suffix: &str) -> Vec<(String, String)> {
        let entries = WalkDir::new(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).into_iter();
        let paths = entries.map(|entry| entry.unwrap().path().display().to_string());
        paths
            .filter(|path| path.ends_with(suffix))
            .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
            .collect()
    }

    #[test]
    fn every_example_fits() {
        let manifests = files("examples", "/muster.toml");
        assert!(manifests.len() >= 5);
        for (path, text) in manifests {
            assert_eq!(errors(&text), [""; 0], "{path}");
        }
    }

    /// A block is taken for a manifest if it has one of the manifest's tables. Most leave out `name`.
    #[test]
    fn every_manifest_in_the_docs_fits() {
        let schema = json_schema();
        let mut checked = 0;
        for (path, page) in files("docs", ".md") {
            for block in page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()) {
                let Ok(table) = block.parse::<toml::Table>() else { continue };
                if !table.iter().any(|(key, value)| value.is_table() && schema["properties"].get(key).is_some()) {
                    continue;
                }
                let mut errors = errors(block);
                if !table.contains_key("name") {
                    errors.retain(|error| !error.ends_with("is a required property"));
                }
                assert_eq!(errors, [""; 0], "{path}:\n{block}");
                checked += 1;
            }
        }
        assert!(checked >= 20, "{checked}");
    }

    #[test]
    fn the_schema_and_the_parser_agree() {
        for (keys, is_valid) in [
            ("venv = '.venv'", true),
            ("vnev = '.venv'", false),
            ("agents.a = { accepts = 'a@1', remember = true }", true),
            ("agents.a = { accepts = ['a@1', 'a@2'], remember = 'true' }", true),
            ("agents.a.accepts = [1]", false),
            ("agents.a.timout = '5m'", false),
            ("agents.a.timeout = 30", false),
            ("agents.a.concurrency = 0", false),
            ("agents.a.stdout = 'txt'", false),
            ("agents.a.approve = { refund = true, shop.cancel = 'arguments.amount > 1' }", true),
            ("agents.a.approve.shop.cancel = 1", false),
            ("agents.a.per_key = { key = 'session_id', mxa = 2 }", false),
            ("agents.a.config = { anything = [1, { at = 'all' }] }", true),
            ("workflows.w.step = []", false),
            ("workflows.w.steps = [{ id = 'a', agnet = 'a' }]", false),
            ("workflows.w.steps = [{ id = 'a', gate.fallback = 'b', revise.while = 'true' }]", true),
            ("workflows.w.steps = [{ id = 'a', gate.fallback = { agent = 'b', input = 1 } }]", true),
            ("workflows.w.steps = [{ id = 'a', gate.fallback.agnet = 'b' }]", false),
            ("workflows.w.steps = [{ id = 'a', revise.condition = 'true' }]", false),
            ("teams.t = { mode = 'route', model = 'm', members = [] }", true),
            ("teams.t = { mode = 'route', model = 'm' }", false),
            ("teams.t = { mode = 'route', model = 'm', members = [], rounds = 1 }", false),
            ("schedules.s = { target = 'a', corn = '@daily' }", false),
            ("models.m = { provider = 'openai', model = 'm', url = 'x' }", false),
            ("mcp.m.commands = []", false),
            ("limits = { payload = 1000, memory = '1GiB', depth = 3 }", true),
            ("limits.payloads = 1000", false),
            ("messages.hops = 1", false),
            ("leader.replica = 1", false),
            ("broker.replica = 1", false),
            ("notify.url = 'x'", false),
        ] {
            let text = format!("name = 'test'\n{keys}");
            assert_eq!(Document::new("muster.toml", text.clone()).parse::<Manifest>().is_ok(), is_valid, "{keys}");
            assert_eq!(errors(&text).is_empty(), is_valid, "{keys}");
        }
    }

    #[test]
    fn every_key_has_a_description_and_none_may_be_null() {
        let schema = json_schema();
        for table in schema["definitions"].as_object().unwrap().values().chain([&schema]) {
            for (key, property) in table["properties"].as_object().into_iter().flatten() {
                assert!(property["description"].is_string(), "`{key}` needs a comment on its field");
            }
        }
        let text = schema.to_string();
        assert!(!text.contains("\"null\"") && !text.contains(":null"), "{text}");
    }
}

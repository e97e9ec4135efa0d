//! Templates and conditions. Only the manifest's text is ever evaluated; data is only ever a value.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde_json::Value;

use crate::protocol::State;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().expect("the default syntax"));
    // One template must not hold up a leader that drives thousands of runs.
    environment.set_fuel(Some(5_000_000));
    environment.set_formatter(|out, _, value| {
        let written = match to_json(value) {
            Ok(Value::String(text)) => out.write_str(&text),
            Ok(Value::Null) => Ok(()),
            Ok(other) => out.write_str(&other.to_string()),
            Err(_) => return Err(minijinja::ErrorKind::UndefinedError.into()),
        };
        Ok(written?)
    });
    environment
});

/// The variables of a template. Clones share the data.
#[derive(Debug, Clone, Default)]
pub(crate) struct Scope(Vec<(&'static str, minijinja::Value)>);

impl Scope {
    pub const STATES: [(&str, State); 3] = [
        ("session_state", State::Session),
        ("team_session_state", State::Team),
        ("workflow_session_state", State::Workflow),
    ];

    pub fn with(mut self, name: &'static str, value: &Value) -> Self {
        self.0.push((name, minijinja::Value::from(Serde(value))));
        self
    }

    /// Fills in every string of a manifest value. A string that is one `{{ … }}` keeps the type of its value.
    pub fn render(&self, template: &Value) -> Result<Value, String> {
        Ok(match template {
            Value::String(text) => match sole_expression(text) {
                Some(expression) => self.evaluate(expression)?,
                None if !text.contains('{') => template.clone(),
                None => ENVIRONMENT.render_str(text, self.context()).map_err(|e| explain(text, &e))?.into(),
            },
            Value::Array(items) => items.iter().map(|item| self.render(item)).collect::<Result<_, _>>()?,
            Value::Object(fields) => {
                let fields = fields.iter().map(|(key, value)| Ok((key.clone(), self.render(value)?)));
                Value::Object(fields.collect::<Result<_, String>>()?)
            }
            other => other.clone(),
        })
    }

    pub fn evaluate(&self, expression: &str) -> Result<Value, String> {
        let expression = bare(expression);
        let value = ENVIRONMENT.compile_expression(expression).and_then(|compiled| compiled.eval(self.context()));
        to_json(&value.map_err(|error| explain(expression, &error))?).map_err(|why| format!("`{expression}` {why}"))
    }

    pub fn holds(&self, condition: &str) -> Result<bool, String> {
        self.evaluate(condition).map(|value| minijinja::Value::from(Serde(&value)).is_true())
    }

    fn context(&self) -> minijinja::Value {
        minijinja::Value::from_pairs(self.0.iter().cloned())
    }
}

/// The dotted names that the strings of a manifest value read, such as `steps.research.output`.
pub(crate) fn names_in_value(template: &Value) -> Result<BTreeSet<String>, String> {
    let children: Vec<&Value> = match template {
        Value::String(text) => {
            let compiled = ENVIRONMENT.template_from_str(text).map_err(|error| explain(text, &error))?;
            return Ok(without_globals(compiled.undeclared_variables(true)));
        }
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => Vec::new(),
    };
    children.into_iter().try_fold(BTreeSet::new(), |names, child| Ok(&names | &names_in_value(child)?))
}

pub(crate) fn names_in_expression(expression: &str) -> Result<BTreeSet<String>, String> {
    let compiled = ENVIRONMENT.compile_expression(bare(expression)).map_err(|error| explain(expression, &error))?;
    Ok(without_globals(compiled.undeclared_variables(true)))
}

fn without_globals(names: impl IntoIterator<Item = String>) -> BTreeSet<String> {
    names.into_iter().filter(|name| ENVIRONMENT.globals().all(|(global, _)| global != name)).collect()
}

pub(crate) fn sole_expression(text: &str) -> Option<&str> {
    let inner = text.strip_prefix("{{")?.strip_suffix("}}")?;
    (!inner.contains("}}") || ENVIRONMENT.compile_expression(inner).is_ok()).then(|| inner.trim())
}

/// A condition is written without braces, but means the same with them.
fn bare(expression: &str) -> &str {
    sole_expression(expression.trim()).unwrap_or(expression)
}

/// Serialising would turn an undefined value inside a list or a map into null, which is the silent emptiness that
/// strict templates exist to prevent.
fn to_json(value: &minijinja::Value) -> Result<Value, String> {
    let items = || value.try_iter().map_err(|error| error.to_string());
    match value.kind() {
        ValueKind::Undefined => Err("is undefined".to_owned()),
        ValueKind::Seq | ValueKind::Iterable => items()?.map(|item| to_json(&item)).collect(),
        ValueKind::Map => {
            let field =
                |key: minijinja::Value| Ok((key.to_string(), to_json(&value.get_item(&key).unwrap_or_default())?));
            items()?.map(field).collect::<Result<_, String>>().map(Value::Object)
        }
        _ => serde_json::to_value(value).map_err(|error| format!("is not JSON: {error}")),
    }
}

fn explain(source: &str, error: &minijinja::Error) -> String {
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    let part = error.range().and_then(|range| source.get(range)).filter(|part| part.trim() != source.trim());
    let at = part.map(|part| format!(" at `{part}`")).unwrap_or_default();
    format!("`{}`: {}{detail}{at}", crate::text::clip(source, 200), error.kind())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn scope() -> Scope {
        Scope::default().with("input", &json!({"n": 2, "list": ["a", true], "text": "{{ input.n }}", "none": null}))
    }

    #[test]
    fn one_expression_keeps_its_type_and_several_make_text() {
        let template = json!({"n": "{{ input.n }}", "s": "{{ input.n }}: {{ input.list }}{{ input.none }}\n"});
        assert_eq!(scope().render(&template).unwrap(), json!({"n": 2, "s": "2: [\"a\",true]\n"}));
        assert_eq!(scope().render(&json!("{{ {'a': {'b': input.n}} }}")).unwrap(), json!({"a": {"b": 2}}));
    }

    #[test]
    fn data_is_never_a_template() {
        let rendered = scope().render(&json!(["{{ input.text }}", "<{{ input.text }}>"])).unwrap();
        assert_eq!(rendered, json!(["{{ input.n }}", "<{{ input.n }}>"]));
    }

    #[test]
    fn undefined_is_an_error_wherever_it_hides() {
        for text in ["{{ input.gone }}", "x {{ input.gone }}", "{{ [input.gone] }}", "{{ {'k': input.gone} }}"] {
            let error = scope().render(&json!(text)).unwrap_err();
            assert!(error.contains("input.gone") && error.contains("undefined"), "{error}");
        }
        for condition in ["input.gone", "input.gone != 'APPROVED'", "input.gone > 1"] {
            assert!(scope().holds(condition).is_err(), "{condition}");
        }
        assert_eq!(scope().holds("input.gone is defined"), Ok(false));
    }
}

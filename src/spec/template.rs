//! Templates and conditions. Only the manifest's text is ever evaluated; data is only ever a value.
//!
//! Limits apply during evaluation. MiniJinja's lists are lazy and share their items, so a value that costs nothing
//! to make can be gigabytes as JSON or as text. Each value is therefore measured before it is expanded.

mod budget;
mod cost;
mod hooks;
mod json;
mod nesting;
mod program;

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::value::{Serde, ValueKind};
use serde_json::Value;

pub(crate) use self::budget::Bounds;
use self::budget::{Budget, Purpose};
use self::hooks::ENVIRONMENT;
use self::program::Program;
use crate::protocol::State;
use crate::text::clip;

/// Why a template has no value.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum TemplateError {
    /// The template is wrong, or does not fit its data.
    #[error("{0}")]
    Invalid(String),
    /// It was stopped at a limit, which the text names.
    #[error("{0}")]
    Limit(String),
}

impl TemplateError {
    /// Puts the template before words such as "is undefined".
    fn about(self, source: &str) -> Self {
        match self {
            Self::Invalid(why) => Self::Invalid(format!("`{source}` {why}")),
            Self::Limit(why) => Self::Limit(format!("`{}` {why}", clip(source, 200))),
        }
    }

    fn from_engine(source: &str, error: &minijinja::Error) -> Self {
        let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        match causes.find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(ours) => ours.clone().about(source),
            None if error.kind() == minijinja::ErrorKind::OutOfFuel => {
                Self::Limit("does more work than one template may; leave that work to an agent".to_owned())
                    .about(source)
            }
            None => Self::Invalid(explain(source, error)),
        }
    }
}

impl From<TemplateError> for minijinja::Error {
    fn from(error: TemplateError) -> Self {
        match error {
            TemplateError::Invalid(_) => minijinja::ErrorKind::UndefinedError.into(),
            TemplateError::Limit(_) => Self::from(minijinja::ErrorKind::InvalidOperation).with_source(error),
        }
    }
}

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
    ///
    /// Sizes are counted from below, so the caller still admits the result by its exact size.
    pub fn render(&self, template: &Value, bounds: impl Into<Bounds>) -> Result<Value, TemplateError> {
        render(template, &Budget::new(self, bounds.into(), Purpose::Payload), 0)
    }

    /// The value of a `for_each`, which the caller refuses if it is not a list.
    pub fn items(&self, expression: &str, bounds: impl Into<Bounds>) -> Result<Value, TemplateError> {
        let budget = Budget::new(self, bounds.into(), Purpose::Items);
        evaluate(expression, &budget, |value| {
            budget.admit_items(value)?;
            budget.admit_result(value, 0)?;
            json::convert(value)
        })
    }

    pub fn holds(&self, condition: &str, bounds: impl Into<Bounds>) -> Result<bool, TemplateError> {
        let budget = Budget::new(self, bounds.into(), Purpose::Condition);
        evaluate(condition, &budget, |value| {
            budget.admit_result(value, 0)?;
            Ok(match value.kind() {
                ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => json::items(value).next().is_some(),
                _ => minijinja::Value::from(Serde(json::convert(value)?)).is_true(),
            })
        })
    }
}

/// `depth` lists and objects of the manifest enclose `template`.
fn render(template: &Value, budget: &Arc<Budget>, depth: usize) -> Result<Value, TemplateError> {
    let inner = |template| render(template, budget, depth + 1);
    match template {
        Value::String(text) => match sole_expression(text) {
            Some(expression) => evaluate(expression, budget, |value| {
                budget.admit_result(value, depth)?;
                json::convert(value)
            }),
            None if !text.contains('{') => Ok(template.clone()),
            None => {
                let rendered = Program::template(text).and_then(|program| program.render(budget));
                budget.release();
                rendered.map(Value::String).map_err(|error| TemplateError::from_engine(text, &error))
            }
        },
        Value::Array(items) => items.iter().map(inner).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| Ok((key.clone(), inner(value)?))).collect(),
        other => Ok(other.clone()),
    }
}

fn evaluate<T>(
    expression: &str,
    budget: &Arc<Budget>,
    finish: impl FnOnce(&minijinja::Value) -> Result<T, TemplateError>,
) -> Result<T, TemplateError> {
    let expression = bare(expression);
    let result = match Program::expression(expression).and_then(|program| program.evaluate(budget)) {
        Ok(value) => finish(&value).map_err(|error| error.about(expression)),
        Err(error) => Err(TemplateError::from_engine(expression, &error)),
    };
    budget.release();
    result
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

fn explain(source: &str, error: &minijinja::Error) -> String {
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    let part = error.range().and_then(|range| source.get(range)).filter(|part| part.trim() != source.trim());
    let at = part.map(|part| format!(" at `{part}`")).unwrap_or_default();
    format!("`{}`: {}{detail}{at}", clip(source, 200), error.kind())
}

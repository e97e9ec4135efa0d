//! Templates and conditions. Only the manifest's text is ever evaluated; data is only ever a value.
//!
//! Limits apply during evaluation. MiniJinja's lists are lazy and share their items, so a value that costs nothing
//! to make can be gigabytes as JSON or as text. Each value is therefore measured before it is expanded.

mod budget;
mod cost;
mod hooks;
mod json;
mod names;
mod nesting;
mod number;
mod program;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use minijinja::ErrorKind;
use minijinja::value::{Serde, ValueKind};
use serde_json::Value;

pub(crate) use self::budget::Bounds;
use self::budget::{Budget, Purpose};
use self::hooks::ENVIRONMENT;
use self::json::Destination;
pub(crate) use self::names::{Name, names_in_expression, names_in_value};
use self::program::Program;
use crate::json::field_path;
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
            Self::Invalid(why) => Self::Invalid(format!("`{}` {why}", clip(source, 200))),
            Self::Limit(why) => Self::Limit(format!("`{}` {why}", clip(source, 200))),
        }
    }

    fn from_engine(source: &str, is_expression: bool, error: &minijinja::Error) -> Self {
        let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        match causes.find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(ours @ Self::Invalid(_)) => {
                let line = error.line().and_then(|line| source.lines().nth(line.checked_sub(1)?));
                ours.clone().about(line.map_or(source, str::trim))
            }
            Some(ours) => ours.clone().about(source),
            None if error.kind() == ErrorKind::OutOfFuel => {
                Self::Limit("does more work than one template may; leave that work to an agent".to_owned())
                    .about(source)
            }
            None => Self::Invalid(explain(source, is_expression, error)),
        }
    }
}

impl From<TemplateError> for minijinja::Error {
    fn from(error: TemplateError) -> Self {
        Self::from(ErrorKind::InvalidOperation).with_source(error)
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
        render(template, &Budget::new(self, bounds.into(), Purpose::Payload), 0, "$")
    }

    /// The value of a `for_each`, which the caller refuses if it is not a list.
    pub fn items(&self, expression: &str, bounds: impl Into<Bounds>) -> Result<Value, TemplateError> {
        let budget = Budget::new(self, bounds.into(), Purpose::Items);
        evaluate(expression, &budget, |value| {
            budget.admit_items(value)?;
            budget.admit_result(value, 0)?;
            json::convert(value, "$")
        })
    }

    pub fn holds(&self, condition: &str, bounds: impl Into<Bounds>) -> Result<bool, TemplateError> {
        let budget = Budget::new(self, bounds.into(), Purpose::Condition);
        evaluate(condition, &budget, |value| {
            budget.admit_result(value, 0)?;
            json::check(value, "$", Destination::Json)?;
            Ok(match value.kind() {
                ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => json::items(value).next().is_some(),
                _ => value.is_true(),
            })
        })
    }
}

/// `depth` lists and objects of the manifest enclose `template`, whose place among them is `path`.
fn render(template: &Value, budget: &Arc<Budget>, depth: usize, path: &str) -> Result<Value, TemplateError> {
    let inner = |template, path: String| render(template, budget, depth + 1, &path);
    match template {
        Value::String(text) => match sole_expression(text) {
            Some(expression) => evaluate(expression, budget, |value| {
                budget.admit_result(value, depth)?;
                json::convert(value, path)
            }),
            None if !text.contains('{') => Ok(template.clone()),
            None => {
                let rendered = Program::template(text).and_then(|program| program.render(budget));
                budget.release();
                rendered.map(Value::String).map_err(|error| TemplateError::from_engine(text, false, &error))
            }
        },
        Value::Array(items) => items.iter().zip(0..).map(|(item, at)| inner(item, format!("{path}[{at}]"))).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| Ok((key.clone(), inner(value, field_path(path, key))?))).collect()
        }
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
        Ok(value) if value.is_undefined() => {
            let hint = names::suggestion_at(expression, true, 0..expression.len()).map(|hint| format!("; {hint}"));
            Err(TemplateError::Invalid(format!("is undefined{}", hint.unwrap_or_default())).about(expression))
        }
        Ok(value) => finish(&value).map_err(|error| error.about(expression)),
        Err(error) => Err(TemplateError::from_engine(expression, true, &error)),
    };
    budget.release();
    result
}

/// The expression of a string that is one `{{ … }}`.
pub(crate) fn sole_expression(text: &str) -> Option<&str> {
    let inner = without_trim_marks(text.strip_prefix("{{")?.strip_suffix("}}")?);
    (!inner.contains("}}") || ENVIRONMENT.compile_expression(inner).is_ok()).then(|| inner.trim())
}

/// The signs of `{{- x -}}` are about white space, and no arithmetic. That of `{{-1}}` is a minus.
fn without_trim_marks(inner: &str) -> &str {
    const MARKS: [char; 2] = ['-', '+'];
    match inner.strip_suffix(MARKS) {
        Some(inner) => inner.strip_prefix(MARKS).unwrap_or(inner),
        None => inner.strip_prefix(MARKS).filter(|rest| rest.starts_with(char::is_whitespace)).unwrap_or(inner),
    }
}

/// A condition is written without braces, but means the same with them.
fn bare(expression: &str) -> &str {
    sole_expression(expression.trim()).unwrap_or(expression)
}

fn explain(source: &str, is_expression: bool, error: &minijinja::Error) -> String {
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    let part = error.range().and_then(|range| source.get(range)).filter(|part| part.trim() != source.trim());
    let at = part.map(|part| format!(" at `{part}`")).unwrap_or_default();
    let hint = error.range().and_then(|range| names::suggestion_at(source, is_expression, range));
    let hint = hint.map(|hint| format!("; {hint}")).unwrap_or_default();
    format!("`{}`: {}{detail}{at}{hint}", clip(source, 200), error.kind())
}

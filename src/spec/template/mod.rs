//! Evaluates the templates and conditions of a manifest, with MiniJinja. Only the manifest's text is ever evaluated:
//! text that comes from a payload stays a plain value.
//!
//! The limits are applied during evaluation, not only to its result. MiniJinja's lists are lazy and share their items,
//! so a value that costs nothing to make can be gigabytes as JSON or as text. Each value is therefore measured before
//! it is expanded.
//!
//! [`Scope`] is the entry point. `program` compiles a template, and replaces each operation that can make a large value
//! with its wrapper from `hooks`. A wrapper asks `cost` how much memory the operation will take, and checks that
//! against the `budget`. `nesting` limits how deep values get, and `number` refuses silent rounding. `json` converts
//! the result, and `strict` has the further rules of [`Scope::holds_strictly`]. Apart from evaluation, `names` finds
//! the names that a template reads, so that a manifest can be checked.
//!
//! After an upgrade of MiniJinja, compare its filters and tests with the lists in `cost`.

mod budget;
mod cost;
mod hooks;
mod json;
mod names;
mod nesting;
mod number;
mod program;
mod strict;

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

/// How a source text is written.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Syntax {
    /// Text with `{{ … }}` and `{% … %}` in it.
    Template,
    /// One expression, without braces.
    Expression,
}

/// Why a template could not be evaluated.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum TemplateError {
    /// The template is wrong, or does not fit its data.
    #[error("{0}")]
    Invalid(String),
    /// The evaluation was stopped at a limit, which the text names.
    #[error("{0}")]
    Limit(String),
}

impl TemplateError {
    /// Quotes the template in front of the message, which starts with words such as "is undefined".
    fn about(self, source: &str) -> Self {
        match self {
            Self::Invalid(why) => Self::Invalid(format!("`{}` {why}", clip(source, 200))),
            Self::Limit(why) => Self::Limit(format!("`{}` {why}", clip(source, 200))),
        }
    }

    /// Converts an error of MiniJinja. If one of this module's checks has caused it, that check's error is used.
    fn from_engine(source: &str, syntax: Syntax, error: &minijinja::Error) -> Self {
        let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        match causes.find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(own_error @ Self::Invalid(_)) => {
                let line = error.line().and_then(|line| source.lines().nth(line.checked_sub(1)?));
                own_error.clone().about(line.map_or(source, str::trim))
            }
            Some(own_error) => own_error.clone().about(source),
            None if error.kind() == ErrorKind::OutOfFuel => {
                Self::Limit("does more work than one template may; leave that work to an agent".to_owned())
                    .about(source)
            }
            None => Self::Invalid(explain(source, syntax, error)),
        }
    }
}

impl From<TemplateError> for minijinja::Error {
    fn from(error: TemplateError) -> Self {
        Self::from(ErrorKind::InvalidOperation).with_source(error)
    }
}

/// The variables of a template. A caller adds them with [`Scope::with`], and then evaluates any number of templates
/// with [`Scope::render`], [`Scope::items`] and [`Scope::holds`]. Each evaluation has a budget of its own. Clones share
/// the data.
#[derive(Debug, Clone, Default)]
pub(crate) struct Scope(Vec<(&'static str, minijinja::Value)>);

impl Scope {
    /// The name of the variable that holds each kind of state.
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
    /// The size that is counted here is a lower bound, so the caller must still check the result's exact size.
    pub fn render(&self, template: &Value, bounds: impl Into<Bounds>) -> Result<Value, TemplateError> {
        render(template, &Budget::new(self, bounds.into(), Purpose::Payload), 0, "$")
    }

    /// Evaluates an expression, with or without braces.
    pub fn value_of(&self, expression: &str, bounds: impl Into<Bounds>) -> Result<Value, TemplateError> {
        let budget = Budget::new(self, bounds.into(), Purpose::Payload);
        evaluate(expression, &budget, |value| {
            budget.admit_result(value, 0)?;
            json::convert(value, "$")
        })
    }

    /// Evaluates the expression of a `for_each`. The caller must refuse a result that is not a list.
    pub fn items(&self, expression: &str, bounds: impl Into<Bounds>) -> Result<Value, TemplateError> {
        let budget = Budget::new(self, bounds.into(), Purpose::Items);
        evaluate(expression, &budget, |value| {
            budget.admit_items(value)?;
            budget.admit_result(value, 0)?;
            json::convert(value, "$")
        })
    }

    /// Evaluates a condition. An empty list or map counts as false.
    pub fn holds(&self, condition: &str, bounds: impl Into<Bounds>) -> Result<bool, TemplateError> {
        self.decide(condition, bounds.into(), Purpose::Condition)
    }

    /// Like [`Self::holds`], but it is an error to compare values of different types, or to skip a missing field.
    pub fn holds_strictly(&self, condition: &str, bounds: impl Into<Bounds>) -> Result<bool, TemplateError> {
        self.decide(condition, bounds.into(), Purpose::StrictCondition)
    }

    fn decide(&self, condition: &str, bounds: Bounds, purpose: Purpose) -> Result<bool, TemplateError> {
        let budget = Budget::new(self, bounds, purpose);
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

/// Renders one part of a manifest value. The part is inside `depth` lists and objects, at `path`.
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
                rendered.map(Value::String).map_err(|error| TemplateError::from_engine(text, Syntax::Template, &error))
            }
        },
        Value::Array(items) => items.iter().zip(0..).map(|(item, at)| inner(item, format!("{path}[{at}]"))).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| Ok((key.clone(), inner(value, field_path(path, key))?))).collect()
        }
        other => Ok(other.clone()),
    }
}

/// Evaluates an expression, and passes its value to `finish` before the budget lets go of the template's values.
fn evaluate<T>(
    expression: &str,
    budget: &Arc<Budget>,
    finish: impl FnOnce(&minijinja::Value) -> Result<T, TemplateError>,
) -> Result<T, TemplateError> {
    let expression = strip_braces(expression);
    let result = match Program::expression(expression, budget.is_strict()).and_then(|program| program.evaluate(budget))
    {
        Ok(value) if value.is_undefined() => {
            let hint = names::suggestion_at(expression, Syntax::Expression, 0..expression.len())
                .map(|hint| format!("; {hint}"));
            Err(TemplateError::Invalid(format!("is undefined{}", hint.unwrap_or_default())).about(expression))
        }
        Ok(value) => finish(&value).map_err(|error| error.about(expression)),
        Err(error) => Err(TemplateError::from_engine(expression, Syntax::Expression, &error)),
    };
    budget.release();
    result
}

/// Returns the expression inside `text`, if `text` is exactly one `{{ … }}`.
pub(crate) fn sole_expression(text: &str) -> Option<&str> {
    let inner = without_trim_marks(text.strip_prefix("{{")?.strip_suffix("}}")?);
    (!inner.contains("}}") || ENVIRONMENT.compile_expression(inner).is_ok()).then(|| inner.trim())
}

/// Removes the signs that control white space, as in `{{- x -}}`. The sign in `{{-1}}` is a minus, and stays.
fn without_trim_marks(inner: &str) -> &str {
    const MARKS: [char; 2] = ['-', '+'];
    match inner.strip_suffix(MARKS) {
        Some(inner) => inner.strip_prefix(MARKS).unwrap_or(inner),
        None => inner.strip_prefix(MARKS).filter(|rest| rest.starts_with(char::is_whitespace)).unwrap_or(inner),
    }
}

/// Removes the braces around a condition. A condition needs none, but means the same with them.
fn strip_braces(expression: &str) -> &str {
    sole_expression(expression.trim()).unwrap_or(expression)
}

/// Describes an error of MiniJinja, with the part of the source that it is about.
fn explain(source: &str, syntax: Syntax, error: &minijinja::Error) -> String {
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    let part = error.range().and_then(|range| source.get(range)).filter(|part| part.trim() != source.trim());
    let at = part.map(|part| format!(" at `{part}`")).unwrap_or_default();
    let hint = error.range().and_then(|range| names::suggestion_at(source, syntax, range));
    let hint = hint.map(|hint| format!("; {hint}")).unwrap_or_default();
    format!("`{}`: {}{detail}{at}{hint}", clip(source, 200), error.kind())
}

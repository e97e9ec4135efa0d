//! Reads environment variables, and expands `${VAR}` and `${VAR:-default}` in the values of the manifest.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::sync::lock;

/// Under `muster dev --debug`, this has the address of the debugger, for one agent's host and its worker.
#[cfg(feature = "cli")]
pub(crate) const DEBUGGER_VARIABLE: &str = "MUSTER_DEBUGGER";

/// The variables that `.env` adds to the environment. They are kept apart from it, so that an edit can replace them,
/// and so that a child process gets only those that it is given.
static FALLBACKS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

#[cfg(feature = "cli")]
pub(super) fn set_fallbacks(variables: BTreeMap<String, String>) {
    *lock(&FALLBACKS) = variables;
}

/// The variables that this process has from `.env`, and not from its environment.
#[cfg(feature = "cli")]
pub(crate) fn fallbacks() -> BTreeMap<String, String> {
    lock(&FALLBACKS).clone()
}

fn lookup(name: &str) -> Option<String> {
    std::env::var(name).ok().or_else(|| lock(&FALLBACKS).get(name).cloned())
}

/// Reads a variable. An empty one counts as unset, as it does for `:-` in a shell.
pub(crate) fn var(name: &str) -> Option<String> {
    lookup(name).filter(|value| !value.is_empty())
}

/// Expands the references in a text. It fails if a variable is not set and has no default.
pub(crate) fn expand(text: &str) -> Result<String> {
    expand_with(text, lookup)
}

/// Like [`expand`], with `${NAME}` in place of each value that comes from the environment, which may be a secret.
#[cfg(feature = "model")]
pub(crate) fn expand_masked(text: &str) -> Result<String> {
    expand_with(text, |name| lookup(name).map(|value| if value.is_empty() { value } else { format!("${{{name}}}") }))
}

/// The values of the variables that a text reads.
pub(crate) fn values_in(text: &str) -> Vec<String> {
    variables_in(text).iter().filter_map(|used| var(&used.name)).collect()
}

pub(crate) fn expand_all(variables: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    variables.iter().map(|(name, value)| Ok((name.clone(), expand(value)?))).collect()
}

/// Expands every string of a value.
pub(crate) fn expand_value(value: &Value) -> Result<Value> {
    map_strings(value, &expand)
}

/// Expands every string of a template. Braces in a variable's value are escaped, so that the value is never evaluated
/// as Jinja.
pub(crate) fn expand_template(template: &Value) -> Result<Value> {
    let literal = |name: &str| lookup(name).map(|value| value.replace('{', "{{ '{' }}"));
    map_strings(template, &|text| expand_with(text, literal))
}

/// A variable that a text reads.
pub(super) struct VariableUse {
    pub name: String,
    /// Whether the text reads it at least once without a default.
    pub is_required: bool,
}

/// Lists the variables that a text reads.
pub(super) fn variables_in(text: &str) -> Vec<VariableUse> {
    let names = RefCell::new(Vec::new());
    // This expansion only records the names. It cannot fail, since every variable gets a value.
    let _ = expand_with(text, |name| {
        names.borrow_mut().push(name.to_owned());
        Some(String::new())
    });
    let fails_without = |name: &str| expand_with(text, |other| (other != name).then(String::new)).is_err();
    names.take().into_iter().map(|name| VariableUse { is_required: fails_without(&name), name }).collect()
}

fn map_strings(value: &Value, map: &dyn Fn(&str) -> Result<String>) -> Result<Value> {
    Ok(match value {
        Value::String(text) => map(text)?.into(),
        Value::Array(items) => items.iter().map(|item| map_strings(item, map)).collect::<Result<_>>()?,
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, field)| Ok((key.clone(), map_strings(field, map)?)));
            Value::Object(fields.collect::<Result<_>>()?)
        }
        other => other.clone(),
    })
}

/// Expands the references in a text with the values that `lookup` gives. `$${` stands for a literal `${`. A `${` that
/// no variable's name follows, as in `${{ price }}`, is left as it is.
pub(super) fn expand_with(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut out = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        out.push_str(before);
        rest = after;
        if before.ends_with('$') {
            out.push('{');
            continue;
        }
        let Some(Reference { name, default, tail }) = Reference::parse(after) else {
            out.push_str("${");
            continue;
        };
        let value = lookup(name).filter(|value| !value.is_empty() || default.is_none());
        out.push_str(value.as_deref().or(default).ok_or_else(|| {
            Error::usage(format!("the manifest reads ${{{name}}}, which is not set")).help(format!(
                "set it, give it a default as ${{{name}:-value}}, or write $${{{name}}} for the text itself"
            ))
        })?);
        rest = tail;
    }
    Ok(out + rest)
}

/// One `${name}` or `${name:-default}` in a text.
struct Reference<'a> {
    name: &'a str,
    default: Option<&'a str>,
    /// The text after the closing brace.
    tail: &'a str,
}

impl<'a> Reference<'a> {
    /// Parses the text that follows a `${`.
    fn parse(text: &'a str) -> Option<Self> {
        let (inner, tail) = text.split_once('}')?;
        let (name, default) = match inner.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (inner, None),
        };
        let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && name.starts_with(|first: char| !first.is_ascii_digit());
        is_name.then_some(Self { name, default, tail })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_variables_and_defaults_once() {
        let lookup = |name: &str| match name {
            "A" => Some("${B}".to_owned()),
            "EMPTY" => Some(String::new()),
            _ => None,
        };
        let text = "${A} ${B:-b} ${EMPTY:-c}${EMPTY} $${A} ${{ price }} $5 ${1} ${";
        assert_eq!(expand_with(text, lookup).unwrap(), "${B} b c ${A} ${{ price }} $5 ${1} ${");
        assert!(expand_with("${B}", lookup).unwrap_err().message().contains("${B}, which is not set"));
    }
}

//! `${VAR}` and `${VAR:-default}`.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::error::{Error, Result};

/// An empty variable counts as unset, as it does for `:-` in a shell.
pub(crate) fn var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn expand(text: &str) -> Result<String> {
    expand_with(text, |name| std::env::var(name).ok())
}

pub(crate) fn expand_all(variables: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    variables.iter().map(|(name, value)| Ok((name.clone(), expand(value)?))).collect()
}

/// Expands every string of a value.
pub(crate) fn expand_value(value: &Value) -> Result<Value> {
    map_strings(value, &expand)
}

/// Expands a template so that what the environment holds stays text when the template is filled in.
pub(crate) fn expand_template(template: &Value) -> Result<Value> {
    let literal = |name: &str| std::env::var(name).ok().map(|value| value.replace('{', "{{ '{' }}"));
    map_strings(template, &|text| expand_with(text, literal))
}

/// The variables that a text reads, each with whether it must be set.
pub(crate) fn references(text: &str) -> Vec<(String, bool)> {
    let names = std::cell::RefCell::new(Vec::new());
    let _ = expand_with(text, |name| {
        names.borrow_mut().push(name.to_owned());
        Some(String::new())
    });
    let is_required = |name: &str| expand_with(text, |other| (other != name).then(String::new)).is_err();
    names.take().into_iter().map(|name| (name.clone(), is_required(&name))).collect()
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

/// `$${` is a literal `${`. So is a `${` that no variable's name follows, as in `${{ price }}`.
fn expand_with(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<String> {
    let (mut out, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        out.push_str(before);
        rest = after;
        let reference = after.split_once('}').filter(|_| !before.ends_with('$')).and_then(|(inner, tail)| {
            let (name, default) = inner.split_once(":-").map_or((inner, None), |(name, default)| (name, Some(default)));
            let valid = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            (valid && name.starts_with(|first: char| !first.is_ascii_digit())).then_some((name, default, tail))
        });
        let Some((name, default, tail)) = reference else {
            out.push_str(if before.ends_with('$') { "{" } else { "${" });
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

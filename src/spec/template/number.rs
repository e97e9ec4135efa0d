//! Refuses a number that a template's literal, or the filter `int` or `float`, would round silently.

use minijinja::Value;
use minijinja::machinery::Token;

use super::{Syntax, TemplateError, names};
use crate::json::{EXCERPT, exact_number};
use crate::text::clip;

/// A float holds every integer up to this one exactly.
const MAX_EXACT_INTEGER: f64 = (1_u64 << 53) as f64;

pub(super) fn check_literals(source: &str, syntax: Syntax) -> Result<(), TemplateError> {
    if !source.bytes().any(|byte| byte.is_ascii_digit()) {
        return Ok(());
    }
    let floats = names::tokens(source, syntax).filter(|(token, _)| matches!(token, Token::Float(_)));
    match floats.map(|(_, span)| &source[span]).find(|literal| !fits_a_float(&literal.replace('_', ""))) {
        Some(literal) => Err(TemplateError::Invalid(format!(
            "has the number {}, which does not fit a 64-bit float; put it in quotes, or round it",
            clip(literal, EXCERPT)
        ))),
        None => Ok(()),
    }
}

/// Checks that the filter `name` has not changed the number when it converted `given` to `converted`.
pub(super) fn check_conversion(name: &str, given: &Value, converted: &Value) -> Result<(), TemplateError> {
    if !given.is_number() && given.as_str().is_none() {
        return Ok(());
    }
    let is_kept = match name {
        "int" => keeps_integer(given, converted),
        "float" => keeps_float(given),
        _ => true,
    };
    if is_kept {
        return Ok(());
    }
    let given = clip(&format!("{given:?}"), EXCERPT);
    Err(TemplateError::Invalid(format!(
        "gives {given} to `{name}`, which would make another number of it; pass it on as it is, or as a string"
    )))
}

/// Whether `int` has kept the whole part of the number. Cutting off a fraction is its purpose. But it reads any text
/// that is not all digits as a float first, and that can round the whole part too.
fn keeps_integer(given: &Value, converted: &Value) -> bool {
    let text = given.to_string();
    let Ok(float) = text.parse::<f64>() else { return true };
    let whole = float as i128;
    if given.is_integer() || text.parse::<i128>().is_ok() || *converted != Value::from(whole) {
        return true;
    }
    let is_in_range = float.abs() < i128::MAX as f64;
    if given.is_number() || float.fract() != 0.0 {
        return is_in_range;
    }
    is_in_range && fits_a_float(&text) && (float.abs() < MAX_EXACT_INTEGER || float.to_string() == whole.to_string())
}

/// Whether `float` keeps the number. `'inf' | float` is allowed, since it is how Jinja writes a bound to compare with.
/// Infinity is refused only in a result.
fn keeps_float(given: &Value) -> bool {
    let text = given.to_string();
    match text.parse::<f64>() {
        Ok(float) if !text.bytes().any(|byte| byte.is_ascii_digit()) => float.is_infinite(),
        Ok(_) => fits_a_float(&text),
        Err(_) => true,
    }
}

/// Whether a float keeps the value of a decimal. The decimal may have any spelling that Rust reads, such as `+007.` or
/// `.5e3`, so it is first rewritten as a JSON number.
fn fits_a_float(decimal: &str) -> bool {
    let (mantissa, exponent) = decimal.split_once(['e', 'E']).unwrap_or((decimal, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let literal = format!("{:0>1}.{fraction}0e{exponent}", whole.trim_start_matches(['+', '-', '0']));
    exact_number(&literal).is_some_and(|number| number.is_ok())
}

//! Keeps a template's literals, and the filters `int` and `float`, from rounding a number in silence.

use minijinja::Value;
use minijinja::machinery::Token;

use super::{TemplateError, names};
use crate::json::{EXCERPT, exact_number};
use crate::text::clip;

/// Up to here a float holds every integer.
const EXACT: f64 = (1_u64 << 53) as f64;

pub(super) fn check_literals(source: &str, is_expression: bool) -> Result<(), TemplateError> {
    if !source.bytes().any(|byte| byte.is_ascii_digit()) {
        return Ok(());
    }
    let floats = names::tokens(source, is_expression).filter(|(token, _)| matches!(token, Token::Float(_)));
    match floats.map(|(_, span)| &source[span]).find(|literal| !fits_a_float(&literal.replace('_', ""))) {
        Some(literal) => Err(TemplateError::Invalid(format!(
            "has the number {}, which does not fit a 64-bit float; put it in quotes, or round it",
            clip(literal, EXCERPT)
        ))),
        None => Ok(()),
    }
}

/// Checks what the filter `name` has made of `given`.
pub(super) fn check_conversion(name: &str, given: &Value, made: &Value) -> Result<(), TemplateError> {
    let is_kept = match name {
        _ if !given.is_number() && given.as_str().is_none() => true,
        "int" => keeps_integer(given, made),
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

/// To cut off a fraction is what `int` is for. But it reads any text that is not all digits as a float first.
fn keeps_integer(given: &Value, made: &Value) -> bool {
    let text = given.to_string();
    let Ok(float) = text.parse::<f64>() else { return true };
    let whole = float as i128;
    if given.is_integer() || text.parse::<i128>().is_ok() || *made != Value::from(whole) {
        return true;
    }
    let is_in_range = float.abs() < i128::MAX as f64;
    if given.is_number() || float.fract() != 0.0 {
        return is_in_range;
    }
    is_in_range && fits_a_float(&text) && (float.abs() < EXACT || float.to_string() == whole.to_string())
}

/// `'inf' | float` is how Jinja spells a bound to compare with. It is refused only in a result.
fn keeps_float(given: &Value) -> bool {
    let text = given.to_string();
    match text.parse::<f64>() {
        Ok(float) if !text.bytes().any(|byte| byte.is_ascii_digit()) => float.is_infinite(),
        Ok(_) => fits_a_float(&text),
        Err(_) => true,
    }
}

/// For a decimal in any spelling that Rust reads, such as `+007.` or `.5e3`.
fn fits_a_float(decimal: &str) -> bool {
    let (mantissa, exponent) = decimal.split_once(['e', 'E']).unwrap_or((decimal, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let literal = format!("{:0>1}.{fraction}0e{exponent}", whole.trim_start_matches(['+', '-', '0']));
    exact_number(&literal).is_some_and(|number| number.is_ok())
}

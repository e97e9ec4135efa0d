//! Which numbers a payload can hold: 64-bit integers and 64-bit floats.

use serde_json::Number;

use super::Reason;

/// Every decimal of this many digits comes back from a float as it went in.
const SAFE_DIGITS: usize = 15;
/// This many digits tell any two floats apart, so no program needs more to write one.
const FLOAT_DIGITS: usize = 17;

/// The number that a JSON literal stands for, unless it would be rounded. `None` if the text is no JSON number.
pub(crate) fn exact_number(literal: &str) -> Option<Result<Number, Reason>> {
    if !is_literal(literal) {
        return None;
    }
    Some(check(literal).and_then(|()| literal.parse().map_err(|_| Reason::LongDecimal(literal.to_owned()))))
}

pub(super) fn is_literal(text: &str) -> bool {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let Parts { whole, fraction, exponent } = Parts::of(text);
    is_digits(whole)
        && (whole == "0" || !whole.starts_with('0'))
        && fraction.is_none_or(is_digits)
        && exponent.is_none_or(|exponent| is_digits(exponent.strip_prefix(['+', '-']).unwrap_or(exponent)))
}

/// Checks that a JSON number fits a 64-bit integer or float without being rounded.
pub(super) fn check(literal: &str) -> Result<(), Reason> {
    let parts = Parts::of(literal);
    if parts.exponent.is_none() && literal.len() <= SAFE_DIGITS {
        return Ok(());
    }
    if parts.fraction.is_none() && parts.exponent.is_none() {
        let fits = literal.parse::<i64>().is_ok() || literal.parse::<u64>().is_ok();
        return if fits { Ok(()) } else { Err(Reason::LargeInteger(literal.to_owned())) };
    }
    if fits_float(literal, &parts) { Ok(()) } else { Err(Reason::LongDecimal(literal.to_owned())) }
}

/// Whether a decimal is how some program writes a float: in its shortest form, or rounded to up to 17 digits. For
/// example, C's `%.17g` writes 0.1 as 0.10000000000000001.
fn fits_float(literal: &str, parts: &Parts) -> bool {
    let (digits, power) = parts.significant();
    let is_zero = digits.is_empty();
    if is_zero {
        return true;
    }
    if digits.len() > FLOAT_DIGITS {
        return false;
    }
    let Ok(float) = literal.parse::<f64>() else { return false };
    let has_same_digits = |text: String| Parts::of(&text).significant() == (digits.clone(), power);
    float.is_finite()
        && (has_same_digits(format!("{float:e}"))
            || has_same_digits(format!("{float:.*e}", digits.len() - 1))
            || Number::from_f64(float).is_some_and(|number| has_same_digits(number.to_string())))
}

/// A literal without its sign.
struct Parts<'a> {
    whole: &'a str,
    fraction: Option<&'a str>,
    exponent: Option<&'a str>,
}

impl<'a> Parts<'a> {
    fn of(literal: &'a str) -> Self {
        let split = |text: &'a str, marks: &[char]| text.split_once(marks).map_or((text, None), |(a, b)| (a, Some(b)));
        let (mantissa, exponent) = split(literal.strip_prefix('-').unwrap_or(literal), &['e', 'E']);
        let (whole, fraction) = split(mantissa, &['.']);
        Self { whole, fraction, exponent }
    }

    /// The digits without zeros at either end, and the power of ten that stands before the first of them.
    fn significant(&self) -> (String, i64) {
        let all = [self.whole, self.fraction.unwrap_or_default()].concat();
        let from_first = all.trim_start_matches('0');
        let exponent = self.exponent.map_or(0, |exponent| exponent.parse().unwrap_or(i64::MAX));
        let power = exponent.saturating_add(self.whole.len() as i64 - (all.len() - from_first.len()) as i64);
        (from_first.trim_end_matches('0').to_owned(), power)
    }
}

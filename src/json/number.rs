//! Which numbers a payload can hold: 64-bit integers and 64-bit floats.

use serde_json::Number;

use super::Reason;

/// Every decimal of this many digits comes back from a float as it went in.
const SAFE_DIGITS: usize = 15;
/// This many digits tell any two floats apart, so no program needs more to write one.
const FLOAT_DIGITS: usize = 17;

/// The number that a JSON literal stands for, unless it would be rounded. `None` if the text is no JSON number.
pub(crate) fn exact_number(literal: &str) -> Option<Result<Number, Reason>> {
    let parse = |()| literal.parse().map_err(|_| Reason::LongDecimal(literal.to_owned()));
    is_literal(literal).then(|| check(literal).and_then(parse))
}

pub(super) fn is_literal(text: &str) -> bool {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let Parts { whole, fraction, exponent } = Parts::of(text);
    is_digits(whole)
        && (whole == "0" || !whole.starts_with('0'))
        && fraction.is_none_or(is_digits)
        && exponent.is_none_or(|exponent| is_digits(exponent.strip_prefix(['+', '-']).unwrap_or(exponent)))
}

/// A decimal passes if it is how some program writes a float: in its shortest form, or rounded to up to 17 digits, as
/// C's `%.17g` makes 0.10000000000000001 of 0.1.
pub(super) fn check(literal: &str) -> Result<(), Reason> {
    let parts = Parts::of(literal);
    if parts.exponent.is_none() && literal.len() <= SAFE_DIGITS {
        return Ok(());
    }
    if parts.fraction.is_none() && parts.exponent.is_none() {
        let fits = literal.parse::<i64>().is_ok() || literal.parse::<u64>().is_ok();
        return if fits { Ok(()) } else { Err(Reason::LargeInteger(literal.to_owned())) };
    }
    let (digits, power) = parts.significant();
    let is_written_so = |text: String| Parts::of(&text).significant() == (digits.clone(), power);
    let is_kept = digits.is_empty()
        || digits.len() <= FLOAT_DIGITS
            && literal.parse::<f64>().is_ok_and(|float| {
                float.is_finite()
                    && (is_written_so(format!("{float:e}"))
                        || is_written_so(format!("{float:.*e}", digits.len() - 1))
                        || Number::from_f64(float).is_some_and(|number| is_written_so(number.to_string())))
            });
    if is_kept { Ok(()) } else { Err(Reason::LongDecimal(literal.to_owned())) }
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

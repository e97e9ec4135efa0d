//! Numbers as JSON Schema compares them: by value, and without rounding large integers.

use std::cmp::Ordering;

use serde_json::{Number, Value, json};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Lower,
    Upper,
}

#[derive(Clone)]
pub(crate) struct Bound {
    pub(crate) end: End,
    pub(crate) value: Number,
    pub(crate) exclusive: bool,
}

impl Bound {
    /// Whether every number within this bound is within `other`, a bound at the same end.
    pub(crate) fn implies(&self, other: &Bound) -> bool {
        match compare(&self.value, &other.value) {
            Ordering::Equal => self.exclusive || !other.exclusive,
            Ordering::Greater => self.end == End::Lower,
            Ordering::Less => self.end == End::Upper,
        }
    }

    /// The last integer within the bound, if it fits 64 bits.
    pub(crate) fn last_integer(&self) -> Option<i128> {
        let float = self.value.as_f64()?;
        let rounded = |round: fn(f64) -> f64| self.value.as_i128().unwrap_or(round(float) as i128);
        let last = match (self.end, self.exclusive) {
            (End::Lower, false) => rounded(f64::ceil),
            (End::Lower, true) => rounded(f64::floor).saturating_add(1),
            (End::Upper, false) => rounded(f64::floor),
            (End::Upper, true) => rounded(f64::ceil).saturating_sub(1),
        };
        Number::from_i128(last).map(|_| last)
    }

    /// The tightest bound that admits the same integers.
    pub(crate) fn for_integers(self) -> Bound {
        match self.last_integer().and_then(Number::from_i128) {
            Some(value) => Bound { end: self.end, value, exclusive: false },
            None => self,
        }
    }
}

fn compare(a: &Number, b: &Number) -> Ordering {
    let float = |number: &Number| number.as_f64().unwrap_or_default();
    let whole = |number: &Number| number.as_i128().unwrap_or(float(number) as i128);
    // Distinct integers can round to one float, so a tie is settled on the integers.
    float(a).partial_cmp(&float(b)).unwrap_or(Ordering::Equal).then_with(|| whole(a).cmp(&whole(b)))
}

/// Whether `value` meets `multipleOf`, which reads both as the decimals that they are written as.
pub(crate) fn is_multiple(value: &Value, step: &Value) -> bool {
    jsonschema::validator_for(&json!({ "multipleOf": step })).is_ok_and(|validator| validator.is_valid(value))
}

/// Equality as `const` and `enum` see it, in which 1 is 1.0.
pub(crate) fn equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => compare(a, b).is_eq(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| equal(a, b)))
        }
        _ => a == b,
    }
}

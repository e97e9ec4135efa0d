//! Reads and writes JSON, and refuses a value that would otherwise change without notice. Nothing here does I/O.
//!
//! `serde_json` rounds a number that is too long for it, keeps the last of two equal keys, and writes a NaN as null.
//! So JSON text from outside goes through [`parse`], and a user's Rust value through [`to_value`].
//!
//! `scan` checks JSON text before it is parsed, with `number` for the numbers in it. `value` passes values through
//! serde unchanged, and `round_trip` checks that a Rust type reads back what it writes. `sorted` is for digests.

mod number;
mod round_trip;
mod scan;
mod sorted;
#[cfg(test)]
mod tests;
mod value;

use std::fmt;

use serde::de::DeserializeOwned;

pub(crate) use number::exact_number;
pub(crate) use round_trip::check_round_trip;
pub(crate) use scan::{check, check_where, replace_half_surrogates};
pub(crate) use sorted::Sorted;
pub(crate) use value::{Decoded, Plain, find_misread_by_serde, to_value};

use crate::error::{Error, UsageKind};
use crate::text::clip;

/// Reads JSON text, or says where it holds something that would not be kept as it is.
pub(crate) fn parse<T: DeserializeOwned>(text: impl AsRef<[u8]>) -> Result<T, ParseError> {
    check(text.as_ref())?;
    Ok(serde_json::from_slice(text.as_ref())?)
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ParseError {
    /// It is not JSON, or not of the type that was asked for.
    #[error(transparent)]
    Invalid(#[from] serde_json::Error),
    #[error(transparent)]
    LossyValue(#[from] LossyValue),
}

/// A value that would change if it were parsed or written as JSON.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("at {path}, {}; {}", self.what(), self.remedy())]
pub(crate) struct LossyValue {
    /// Such as `$.orders[2].id`.
    pub path: String,
    pub reason: Reason,
}

/// Why a value would change. The string in a variant is the value as it was written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Reason {
    LargeInteger(String),
    LongDecimal(String),
    NotFinite(String),
    HalfSurrogate(String),
    RepeatedKey,
}

impl LossyValue {
    pub fn what(&self) -> String {
        match &self.reason {
            Reason::LargeInteger(number) => format!("the integer {} does not fit 64 bits", clip(number, EXCERPT)),
            Reason::LongDecimal(number) => format!("the number {} does not fit a 64-bit float", clip(number, EXCERPT)),
            Reason::NotFinite(word) => format!("{word} is not a number that JSON has"),
            Reason::HalfSurrogate(escape) => format!("{escape} is half of a surrogate pair"),
            Reason::RepeatedKey => "the key is given twice, with different values".to_owned(),
        }
    }

    pub fn remedy(&self) -> &'static str {
        match self.reason {
            Reason::LargeInteger(_) => "send it as a string",
            Reason::LongDecimal(_) => "send it as a string, or round it",
            Reason::NotFinite(_) => "send null or a string",
            Reason::HalfSurrogate(_) => "cut text between characters, not inside one",
            Reason::RepeatedKey => "keep one of them",
        }
    }

    /// `source` says where the value came from, such as the name of a file.
    pub fn into_error(self, source: impl fmt::Display) -> Error {
        let cause = format!("{source}: at {}, {}", self.path, self.what());
        Error::usage_of(UsageKind::InvalidInput, cause).help(self.remedy())
    }
}

/// Whether a path leads to the top-level field `name`, or into it.
pub(crate) fn is_in_field(path: &str, name: &str) -> bool {
    path.strip_prefix(&field_path("$", name)).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

/// How many characters of a user's name or number a message shows.
pub(crate) const EXCERPT: usize = 90;

/// `$.a` and `b` give `$.a.b`. A name that would be ambiguous there is written `$.a["b.c"]`.
pub(crate) fn field_path(parent: impl fmt::Display, name: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || "_-$@".contains(c);
    if !name.is_empty() && name.len() <= EXCERPT && name.chars().all(plain) {
        format!("{parent}.{name}")
    } else {
        format!("{parent}[{}]", quote(name))
    }
}

/// The start of a text, as a JSON string.
pub(crate) fn quote(text: &str) -> String {
    serde_json::Value::from(clip(text, EXCERPT)).to_string()
}

//! A serde deserializer for parsed TOML. Unlike that of the `toml` crate, it gives errors that can be matched on, and
//! it refuses a number that would change when it becomes JSON.

use std::fmt;
use std::ops::Range;

use serde::de::{
    self, DeserializeSeed, Deserializer, Expected, IntoDeserializer, MapAccess, SeqAccess, Unexpected, Visitor,
};
use toml::Spanned;
use toml::de::DeValue;

use crate::json::{LossyValue, Reason, exact_number, field_path};

#[derive(Debug, thiserror::Error)]
#[error("{kind}")]
pub(super) struct ReadError {
    pub kind: ReadErrorKind,
    /// The place of the innermost key or value that was being read.
    pub span: Option<Range<usize>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ReadErrorKind {
    #[error("unknown key `{key}`")]
    UnknownKey { key: String, valid: &'static [&'static str] },
    #[error("unknown value `{value}`")]
    UnknownValue { value: String, valid: &'static [&'static str] },
    #[error("`{0}` is missing")]
    MissingKey(&'static str),
    #[error("expected {expected}, not {found}")]
    Unexpected { expected: String, found: String },
    #[error("at {}, {}", .0.path, .0.what())]
    LossyValue(LossyValue),
    #[error("{0}")]
    Other(String),
}

impl From<ReadErrorKind> for ReadError {
    fn from(kind: ReadErrorKind) -> Self {
        Self { kind, span: None }
    }
}

impl de::Error for ReadError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        ReadErrorKind::Other(message.to_string()).into()
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Map => "a table".to_owned(),
            Unexpected::Seq => "a list".to_owned(),
            other => other.to_string(),
        };
        ReadErrorKind::Unexpected { expected: expected.to_string(), found }.into()
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_field(key: &str, valid: &'static [&'static str]) -> Self {
        ReadErrorKind::UnknownKey { key: key.to_owned(), valid }.into()
    }

    fn unknown_variant(value: &str, valid: &'static [&'static str]) -> Self {
        ReadErrorKind::UnknownValue { value: value.to_owned(), valid }.into()
    }

    fn missing_field(key: &'static str) -> Self {
        ReadErrorKind::MissingKey(key).into()
    }
}

/// One key or value of a file, which is the deserializer itself.
pub(super) struct Item<'i> {
    value: DeValue<'i>,
    span: Range<usize>,
    /// Where the value is in the document, such as `$.agents.writer`.
    path: String,
    /// The text of the whole file.
    file: &'i str,
}

impl<'i> Item<'i> {
    pub fn root(value: Spanned<DeValue<'i>>, file: &'i str) -> Self {
        Self::new(value, "$".to_owned(), file)
    }

    fn new(value: Spanned<DeValue<'i>>, path: String, file: &'i str) -> Self {
        Self { span: value.span(), value: value.into_inner(), path, file }
    }

    /// Calls `read`, and gives its error the place of this item, unless the error already has a place further in.
    fn locate<T>(self, read: impl FnOnce(Self) -> Result<T, ReadError>) -> Result<T, ReadError> {
        let span = self.span.clone();
        read(self).map_err(|error| ReadError { span: error.span.or(Some(span)), ..error })
    }

    /// Visits this item, and says in an error that `expectation` was expected. Serde's visitors would say it in Rust's
    /// terms, such as "a sequence" or "u32".
    fn expect<V: Visitor<'i>>(self, expectation: &str, visitor: V) -> Result<V::Value, ReadError> {
        self.locate(|item| {
            item.visit(visitor).map_err(|mut error| {
                if let (None, ReadErrorKind::Unexpected { expected, .. }) = (&error.span, &mut error.kind) {
                    expectation.clone_into(expected);
                }
                error
            })
        })
    }

    fn whole_number<V: Visitor<'i>>(self, max: u64, visitor: V) -> Result<V::Value, ReadError> {
        let given = self.value.as_integer().and_then(|it| i128::from_str_radix(it.as_str(), it.radix()).ok());
        match given {
            // If 0 is refused, the type must be a `NonZero` one.
            Some(0) => self.expect("a whole number from 1", visitor),
            Some(given) if given > max.into() => self.expect(&format!("a whole number up to {max}"), visitor),
            _ => self.expect("a whole number", visitor),
        }
    }

    fn visit<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        let Self { value, path, file, .. } = self;
        let lossy = |reason| ReadError::from(ReadErrorKind::LossyValue(LossyValue { path: path.clone(), reason }));
        match value {
            DeValue::String(text) => visitor.visit_str(&text),
            DeValue::Boolean(truth) => visitor.visit_bool(truth),
            DeValue::Integer(integer) => {
                let (digits, radix) = (integer.as_str(), integer.radix());
                match (i64::from_str_radix(digits, radix), u64::from_str_radix(digits, radix)) {
                    (Ok(signed), _) => visitor.visit_i64(signed),
                    (_, Ok(unsigned)) => visitor.visit_u64(unsigned),
                    _ => Err(lossy(Reason::LargeInteger(integer.to_string()))),
                }
            }
            DeValue::Float(float) => {
                let literal = float.as_str().trim_start_matches('+');
                let number = exact_number(literal).unwrap_or_else(|| Err(Reason::NotFinite(literal.to_owned())));
                number.map_err(lossy)?;
                visitor.visit_f64(literal.parse().map_err(<ReadError as de::Error>::custom)?)
            }
            DeValue::Datetime(date) => visitor.visit_string(date_text(&date, &file[self.span])),
            DeValue::Array(items) => {
                let items = items.into_iter().zip(0..).map(|(item, at)| Self::new(item, format!("{path}[{at}]"), file));
                visitor.visit_seq(Items(items))
            }
            DeValue::Table(fields) => {
                let fields = fields.into_iter().map(|(key, field)| {
                    let field = Self::new(field, field_path(&path, key.get_ref()), file);
                    let span = key.span();
                    let key = Self { span, value: DeValue::String(key.into_inner()), path: String::new(), file };
                    (key, field)
                });
                visitor.visit_map(Fields { rest: fields, value: None })
            }
        }
    }
}

/// Formats a date or a time as text, since JSON has no dates. The TOML parser keeps only nine digits of a second, so a
/// time with more is taken from the text as it is written.
fn date_text(date: &toml::value::Datetime, written: &str) -> String {
    let fraction = written.split_once('.').map_or("", |(_, rest)| rest);
    let digits = fraction.bytes().take_while(u8::is_ascii_digit).count();
    if digits > 9 { written.to_uppercase().replace(' ', "T") } else { date.to_string() }
}

/// Reads the items of a list. Serde's own `SeqDeserializer` would give no place to the error of a type that checks a
/// value after reading it.
struct Items<I>(I);

impl<'i, I: Iterator<Item = Item<'i>>> SeqAccess<'i> for Items<I> {
    type Error = ReadError;

    fn next_element_seed<T: DeserializeSeed<'i>>(&mut self, seed: T) -> Result<Option<T::Value>, ReadError> {
        self.0.next().map(|item| item.locate(|item| seed.deserialize(item))).transpose()
    }
}

/// Reads the fields of a table, and gives errors their places as [`Items`] does.
struct Fields<'i, I> {
    rest: I,
    /// The value of the key that was read last.
    value: Option<Item<'i>>,
}

impl<'i, I: Iterator<Item = (Item<'i>, Item<'i>)>> MapAccess<'i> for Fields<'i, I> {
    type Error = ReadError;

    fn next_key_seed<K: DeserializeSeed<'i>>(&mut self, seed: K) -> Result<Option<K::Value>, ReadError> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.value = Some(value);
        key.locate(|key| seed.deserialize(key)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'i>>(&mut self, seed: V) -> Result<V::Value, ReadError> {
        self.value.take().expect("serde reads a key before its value").locate(|value| seed.deserialize(value))
    }
}

impl<'i> Deserializer<'i> for Item<'i> {
    type Error = ReadError;

    fn deserialize_any<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        self.locate(|item| item.visit(visitor))
    }

    fn deserialize_u32<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        self.whole_number(u32::MAX.into(), visitor)
    }

    fn deserialize_u64<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        self.whole_number(u64::MAX, visitor)
    }

    /// An `f64` field is a setting such as a temperature. It is never passed on as a payload, so it may be rounded.
    fn deserialize_f64<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        match self.value.as_float().and_then(|float| float.as_str().parse().ok()) {
            Some(float) => visitor.visit_f64(float),
            None => self.expect("a number", visitor),
        }
    }

    fn deserialize_seq<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        self.expect("a list", visitor)
    }

    fn deserialize_map<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        self.expect("a table", visitor)
    }

    fn deserialize_struct<V: Visitor<'i>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, ReadError> {
        self.deserialize_map(visitor)
    }

    fn deserialize_option<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        self.locate(|item| visitor.visit_some(item))
    }

    fn deserialize_newtype_struct<V: Visitor<'i>>(self, _: &str, visitor: V) -> Result<V::Value, ReadError> {
        self.locate(|item| visitor.visit_newtype_struct(item))
    }

    fn deserialize_enum<V: Visitor<'i>>(
        self,
        _: &str,
        valid: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        self.locate(|item| match item.value {
            DeValue::String(name) => visitor.visit_enum(name.into_deserializer()),
            _ => Err(de::Error::unknown_variant(&item.file[item.span], valid)),
        })
    }

    fn deserialize_ignored_any<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'i>>
        bool i8 i16 i32 i64 i128 u8 u16 u128 f32 char str string bytes byte_buf unit unit_struct tuple tuple_struct
        identifier
    }
}

//! Reads parsed TOML into Rust types. Unlike the `toml` crate's reader, it gives errors that can be matched, and lets
//! no number change on its way into JSON.

use std::fmt;
use std::ops::Range;

use serde::de::{
    self, DeserializeSeed, Deserializer, Expected, IntoDeserializer, MapAccess, SeqAccess, Unexpected, Visitor,
};
use toml::Spanned;
use toml::de::DeValue;

use crate::json::{LossyValue, Reason, exact_number, field_path};

#[derive(Debug, thiserror::Error)]
#[error("{mistake}")]
pub(super) struct ReadError {
    pub mistake: Mistake,
    /// Of the innermost key or value that was being read.
    pub span: Option<Range<usize>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Mistake {
    #[error("unknown key `{key}`")]
    UnknownKey { key: String, valid: &'static [&'static str] },
    #[error("unknown value `{value}`")]
    UnknownValue { value: String, valid: &'static [&'static str] },
    #[error("`{0}` is missing")]
    MissingKey(&'static str),
    #[error("expected {expected}, not {came}")]
    Unexpected { expected: String, came: String },
    #[error("at {}, {}", .0.path, .0.what())]
    LossyValue(LossyValue),
    #[error("{0}")]
    Other(String),
}

impl From<Mistake> for ReadError {
    fn from(mistake: Mistake) -> Self {
        Self { mistake, span: None }
    }
}

impl de::Error for ReadError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Mistake::Other(message.to_string()).into()
    }

    fn invalid_type(came: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let came = match came {
            Unexpected::Map => "a table".to_owned(),
            Unexpected::Seq => "a list".to_owned(),
            other => other.to_string(),
        };
        Mistake::Unexpected { expected: expected.to_string(), came }.into()
    }

    fn invalid_value(came: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(came, expected)
    }

    fn unknown_field(key: &str, valid: &'static [&'static str]) -> Self {
        Mistake::UnknownKey { key: key.to_owned(), valid }.into()
    }

    fn unknown_variant(value: &str, valid: &'static [&'static str]) -> Self {
        Mistake::UnknownValue { value: value.to_owned(), valid }.into()
    }

    fn missing_field(key: &'static str) -> Self {
        Mistake::MissingKey(key).into()
    }
}

/// One key or value of a file.
pub(super) struct Item<'i> {
    value: DeValue<'i>,
    span: Range<usize>,
    path: String,
    file: &'i str,
}

impl<'i> Item<'i> {
    pub fn root(value: Spanned<DeValue<'i>>, file: &'i str) -> Self {
        Self::new(value, "$".to_owned(), file)
    }

    fn new(value: Spanned<DeValue<'i>>, path: String, file: &'i str) -> Self {
        Self { span: value.span(), value: value.into_inner(), path, file }
    }

    /// Gives an error of `read` this item's place, unless it has one further in.
    fn locate<T>(self, read: impl FnOnce(Self) -> Result<T, ReadError>) -> Result<T, ReadError> {
        let span = self.span.clone();
        read(self).map_err(|error| ReadError { span: error.span.or(Some(span)), ..error })
    }

    /// Serde's visitors say what they expect in Rust's terms, such as "a sequence" or "u32", so `plainly` replaces that.
    fn expect<V: Visitor<'i>>(self, plainly: &str, visitor: V) -> Result<V::Value, ReadError> {
        self.locate(|item| {
            item.visit(visitor).map_err(|mut error| {
                if let (None, Mistake::Unexpected { expected, .. }) = (&error.span, &mut error.mistake) {
                    plainly.clone_into(expected);
                }
                error
            })
        })
    }

    fn whole_number<V: Visitor<'i>>(self, most: u64, visitor: V) -> Result<V::Value, ReadError> {
        let given = self.value.as_integer().and_then(|it| i128::from_str_radix(it.as_str(), it.radix()).ok());
        match given {
            // Only a type that starts at 1 refuses 0.
            Some(0) => self.expect("a whole number from 1", visitor),
            Some(given) if given > most.into() => self.expect(&format!("a whole number up to {most}"), visitor),
            _ => self.expect("a whole number", visitor),
        }
    }

    fn visit<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, ReadError> {
        let Self { value, path, file, .. } = self;
        let unkept = |reason| ReadError::from(Mistake::LossyValue(LossyValue { path: path.clone(), reason }));
        match value {
            DeValue::String(text) => visitor.visit_str(&text),
            DeValue::Boolean(truth) => visitor.visit_bool(truth),
            DeValue::Integer(integer) => {
                let (digits, radix) = (integer.as_str(), integer.radix());
                match (i64::from_str_radix(digits, radix), u64::from_str_radix(digits, radix)) {
                    (Ok(signed), _) => visitor.visit_i64(signed),
                    (_, Ok(unsigned)) => visitor.visit_u64(unsigned),
                    _ => Err(unkept(Reason::LargeInteger(integer.to_string()))),
                }
            }
            DeValue::Float(float) => {
                let literal = float.as_str().trim_start_matches('+');
                let number = exact_number(literal).unwrap_or_else(|| Err(Reason::NotFinite(literal.to_owned())));
                number.map_err(unkept)?;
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
                    (
                        Self { span: key.span(), value: DeValue::String(key.into_inner()), path: String::new(), file },
                        field,
                    )
                });
                visitor.visit_map(Fields { rest: fields, value: None })
            }
        }
    }
}

/// A date or a time as text, which JSON can carry. The parser keeps nine digits of a second, and this keeps them all.
fn date_text(date: &toml::value::Datetime, written: &str) -> String {
    let fraction = written.split_once('.').map_or("", |(_, rest)| rest);
    let digits = fraction.bytes().take_while(u8::is_ascii_digit).count();
    if digits > 9 { written.to_uppercase().replace(' ', "T") } else { date.to_string() }
}

/// Serde has such readers too, but they would not locate the error of a type that checks a value after reading it.
struct Items<I>(I);

impl<'i, I: Iterator<Item = Item<'i>>> SeqAccess<'i> for Items<I> {
    type Error = ReadError;

    fn next_element_seed<T: DeserializeSeed<'i>>(&mut self, seed: T) -> Result<Option<T::Value>, ReadError> {
        self.0.next().map(|item| item.locate(|item| seed.deserialize(item))).transpose()
    }
}

struct Fields<'i, I> {
    rest: I,
    /// Of the key that was read last.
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

    /// A setting such as a temperature is no data, so it may be rounded.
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

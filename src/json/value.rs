//! Passes JSON values through serde without changing them.
//!
//! With its features `raw_value` and `arbitrary_precision`, `serde_json` treats an object whose first key starts with
//! `$serde_json::private::` as an internal marker, not as data. Muster's programs are built without those features, but
//! any dependency of a Rust agent can turn them on.

use std::sync::LazyLock;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{LossyValue, ParseError, Reason, field_path};

const RAW_VALUE_KEY: &str = "$serde_json::private::RawValue";
const NUMBER_KEY: &str = "$serde_json::private::Number";

/// Those of the two keys that `serde_json` treats as markers in this build.
static MARKER_KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let is_kept = |key: &&str| Value::deserialize(&serde_json::json!({*key: "1"})).is_ok_and(|read| read.is_object());
    [RAW_VALUE_KEY, NUMBER_KEY].into_iter().filter(|key| !is_kept(key)).collect()
});

/// A user's value as JSON. `serde_json` alone would put null for a float that is not finite.
pub(crate) fn to_value(value: &impl Serialize) -> Result<Value, ParseError> {
    let json = serde_json::to_value(value)?;
    if find(&json, &Value::is_null).is_none() {
        return Ok(json);
    }
    // A null may stand for such a float. MessagePack keeps the float and has the same structure, so the value is
    // written again in that format to find out.
    let mut packed = Vec::new();
    if value.serialize(&mut rmp_serde::Serializer::new(&mut packed).with_struct_map().with_human_readable()).is_ok()
        && let Ok(Decoded::<true> { lossy: Some(lossy), .. }) = rmp_serde::from_slice(&packed)
    {
        return Err((*lossy).into());
    }
    Ok(json)
}

/// The path of an object that a `serde_json::Value` in a user's type would mistake for a marker, in this build.
pub(crate) fn find_misread_by_serde(value: &Value) -> Option<String> {
    let is_misread = |value: &Value| {
        value.as_object().and_then(|fields| fields.keys().next()).is_some_and(|key| MARKER_KEYS.contains(&key.as_str()))
    };
    if MARKER_KEYS.is_empty() { None } else { find(value, &is_misread) }
}

/// The path of the first part of a value that is wanted.
fn find(value: &Value, is_wanted: &impl Fn(&Value) -> bool) -> Option<String> {
    match value {
        _ if is_wanted(value) => Some("$".to_owned()),
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(index, item)| Some(in_item(index, &find(item, is_wanted)?)))
        }
        Value::Object(fields) => fields.iter().find_map(|(name, field)| Some(in_field(name, &find(field, is_wanted)?))),
        _ => None,
    }
}

/// Turns a path within an item into a path within its array.
fn in_item(index: usize, path: &str) -> String {
    format!("$[{index}]{}", &path[1..])
}

/// Turns a path within a field into a path within its object.
fn in_field(name: &str, path: &str) -> String {
    field_path("$", name) + &path[1..]
}

/// Writes a value as plain data, whatever the features of `serde_json`.
pub(crate) struct Plain<'a>(pub &'a Value);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Plain)),
            Value::Object(fields) => serializer.collect_map(fields.iter().map(|(name, field)| (name, Plain(field)))),
            Value::Number(number) => match (number.as_u64(), number.as_i64(), number.as_f64()) {
                (Some(number), ..) => serializer.serialize_u64(number),
                (_, Some(number), _) => serializer.serialize_i64(number),
                (.., Some(number)) => serializer.serialize_f64(number),
                _ => number.serialize(serializer),
            },
            other => other.serialize(serializer),
        }
    }
}

/// Reads a value as plain data, from JSON or MessagePack. With `FROM_RUST` it also takes what only a Rust value has:
/// bytes, and keys that are not strings.
#[derive(Default)]
pub(crate) struct Decoded<const FROM_RUST: bool = false> {
    pub value: Value,
    /// The first float that is not finite. The value has null in its place.
    pub lossy: Option<Box<LossyValue>>,
}

impl<const FROM_RUST: bool> Decoded<FROM_RUST> {
    fn of<E>(value: impl Into<Value>) -> Result<Self, E> {
        Ok(Self { value: value.into(), lossy: None })
    }

    /// Returns the value of an item or a field, and keeps its lossy value if that is the first. `place` turns a path
    /// within the part into a path within the whole.
    fn take_part(&mut self, part: Self, place: impl FnOnce(&str) -> String) -> Value {
        if self.lossy.is_none()
            && let Some(mut lossy) = part.lossy
        {
            lossy.path = place(&lossy.path);
            self.lossy = Some(lossy);
        }
        part.value
    }
}

impl<'de, const FROM_RUST: bool> Deserialize<'de> for Decoded<FROM_RUST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de, const FROM_RUST: bool> Visitor<'de> for Decoded<FROM_RUST> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any valid JSON value")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self, E> {
        Self::of(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self, E> {
        Self::of(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self, E> {
        Self::of(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self, E> {
        if value.is_finite() {
            return Self::of(value);
        }
        let lossy = LossyValue { path: "$".to_owned(), reason: Reason::NotFinite(value.to_string()) };
        Ok(Self { value: Value::Null, lossy: Some(Box::new(lossy)) })
    }

    fn visit_str<E>(self, value: &str) -> Result<Self, E> {
        Self::of(value)
    }

    fn visit_bytes<E: serde::de::Error>(self, bytes: &[u8]) -> Result<Self, E> {
        if FROM_RUST { Ok(self) } else { Err(E::invalid_type(serde::de::Unexpected::Bytes(bytes), &self)) }
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            list.push(self.take_part(item, |path| in_item(list.len(), path)));
        }
        Ok(Self { value: Value::Array(list), ..self })
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let mut object = Map::new();
        loop {
            let name = if FROM_RUST {
                let key = fields.next_key::<Self>()?.map(|key| key.value);
                key.map(|key| key.as_str().map_or_else(|| key.to_string(), str::to_owned))
            } else {
                fields.next_key()?
            };
            let Some(name) = name else { break };
            let field = self.take_part(fields.next_value()?, |path| in_field(&name, path));
            object.insert(name, field);
        }
        Ok(Self { value: number_in_marker(&object).unwrap_or(Value::Object(object)), ..self })
    }
}

/// The number that an object stands for. With `arbitrary_precision`, the parser hands over each float as an object with
/// the one key [`NUMBER_KEY`].
fn number_in_marker(object: &Map<String, Value>) -> Option<Value> {
    if object.len() != 1 || !MARKER_KEYS.contains(&NUMBER_KEY) {
        return None;
    }
    object.get(NUMBER_KEY)?.as_str()?.parse().ok().map(Value::Number)
}

//! JSON values on their way through serde.
//!
//! With its features `raw_value` and `arbitrary_precision`, `serde_json` takes an object whose first key starts with
//! `$serde_json::private::` for syntax. Muster's programs are built without them, but any dependency of a Rust agent can
//! turn them on.

use std::sync::LazyLock;

use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{ParseError, Reason, Unkept, field_path};

const PRIVATE_KEYS: [&str; 2] = ["$serde_json::private::RawValue", "$serde_json::private::Number"];

/// A user's value as JSON. `serde_json` alone would put null for a float that is not finite.
pub(crate) fn to_value(value: &impl Serialize) -> Result<Value, ParseError> {
    let json = serde_json::to_value(value)?;
    if find(&json, &Value::is_null).is_none() {
        return Ok(json);
    }
    // MessagePack keeps such a float, and has the same structure.
    let mut packed = Vec::new();
    if value.serialize(&mut rmp_serde::Serializer::new(&mut packed).with_struct_map().with_human_readable()).is_ok()
        && let Ok(Floats(Some(unkept))) = rmp_serde::from_slice(&packed)
    {
        return Err(unkept.into());
    }
    Ok(json)
}

/// The path of an object that a `serde_json::Value` in a user's type would take for syntax, in this build.
pub(crate) fn is_misread_by_serde(value: &Value) -> Option<String> {
    static MISREAD: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let is_kept = |key: &&str| Value::deserialize(&serde_json::json!({*key: "1"})).is_ok_and(|v| v.is_object());
        PRIVATE_KEYS.into_iter().filter(|key| !is_kept(key)).collect()
    });
    let first_key_is_misread = |value: &Value| {
        value.as_object().and_then(|map| map.keys().next()).is_some_and(|key| MISREAD.contains(&&**key))
    };
    if MISREAD.is_empty() { None } else { find(value, &first_key_is_misread) }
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

fn in_item(index: usize, path: &str) -> String {
    format!("$[{index}]{}", &path[1..])
}

fn in_field(name: &str, path: &str) -> String {
    field_path("$", name) + &path[1..]
}

/// A value that is written and read as plain data, whatever the features of `serde_json`.
pub(crate) struct Plain<V>(pub V);

impl Serialize for Plain<&Value> {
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

impl<'de> Deserialize<'de> for Plain<Value> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Build).map(Plain)
    }
}

struct Build;

impl<'de> Visitor<'de> for Build {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any valid JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Plain(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(Value::Array(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((name, Plain(field))) = fields.next_entry()? {
            object.insert(name, field);
        }
        Ok(Value::Object(object))
    }
}

/// Of a MessagePack value: its first float that is not finite.
struct Floats(Option<Unkept>);

impl<'de> Deserialize<'de> for Floats {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl<'de> Visitor<'de> for Floats {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any value")
    }

    fn visit_f64<E>(self, float: f64) -> Result<Self, E> {
        let unkept = || Unkept { path: "$".to_owned(), reason: Reason::NotFinite(float.to_string()) };
        Ok(Self((!float.is_finite()).then(unkept)))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        let mut index = 0;
        while let Some(Self(found)) = items.next_element()? {
            self.0 = self.0.or_else(|| found.map(|found| Unkept { path: in_item(index, &found.path), ..found }));
            index += 1;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        // A Rust map may have keys of other types than strings.
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Key {
            Json(Value),
            Other(IgnoredAny),
        }
        while let Some((key, Self(found))) = fields.next_entry()? {
            let name = || match key {
                Key::Json(Value::String(name)) => name,
                Key::Json(other) => other.to_string(),
                Key::Other(IgnoredAny) => "?".to_owned(),
            };
            self.0 = self.0.or_else(|| found.map(|found| Unkept { path: in_field(&name(), &found.path), ..found }));
        }
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bytes<E>(self, _: &[u8]) -> Result<Self, E> {
        Ok(self)
    }
}

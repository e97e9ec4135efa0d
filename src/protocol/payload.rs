//! A JSON value that travels inline when it is small and by reference when it is not.

use std::sync::{Arc, OnceLock};

use aws_lc_rs::digest::SHA256;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Names JSON text that is stored in chunks under a root run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blob {
    /// SHA-256 of the text, in lower-case hexadecimal.
    pub digest: String,
    pub size: u64,
}

/// Clones share one value and one record of where it is stored. So a large result is stored once, however many
/// log entries and tasks pass it on.
///
/// The bus stores a large payload before it encodes it, and loads one before it hands it out. Code above the
/// bus sees only values.
#[derive(Debug, Clone)]
pub(crate) struct Payload(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    content: OnceLock<Arc<Content>>,
    blob: OnceLock<Blob>,
    size: OnceLock<u64>,
}

#[derive(Debug)]
struct Content {
    value: Value,
    text: OnceLock<String>,
}

impl Payload {
    pub fn new(value: Value) -> Self {
        let content = Arc::new(Content { value, text: OnceLock::new() });
        Self(Arc::new(Shared { content: content.into(), ..Shared::default() }))
    }

    /// One of the runtime's own types as a payload. They all have string keys, so the conversion cannot fail.
    pub fn of(value: &impl Serialize) -> Self {
        Self::new(serde_json::to_value(value).expect("the runtime's types are valid JSON"))
    }

    pub fn value(&self) -> &Value {
        debug_assert!(self.missing().is_none(), "a stored payload was read before it was loaded");
        self.0.content.get().map_or(&Value::Null, |content| &content.value)
    }

    /// The value as compact JSON, kept for the next caller: every item of a `for_each` gets the same request.
    pub fn text(&self) -> &str {
        self.0.content.get().map_or("null", |content| content.text.get_or_init(|| content.value.to_string()))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        T::deserialize(self.value())
    }

    /// The length of the value as compact JSON.
    pub fn size(&self) -> u64 {
        *self.0.size.get_or_init(|| match self.0.blob.get() {
            Some(blob) => blob.size,
            None => {
                let mut counter = Counter(0);
                serde_json::to_writer(&mut counter, self.value()).map_or(0, |()| counter.0)
            }
        })
    }

    /// How many arrays and objects enclose the innermost value.
    pub fn depth(&self) -> usize {
        fn depth(value: &Value) -> usize {
            match value {
                Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
                Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
                _ => 0,
            }
        }
        depth(self.value())
    }

    /// Where the value is stored, if it is.
    pub fn blob(&self) -> Option<&Blob> {
        self.0.blob.get()
    }

    /// Where the value is stored, if it has yet to be loaded.
    pub fn missing(&self) -> Option<&Blob> {
        self.blob().filter(|_| self.0.content.get().is_none())
    }

    pub fn stored_as(&self, blob: Blob) {
        self.0.blob.get_or_init(|| blob);
    }

    pub fn loaded_as(&self, loaded: &Self) {
        if let Some(content) = loaded.0.content.get() {
            self.0.content.get_or_init(|| content.clone());
        }
    }
}

impl Default for Payload {
    fn default() -> Self {
        Self::new(Value::Null)
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        match (self.blob(), other.blob()) {
            _ if Arc::ptr_eq(&self.0, &other.0) => true,
            (Some(mine), Some(theirs)) => mine == theirs,
            _ => self.missing().is_none() && other.missing().is_none() && self.value() == other.value(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Wire<V, B> {
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<V>,
    #[serde(skip_serializing_if = "Option::is_none")]
    blob: Option<B>,
}

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // JSON is for people and for copies that go to another root run; neither can follow a reference.
        let blob = self.blob().filter(|_| !serializer.is_human_readable());
        Wire { value: blob.is_none().then(|| self.value()), blob }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wire = Wire::<Value, Blob>::deserialize(deserializer)?;
        Ok(match wire.blob {
            Some(blob) => Self(Arc::new(Shared { blob: blob.into(), ..Shared::default() })),
            None => Self::new(wire.value.unwrap_or_default()),
        })
    }
}

struct Counter(u64);

impl std::io::Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// SHA-256, in lower-case hexadecimal.
pub(crate) fn digest(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&SHA256, bytes))
}

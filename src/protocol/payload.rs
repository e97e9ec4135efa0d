//! A JSON value that travels inline when it is small and by reference when it is not.

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use aws_lc_rs::digest::SHA256;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::Shape;
use crate::json::{Decoded, LossyValue, Plain};
use crate::sync::lock;

/// Names JSON text that is stored in chunks under a root run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blob {
    /// SHA-256 of the text, in lower-case hexadecimal.
    pub digest: String,
    pub size: u64,
}

/// A payload is held in up to three forms: a reference to stored text, that text, and the parsed value, which can take
/// forty times as much memory. Each is made when it is first asked for, and [`Payload::release`] goes back to the
/// smallest. Clones share all of this, so a large result is stored once, however many entries and tasks pass it on.
///
/// The bus stores a large payload before it encodes it. One that it has decoded is only a reference until it is loaded.
#[derive(Debug, Clone)]
pub(crate) struct Payload(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    content: Mutex<Option<Arc<Content>>>,
    blob: OnceLock<Blob>,
    size: OnceLock<u64>,
    shape: OnceLock<Shape>,
    /// What another writer put into it that it cannot hold.
    unkept: Option<Box<LossyValue>>,
    /// For a list of other payloads, which is put together only when it is read.
    items: Option<Vec<Payload>>,
}

/// It has at least one of the two.
#[derive(Debug)]
struct Content {
    value: OnceLock<Value>,
    text: OnceLock<Arc<str>>,
}

impl Content {
    fn of_text(text: Arc<str>) -> Arc<Self> {
        Arc::new(Self { value: OnceLock::new(), text: text.into() })
    }

    fn value(&self) -> &Value {
        self.value.get_or_init(|| self.parse())
    }

    fn text(&self) -> &Arc<str> {
        self.text.get_or_init(|| self.value().to_string().into())
    }

    fn parse(&self) -> Value {
        let text = self.text.get().expect("it has one form");
        serde_json::from_str::<Decoded>(text).expect("the text was checked when it came").value
    }
}

/// The value of a payload, which stays parsed for as long as this is kept.
pub(crate) struct Parsed(Arc<Content>);

impl Deref for Parsed {
    type Target = Value;

    fn deref(&self) -> &Value {
        self.0.value()
    }
}

impl Serialize for Parsed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Plain(self).serialize(serializer)
    }
}

impl Payload {
    /// A larger payload travels by reference. Small enough that a frame with several payloads fits one NATS message.
    pub const INLINE: u64 = 16 * 1024;

    pub fn new(value: Value) -> Self {
        Self::decoded(Decoded { value, unkept: None })
    }

    fn decoded(Decoded { value, unkept }: Decoded) -> Self {
        let content = Arc::new(Content { value: value.into(), text: OnceLock::new() });
        Self(Arc::new(Shared { content: Mutex::new(Some(content)), unkept, ..Shared::default() }))
    }

    /// One of the runtime's own types as a payload. They all have string keys, so the conversion cannot fail.
    pub fn of(value: &impl Serialize) -> Self {
        Self::new(serde_json::to_value(value).expect("the runtime's types are valid JSON"))
    }

    /// A JSON array of payloads, which need not be loaded yet.
    pub fn list(items: Vec<Self>) -> Self {
        Self(Arc::new(Shared { items: Some(items), ..Shared::default() }))
    }

    fn content(&self) -> Arc<Content> {
        let put_together = || {
            let items = self.0.items.as_ref().expect("a stored payload is loaded before it is read");
            let texts: Vec<Arc<str>> = items.iter().map(Self::text).collect();
            Content::of_text(format!("[{}]", texts.join(",")).into())
        };
        lock(&self.0.content).get_or_insert_with(put_together).clone()
    }

    pub fn value(&self) -> Parsed {
        Parsed(self.content())
    }

    /// A copy of the value, which leaves the payload as small as it was.
    pub fn to_value(&self) -> Value {
        let content = self.content();
        content.value.get().cloned().unwrap_or_else(|| content.parse())
    }

    /// The value as JSON on one line.
    pub fn text(&self) -> Arc<str> {
        self.content().text().clone()
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        let content = self.content();
        match content.value.get() {
            Some(value) => T::deserialize(value),
            None => serde_json::from_str(content.text()),
        }
    }

    /// A payload of the same value that is not stored anywhere yet.
    pub fn unstored_copy(&self) -> Self {
        Self(Arc::new(Shared { content: Mutex::new(Some(self.content())), ..Shared::default() }))
    }

    /// The length of its text.
    pub fn size(&self) -> u64 {
        *self.0.size.get_or_init(|| match (self.0.blob.get(), &self.0.items) {
            (Some(blob), _) => blob.size,
            (None, Some(items)) => items.iter().map(|item| item.size() + 1).sum::<u64>().max(1) + 1,
            (None, None) => {
                let content = self.content();
                content.text.get().map_or_else(|| text_size(content.value()), |text| text.len() as u64)
            }
        })
    }

    /// A stored payload has one once it has been measured or loaded.
    pub fn shape(&self) -> Shape {
        *self.0.shape.get_or_init(|| match &self.0.items {
            Some(items) => Shape::of_list(items.iter().map(Self::shape)),
            None => Shape::of_value(&self.value()),
        })
    }

    /// A float in a frame that JSON cannot hold, and that has been read as null.
    pub fn unkept(&self) -> Option<&LossyValue> {
        self.0.unkept.as_deref()
    }

    /// Where the value is stored, if it is.
    pub fn blob(&self) -> Option<&Blob> {
        self.0.blob.get()
    }

    /// Where the value is stored, if it has yet to be loaded.
    pub fn missing(&self) -> Option<&Blob> {
        self.blob().filter(|_| self.0.items.is_none() && lock(&self.0.content).is_none())
    }

    /// Where the value is stored, if nothing is known of its shape.
    pub fn unmeasured(&self) -> Option<&Blob> {
        self.missing().filter(|_| self.0.shape.get().is_none())
    }

    pub fn stored_as(&self, blob: Blob) {
        self.0.blob.get_or_init(|| blob);
    }

    pub fn measured_as(&self, shape: Shape) {
        self.0.shape.get_or_init(|| shape);
    }

    /// The text must be valid JSON of that shape, on one line.
    pub fn loaded_as(&self, text: Arc<str>, shape: Shape) {
        self.measured_as(shape);
        lock(&self.0.content).get_or_insert_with(|| Content::of_text(text));
    }

    /// Takes the content of a loaded payload with the same digest, so that the two are parsed once.
    pub fn share_content_of(&self, loaded: &Self) {
        let content = loaded.content();
        self.measured_as(loaded.shape());
        lock(&self.0.content).get_or_insert(content);
    }

    /// Keeps only the reference of a stored payload, which must then be loaded again, and only the text of another.
    pub fn release(&self) {
        if self.0.items.is_some() {
            return *lock(&self.0.content) = None;
        }
        if lock(&self.0.content).as_ref().is_some_and(|content| self.blob().is_some() || content.value.get().is_some())
        {
            // It could not be measured afterwards.
            self.shape();
            let text = self.blob().is_none().then(|| Content::of_text(self.text()));
            *lock(&self.0.content) = text;
        }
    }

    /// The same for all clones of one payload, for as long as any is kept.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }
}

fn text_size(value: &Value) -> u64 {
    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).map_or(0, |()| counter.0)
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
            _ => self.missing().is_none() && other.missing().is_none() && *self.value() == *other.value(),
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
        let wire = Wire::<Decoded, Blob>::deserialize(deserializer)?;
        Ok(match wire.blob {
            Some(blob) => Self(Arc::new(Shared { blob: blob.into(), ..Shared::default() })),
            None => Self::decoded(wire.value.unwrap_or_default()),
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

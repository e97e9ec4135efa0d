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

/// A JSON value that Muster carries, such as an input or an output.
///
/// A payload has up to three forms: a reference to stored text ([`Blob`]), that text, and the parsed value, which can
/// take forty times as much memory as the text. Each form is made when it is first needed. Clones share all forms, so a
/// large result is stored once, however many log entries and tasks pass it on.
///
/// A payload starts as a value. If it is larger than [`Payload::INLINE`], the bus stores it and calls
/// [`Payload::stored_as`], and from then on only the reference is encoded. The receiver decodes that reference, and the
/// bus must call [`Payload::loaded_as`] before anything reads the value: reading a payload that is
/// [`missing`](Payload::missing) panics. [`Payload::release`] frees the larger forms again.
#[derive(Debug, Clone)]
pub(crate) struct Payload(Arc<Inner>);

#[derive(Debug, Default)]
struct Inner {
    /// `None` while the payload is only a reference, or a list that has not been joined.
    content: Mutex<Option<Arc<Content>>>,
    blob: OnceLock<Blob>,
    size: OnceLock<u64>,
    shape: OnceLock<Shape>,
    /// A value that the sender put in, and that JSON cannot represent.
    lossy_value: Option<Box<LossyValue>>,
    /// Set for a list of other payloads, which are joined only when the list is read.
    items: Option<Vec<Payload>>,
}

/// The loaded forms of a payload. At least one of the two is set.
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

/// The value of a payload. It stays in memory for as long as this handle does, even if the payload is released.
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
    /// The most bytes that travel inside a frame. A larger payload travels by reference. The limit is small enough that
    /// a frame with several payloads fits into one NATS message.
    pub const INLINE: u64 = 16 * 1024;

    pub fn new(value: Value) -> Self {
        Self::decoded(Decoded { value, lossy: None })
    }

    fn decoded(Decoded { value, lossy }: Decoded) -> Self {
        let content = Arc::new(Content { value: value.into(), text: OnceLock::new() });
        Self(Arc::new(Inner { content: Mutex::new(Some(content)), lossy_value: lossy, ..Inner::default() }))
    }

    /// One of the runtime's own types as a payload. They all have string keys, so the conversion cannot fail.
    pub fn of(value: &impl Serialize) -> Self {
        Self::new(serde_json::to_value(value).expect("the runtime's types are valid JSON"))
    }

    /// A payload that is stored, and has yet to be loaded.
    pub fn reference(blob: Blob) -> Self {
        Self(Arc::new(Inner { blob: blob.into(), ..Inner::default() }))
    }

    /// A JSON array of payloads, which need not be loaded yet.
    pub fn list(items: Vec<Self>) -> Self {
        Self(Arc::new(Inner { items: Some(items), ..Inner::default() }))
    }

    /// The payloads that must be loaded before this one is read: the items of a list, or else itself.
    #[cfg(feature = "cli")]
    pub fn parts(&self) -> &[Self] {
        self.0.items.as_deref().unwrap_or(std::slice::from_ref(self))
    }

    fn content(&self) -> Arc<Content> {
        let join_items = || {
            let items = self.0.items.as_ref().expect("a stored payload is loaded before it is read");
            let texts: Vec<Arc<str>> = items.iter().map(Self::text).collect();
            Content::of_text(format!("[{}]", texts.join(",")).into())
        };
        lock(&self.0.content).get_or_insert_with(join_items).clone()
    }

    pub fn value(&self) -> Parsed {
        Parsed(self.content())
    }

    /// A copy of the value. Unlike [`Self::value`], this does not keep the parsed form in the payload.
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

    /// A payload with the same value and no reference, so that it can be stored under another run or in a session.
    pub fn unstored_copy(&self) -> Self {
        Self(Arc::new(Inner { content: Mutex::new(Some(self.content())), ..Inner::default() }))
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

    /// The payload's depth and parsed size. A stored payload must have been measured or loaded first.
    pub fn shape(&self) -> Shape {
        *self.0.shape.get_or_init(|| match &self.0.items {
            Some(items) => Shape::of_list(items.iter().map(Self::shape)),
            None => Shape::of_value(&self.value()),
        })
    }

    /// A float in the frame that JSON cannot represent, such as NaN. It has been read as null.
    pub fn lossy(&self) -> Option<&LossyValue> {
        self.0.lossy_value.as_deref()
    }

    /// Where the value is stored, if it is.
    pub fn blob(&self) -> Option<&Blob> {
        self.0.blob.get()
    }

    /// Where the value is stored, if it has yet to be loaded.
    pub fn missing(&self) -> Option<&Blob> {
        let blob = self.blob()?;
        (self.0.items.is_none() && lock(&self.0.content).is_none()).then_some(blob)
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

    /// Gives a stored payload its text, which must be valid JSON of that shape, on one line.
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

    /// Frees memory. A stored payload keeps only its reference, and must be loaded again before it is read. Any other
    /// payload keeps only its text.
    pub fn release(&self) {
        if self.0.items.is_some() {
            *lock(&self.0.content) = None;
            return;
        }
        let can_shrink = lock(&self.0.content)
            .as_ref()
            .is_some_and(|content| self.blob().is_some() || content.value.get().is_some());
        if can_shrink {
            // Cache the shape now, since it is computed from the value that is about to be dropped.
            self.shape();
            let text = self.blob().is_none().then(|| Content::of_text(self.text()));
            *lock(&self.0.content) = text;
        }
    }

    /// The payload's address in memory. It identifies a payload and its clones, for as long as any of them lives.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }
}

fn text_size(value: &Value) -> u64 {
    let mut counter = ByteCounter(0);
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

/// The encoded form of a payload, which has one of the two fields.
#[derive(Serialize, Deserialize)]
struct Wire<V, B> {
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<V>,
    #[serde(skip_serializing_if = "Option::is_none")]
    blob: Option<B>,
}

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // JSON always gets the value. It is written for people and for copies that go to another root run, and neither
        // can follow a reference.
        let blob = if serializer.is_human_readable() { None } else { self.blob() };
        Wire { value: blob.is_none().then(|| self.value()), blob }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wire = Wire::<Decoded, Blob>::deserialize(deserializer)?;
        Ok(match wire.blob {
            Some(blob) => Self::reference(blob),
            None => Self::decoded(wire.value.unwrap_or_default()),
        })
    }
}

/// A writer that only counts the bytes.
struct ByteCounter(u64);

impl std::io::Write for ByteCounter {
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

//! Measures a JSON value's depth and its size in memory, which works on its text without building the value.

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    /// How many arrays and objects enclose the innermost value.
    pub depth: usize,
    /// About how many bytes the value takes once it is parsed. For a list of small records, that is twenty times the
    /// size of its text.
    pub parsed: u64,
}

const VALUE_BYTES: u64 = size_of::<Value>() as u64;
/// A field of an object: its value, its key, its hash, and its place in the table.
const FIELD_BYTES: u64 = VALUE_BYTES + 24 + 8 + 16;
/// What an allocator adds to a small block.
const ALLOCATION_OVERHEAD: u64 = 24;

impl Shape {
    pub fn of_value(value: &Value) -> Self {
        Measure.deserialize(value).expect("every value has a shape")
    }

    /// Fails where parsing would.
    pub fn of_text(text: &[u8]) -> Result<Self, serde_json::Error> {
        let mut reader = serde_json::Deserializer::from_slice(text);
        let shape = Measure.deserialize(&mut reader)?;
        reader.end().map(|()| shape)
    }

    pub fn of_list(items: impl Iterator<Item = Self>) -> Self {
        let mut list = Container::default();
        items.for_each(|item| list.add(item));
        list.close(VALUE_BYTES)
    }
}

/// Sums up the shapes of the entries of an array or an object.
#[derive(Default)]
struct Container {
    contents: Shape,
    count: u64,
}

impl Container {
    fn add(&mut self, item: Shape) {
        self.contents =
            Shape { depth: self.contents.depth.max(item.depth), parsed: self.contents.parsed + item.parsed };
        self.count += 1;
    }

    /// Adds the container's own allocation, which starts with space for four entries and doubles.
    fn close(self, bytes_per_entry: u64) -> Shape {
        let own = if self.count == 0 {
            0
        } else {
            self.count.next_power_of_two().max(4) * bytes_per_entry + ALLOCATION_OVERHEAD
        };
        Shape { depth: self.contents.depth + 1, parsed: self.contents.parsed + own }
    }
}

/// A serde visitor that returns the [`Shape`] of whatever it reads.
struct Measure;

impl<'de> DeserializeSeed<'de> for Measure {
    type Value = Shape;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Shape, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Measure {
    type Value = Shape;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::default())
    }

    fn visit_bool<E>(self, _: bool) -> Result<Shape, E> {
        Ok(Shape::default())
    }

    fn visit_i64<E>(self, _: i64) -> Result<Shape, E> {
        Ok(Shape::default())
    }

    fn visit_u64<E>(self, _: u64) -> Result<Shape, E> {
        Ok(Shape::default())
    }

    fn visit_f64<E>(self, _: f64) -> Result<Shape, E> {
        Ok(Shape::default())
    }

    fn visit_str<E>(self, text: &str) -> Result<Shape, E> {
        Ok(Shape { depth: 0, parsed: text.len() as u64 + ALLOCATION_OVERHEAD })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        let mut list = Container::default();
        while let Some(item) = items.next_element_seed(Self)? {
            list.add(item);
        }
        Ok(list.close(VALUE_BYTES))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Shape, A::Error> {
        let mut object = Container::default();
        while let Some((key, value)) = fields.next_entry_seed(Self, Self)? {
            object.add(Shape { parsed: key.parsed + value.parsed, ..value });
        }
        Ok(object.close(FIELD_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_and_value_have_the_same_shape_and_broken_text_has_none() {
        let value = json!([{"id": 1, "tags": ["a", [null, 1.5]]}, "é\n", true]);
        assert_eq!(Shape::of_text(value.to_string().as_bytes()).unwrap(), Shape::of_value(&value));
        assert_eq!(Shape::of_value(&value).depth, 4);
        for broken in ["[1,]", "1 2", "1e999", "\"\\ud83d\"", &"[".repeat(500)] {
            assert!(Shape::of_text(broken.as_bytes()).is_err(), "{broken}");
        }
    }

    #[test]
    fn small_records_weigh_far_more_than_a_string_of_their_size() {
        let records = json!(vec![json!({"id": 1, "name": "a", "ok": true}); 1000]);
        let size = records.to_string().len() as u64;
        assert!((15 * size..30 * size).contains(&Shape::of_value(&records).parsed));
        assert!(Shape::of_value(&json!(records.to_string())).parsed < size + 100);
    }
}

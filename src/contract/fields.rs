//! The fields of a contract and their types, for input that comes as text, such as the cells of a table.

use indexmap::IndexSet;
use serde_json::Value;

use super::Schema;
use super::schema::{Kinds, Shape};

/// What a schema says about the top level of a payload, over all its alternatives.
pub(crate) struct Fields<'a>(Vec<Shape<'a>>);

/// What one value may be.
#[derive(Clone, Default)]
pub(crate) struct FieldType {
    /// Whether it may be a string other than those in `words`.
    pub text: bool,
    /// Whether every such string is a date.
    pub date: bool,
    /// The strings that `enum` and `const` list.
    pub words: Vec<String>,
    pub integer: bool,
    pub fraction: bool,
    pub boolean: bool,
    pub null: bool,
    /// Whether it may be an array or an object.
    pub json: bool,
    /// Whether it may be left out.
    pub optional: bool,
}

impl<'a> Fields<'a> {
    /// `None` for a schema with too many alternatives to tell.
    pub fn of(schema: &'a Schema) -> Option<Self> {
        Shape::all(&[schema.root()]).map(Self)
    }

    pub fn takes_object(&self) -> bool {
        self.objects().next().is_some()
    }

    pub fn names(&self) -> IndexSet<&'a str> {
        self.objects().flat_map(Shape::names).collect()
    }

    /// The fields that every alternative requires.
    pub fn required(&self) -> IndexSet<&'a str> {
        self.objects().map(Shape::required).reduce(|a, b| &a & &b).unwrap_or_default()
    }

    /// The type of the payload itself.
    pub fn whole(&self) -> FieldType {
        FieldType::of(&self.0)
    }

    /// The type of a field, or `None` if the schema says nothing about it. An alternative that only allows the field,
    /// by not forbidding undeclared ones, does not count.
    pub fn field(&self, name: &str) -> Option<FieldType> {
        let described: Vec<_> =
            self.objects().map(|shape| shape.field(name)).filter(|nodes| !nodes.is_empty()).collect();
        let shapes = described.iter().map(|nodes| Shape::all(nodes)).collect::<Option<Vec<_>>>()?.concat();
        (!shapes.is_empty()).then(|| FieldType { optional: !self.required().contains(name), ..FieldType::of(&shapes) })
    }

    fn objects(&self) -> impl Iterator<Item = &Shape<'a>> {
        self.0.iter().filter(|shape| shape.kinds.meets(Kinds::OBJECT))
    }
}

impl FieldType {
    fn of(shapes: &[Shape<'_>]) -> Self {
        let kinds = Kinds::of_shapes(shapes);
        let texts: Vec<_> =
            shapes.iter().filter(|shape| shape.kinds.meets(Kinds::STRING) && shape.values.is_none()).collect();
        let listed = shapes.iter().flat_map(|shape| shape.values.iter().flatten().copied());
        let words: IndexSet<&str> = listed.filter_map(Value::as_str).collect();
        Self {
            text: !texts.is_empty(),
            date: !texts.is_empty() && texts.iter().all(|shape| shape.formats().contains(&"date")),
            words: words.into_iter().map(str::to_owned).collect(),
            integer: kinds.meets(Kinds::INTEGER),
            fraction: kinds.meets(Kinds::FRACTION),
            boolean: kinds.meets(Kinds::BOOLEAN),
            null: kinds.meets(Kinds::NULL),
            json: kinds.meets(Kinds::ARRAY | Kinds::OBJECT),
            optional: false,
        }
    }
}

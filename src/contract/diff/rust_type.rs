//! Compares the schema of a Rust type with a contract file.
//!
//! A disagreement stops the agent from starting. So, unlike a diff, this comparison reports only what is certain, and
//! leaves the rest to the validation of each payload.

use indexmap::IndexSet;

use super::relate::{is_any, may_be_same_variant, unwrapped, variant};
use crate::contract::schema::words::{self, brief, nearest};
use crate::contract::schema::{Kinds, Node, Schema, Shape, equal};
use crate::json::field_path;

const MAX_STEPS: usize = 20_000;
const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// The type is deserialised from payloads of the contract.
    Input,
    /// The type is serialised into payloads of the contract.
    Output,
}

/// One message for each certain disagreement, without repeats.
pub(crate) fn disagreements(rust_type: &Schema, file: &Schema, side: Side) -> Vec<String> {
    if rust_type.unsupported_feature().or(file.unsupported_feature()).is_some() {
        return Vec::new();
    }
    let mut check = Check { side, open: Vec::new(), steps: 0 };
    let found = check.values(&[rust_type.root()], &[file.root()], "$", Kinds::NONE);
    found.into_iter().collect::<IndexSet<_>>().into_iter().collect()
}

struct Check {
    side: Side,
    /// The comparisons under way, by the ids of their nodes. One that comes up again is skipped, which ends recursion.
    open: Vec<Vec<usize>>,
    steps: usize,
}

impl Check {
    /// `excused` holds the kinds that the writer's schema allows although the writer may never send them.
    fn values(&mut self, rust: &[Node<'_>], file: &[Node<'_>], path: &str, excused: Kinds) -> Vec<String> {
        let key: Vec<_> = rust.iter().chain(file).map(|node| unwrapped(*node).id()).collect();
        self.steps += 1;
        if rust.is_empty()
            || file.is_empty()
            || self.open.contains(&key)
            || self.open.len() > MAX_DEPTH
            || self.steps > MAX_STEPS
        {
            return Vec::new();
        }
        let Some((rust, file)) = Shape::all(rust).zip(Shape::all(file)) else { return Vec::new() };
        let rust_kinds = Kinds::of_shapes(&rust);
        let file_kinds = Kinds::of_shapes(&file);
        if rust_kinds == Kinds::ALL {
            return Vec::new();
        }
        let (sent, taken) = if self.side == Side::Input { (&file, &rust) } else { (&rust, &file) };
        let mut found = Vec::new();
        let refused_kinds = Kinds::of_shapes(sent).without(Kinds::of_shapes(taken) | excused);
        if file_kinds != Kinds::ALL && refused_kinds != Kinds::NONE {
            let verb = if self.side == Side::Input { "reads" } else { "writes" };
            let (rust, file) = (words::kinds(rust_kinds), words::kinds(file_kinds));
            found.push(format!("{path}: the type {verb} {rust}, but the contract has {file}; change one of them"));
        }
        self.open.push(key);
        for kind in (rust_kinds & file_kinds).without(Kinds::NULL | Kinds::BOOLEAN).each() {
            let writers: Vec<_> = sent.iter().filter(|shape| shape.kinds.meets(kind)).collect();
            let readers: Vec<_> = taken.iter().filter(|shape| shape.kinds.meets(kind)).collect();
            for writer in &writers {
                if !kind.meets(Kinds::OBJECT | Kinds::ARRAY) {
                    found.extend(self.listed_values(writer, &readers, kind, path));
                } else if writer.values.is_none() && readers.iter().all(|reader| reader.values.is_none()) {
                    found.extend(self.closest(writer, &readers, writers.len() == 1, kind, path));
                }
            }
        }
        self.open.pop();
        found
    }

    /// Reports the values of the writer that are in no `enum` or `const` of the readers.
    fn listed_values(&self, writer: &Shape<'_>, readers: &[&Shape<'_>], kind: Kinds, path: &str) -> Option<String> {
        let taken = readers.iter().map(|reader| reader.values.clone()).collect::<Option<Vec<_>>>()?.concat();
        let Some(sent) = &writer.values else {
            // Only an input is certain to fail. A `String` that the type writes may always hold a listed value, and a
            // pattern in the contract may allow only listed values.
            let definite = self.side == Side::Input && kind == Kinds::STRING && writer.patterns().is_empty();
            return definite.then(|| self.unmatched("any string", path));
        };
        let refused =
            sent.iter().filter(|value| Kinds::of(value) == kind && !taken.iter().any(|other| equal(value, other)));
        let refused: Vec<_> = refused.map(|value| brief(value)).collect();
        (!refused.is_empty()).then(|| self.unmatched(&words::either(refused), path))
    }

    fn unmatched(&self, what: &str, path: &str) -> String {
        match self.side {
            Side::Input => {
                format!("{path}: the contract allows {what}, which the type cannot read; add it to the type")
            }
            Side::Output => {
                format!("{path}: the type writes {what}, which the contract does not allow; add it to the contract")
            }
        }
    }

    /// The disagreements with the branch of the reader that has the fewest. `is_only_writer` says that the writer has
    /// no other branch of this kind.
    fn closest(
        &mut self,
        writer: &Shape<'_>,
        readers: &[&Shape<'_>],
        is_only_writer: bool,
        kind: Kinds,
        path: &str,
    ) -> Vec<String> {
        let only_pair = is_only_writer && readers.len() == 1;
        let trials = readers
            .iter()
            .filter(|reader| only_pair || kind == Kinds::ARRAY || may_be_same_variant(writer, reader))
            .map(|reader| {
                let (rust, file) = if self.side == Side::Input { (*reader, writer) } else { (writer, *reader) };
                if kind == Kinds::ARRAY { self.items(rust, file, path) } else { self.fields(rust, file, path) }
            });
        trials.min_by_key(Vec::len).unwrap_or_else(|| vec![self.unmatched(&variant(writer, kind), path)])
    }

    fn items(&mut self, rust: &Shape<'_>, file: &Shape<'_>, path: &str) -> Vec<String> {
        let rest = rust.prefix_len().max(file.prefix_len());
        let mut found = Vec::new();
        for position in 0..=rest {
            let (rust, file) = (rust.item(position), file.item(position));
            if !Shape::is_never(&rust) && !Shape::is_never(&file) {
                let path = if position == rest { format!("{path}[]") } else { format!("{path}[{position}]") };
                found.extend(self.values(&rust, &file, &path, Kinds::NONE));
            }
        }
        found
    }

    fn fields(&mut self, rust: &Shape<'_>, file: &Shape<'_>, path: &str) -> Vec<String> {
        let (in_rust, in_file) = (rust.names(), file.names());
        let mut found = Vec::new();
        for name in in_rust.union(&in_file).copied() {
            let path = field_path(path, name);
            if let Some(mismatch) = self.presence_mismatch(rust, file, name) {
                let meant = nearest(name, in_file.difference(&in_rust).copied()).filter(|_| !in_file.contains(name));
                let hint = meant.map(|meant| format!(" (the contract has `{meant}`)")).unwrap_or_default();
                found.push(format!("{path}: {mismatch}{hint}"));
            } else if in_rust.contains(name) && in_file.contains(name) {
                // An `Option` that is skipped when `None` still has null in its schema.
                let skippable = self.side == Side::Output && !rust.required().contains(name);
                let excused = if skippable { Kinds::NULL } else { Kinds::NONE };
                found.extend(self.values(&rust.field(name), &file.field(name), &path, excused));
            }
        }
        if rust.is_map() && file.is_map() {
            let [rust, file] = [rust, file].map(|shape| shape.children("additionalProperties"));
            if !Shape::is_never(&file) {
                found.extend(self.values(&rust, &file, &format!("{path}.*"), Kinds::NONE));
            }
        }
        found
    }

    /// What is wrong, if the two sides disagree on whether a field is there.
    fn presence_mismatch(&self, rust: &Shape<'_>, file: &Shape<'_>, name: &str) -> Option<&'static str> {
        let (in_rust, in_file) = (rust.names().contains(name), file.names().contains(name));
        // A file that lists no fields says nothing about them, and a conditional rule may declare more.
        let lists_all_fields =
            (file.is_closed() || !file.names().is_empty()) && file.rules(Kinds::OBJECT).next().is_none();
        let undeclared = !in_file && lists_all_fields && (file.is_closed() || is_any(&file.field(name)));
        let always_has_field =
            |shape: &Shape<'_>| shape.required().contains(name) || shape.field_annotation(name, "default").is_some();
        match self.side {
            Side::Input if undeclared => {
                Some("the type reads this field, but the contract does not declare it; rename or declare it")
            }
            Side::Output if undeclared => {
                Some("the type writes this field, but the contract does not declare it; rename or declare it")
            }
            Side::Input if !in_rust && rust.is_closed() => {
                Some("the contract declares this field, but the type denies unknown fields; add it to the type")
            }
            Side::Input if in_file && rust.required().contains(name) && !always_has_field(file) => {
                Some("the type requires this field, but the contract makes it optional; use an Option or a default")
            }
            Side::Output if !in_rust && file.required().contains(name) && !rust.is_map() => {
                Some("the contract requires this field, but the type never writes it; add it to the type")
            }
            Side::Output
                if in_rust && file.required().contains(name) && !always_has_field(rust) && !is_nullable(file, name) =>
            {
                Some("the contract requires this field, but it is optional in the type; make the two agree")
            }
            _ => None,
        }
    }
}

/// Whether a field may be null. An `Option` then satisfies it even if it is required, because `None` is written as
/// null.
fn is_nullable(shape: &Shape<'_>, name: &str) -> bool {
    Shape::all(&shape.field(name)).is_none_or(|shapes| Kinds::of_shapes(&shapes).meets(Kinds::NULL))
}

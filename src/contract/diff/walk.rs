//! Finds every way in which a payload of the writer could fail the reader.
//!
//! The walk never calls a pair compatible by mistake, because of how it treats a keyword that it does not model. On the
//! writer's side it ignores the keyword, which only widens what the writer may send. On the reader's side it reports
//! it.

use serde_json::{Number, Value};

use super::finding::{Finding, Place, Topic, mark_undecided, worst};
use super::relate::{disjoint, is_any, may_be_same_variant, same, same_rule, tag, unwrapped, variant};
use super::{Verdict, limits};
use crate::contract::schema::words::{self, brief};
use crate::contract::schema::{End, Kinds, Node, Schema, Shape};

/// Beyond this many comparisons, or this depth of nesting, the verdict is `Undecided`.
const MAX_STEPS: usize = 20_000;
const MAX_DEPTH: usize = 100;
/// A changed definition is listed at up to this many of the paths that use it.
const MAX_VISITS: usize = 8;
/// A range of up to this many integers is tried value by value against an `enum`.
const MAX_RANGE: i128 = 256;

pub(super) fn findings(writer: &Schema, reader: &Schema) -> Vec<Finding> {
    if writer.json() == reader.json() || same(writer.root(), reader.root()) {
        return Vec::new();
    }
    if writer.unsupported_feature().or(reader.unsupported_feature()).is_some() {
        let describe_side =
            |schema: &Schema| format!("a schema with {}", schema.unsupported_feature().unwrap_or("nothing unusual"));
        return vec![Place::root().finding(
            Topic::Rule,
            Verdict::Undecided,
            describe_side(writer),
            describe_side(reader),
        )];
    }
    Walk::default().compare(&[writer.root()], &[reader.root()], &Place::root())
}

/// The ids of the writer's nodes and of the reader's, which identify one comparison.
type Key = (Vec<usize>, Vec<usize>);

/// The state of one comparison of two schemas, in one direction. It starts with `compare` on the two roots, which calls
/// itself for each field and item.
#[derive(Default)]
pub(super) struct Walk {
    /// The comparisons under way. One that comes up again is skipped: payloads are finite, so it can find nothing new.
    open: Vec<Key>,
    /// The comparisons whose verdicts count towards the result.
    done: Vec<Key>,
    steps: usize,
}

impl Walk {
    pub(super) fn compare(&mut self, writer: &[Node<'_>], reader: &[Node<'_>], at: &Place) -> Vec<Finding> {
        let alike = writer.len() == reader.len() && writer.iter().zip(reader).all(|(w, r)| same(*w, *r));
        if alike || is_any(reader) {
            return Vec::new();
        }
        self.steps += 1;
        let within_limits = self.steps <= MAX_STEPS && self.open.len() <= MAX_DEPTH;
        let Some((sent, taken)) = Shape::all(writer).zip(Shape::all(reader)).filter(|_| within_limits) else {
            let words = "a schema too intricate to compare";
            return vec![at.finding(Topic::Rule, Verdict::Undecided, words, words)];
        };
        let key = (node_ids(writer), node_ids(reader));
        if self.open.contains(&key) || self.done.iter().filter(|done| **done == key).count() >= MAX_VISITS {
            return Vec::new();
        }
        self.open.push(key);
        let found = self.unions(&sent, &taken, at);
        self.done.extend(self.open.pop());
        found
    }

    /// Compares two lists of alternatives, one JSON type at a time.
    fn unions(&mut self, sent: &[Shape<'_>], taken: &[Shape<'_>], at: &Place) -> Vec<Finding> {
        let sent_kinds = Kinds::of_shapes(sent);
        let taken_kinds = Kinds::of_shapes(taken);
        let mut found = Vec::new();
        if sent_kinds.without(taken_kinds) != Kinds::NONE {
            found.push(at.finding(Topic::Type, Verdict::Breaks, words::kinds(sent_kinds), words::kinds(taken_kinds)));
        }
        let mut refused = Vec::new();
        for kind in (sent_kinds & taken_kinds).each() {
            let writers: Vec<_> = sent.iter().filter(|shape| shape.kinds.meets(kind)).collect();
            let readers: Vec<_> = taken.iter().filter(|shape| shape.kinds.meets(kind)).collect();
            // These branches of the reader have no `enum` or `const`.
            let unlisted: Vec<_> = readers.iter().copied().filter(|shape| shape.values.is_none()).collect();
            for writer in &writers {
                if let Some(values) = possible_values(writer, kind, unlisted.len() < readers.len()) {
                    let taken = |value: &Value| readers.iter().any(|r| r.parts.iter().all(|part| part.accepts(value)));
                    refused.extend(values.iter().filter(|value| !writer.refuses(value) && !taken(value)).map(brief));
                } else if unlisted.is_empty() {
                    refused.push(words::kinds(kind));
                } else if writers.len() == 1 && unlisted.len() == 1 {
                    found.extend(self.shapes(writer, unlisted[0], kind, at));
                } else {
                    found.extend(self.best_match(writer, &unlisted, kind, at));
                }
            }
        }
        if !refused.is_empty() {
            let (writer, reader) = (words::shapes(sent, Kinds::ALL), words::shapes(taken, Kinds::ALL));
            found.push(at.finding(Topic::Values, Verdict::Breaks, writer, reader).with_refused(words::either(refused)));
        }
        found
    }

    /// One branch of the reader that takes all of `writer` is enough. Failing that, the closest one is reported.
    fn best_match(&mut self, writer: &Shape<'_>, readers: &[&Shape<'_>], kind: Kinds, at: &Place) -> Vec<Finding> {
        let is_object = kind == Kinds::OBJECT;
        let overlapping: Vec<_> = readers.iter().filter(|reader| !disjoint(writer, reader, kind)).collect();
        let related: Vec<_> =
            readers.iter().filter(|reader| !is_object || may_be_same_variant(writer, reader)).collect();
        let inside = Place { variant: tag(writer).filter(|_| is_object).or(at.variant.clone()), ..at.clone() };
        let unrelated = overlapping.iter().filter(|reader| is_object && !may_be_same_variant(writer, reader));
        // A branch that is not a version of the writer's is tried last, and counts only if it is compatible.
        let mut trials = Vec::new();
        for (position, reader) in related.iter().chain(unrelated).enumerate() {
            let before = self.done.len();
            let found = self.shapes(writer, reader, kind, &inside);
            let done = self.done.split_off(before);
            if found.is_empty() {
                return found;
            }
            if position < related.len() || worst(&found).is_compatible() {
                trials.push((found, done));
            }
        }
        let best = trials.into_iter().min_by_key(|(found, _)| (!worst(found).is_compatible(), found.len()));
        let Some((mut found, done)) = best else {
            return vec![at.finding(Topic::Variant, Verdict::Breaks, variant(writer, kind), "no such alternative")];
        };
        self.done.extend(done);
        // Several branches together may cover what none covers alone.
        if overlapping.iter().filter(|reader| !is_object || may_be_same_variant(writer, reader)).count() > 1 {
            mark_undecided(&mut found);
        }
        found
    }

    /// Compares one alternative of each side, for values of one kind.
    fn shapes(&mut self, writer: &Shape<'_>, reader: &Shape<'_>, kind: Kinds, at: &Place) -> Vec<Finding> {
        let mut found = match kind {
            Kinds::OBJECT => self.objects(writer, reader, at),
            Kinds::ARRAY => self.arrays(writer, reader, at),
            Kinds::STRING => limits::strings(writer, reader, at),
            _ => limits::numbers(writer, reader, kind, at),
        };
        if !unshared_rules(writer, reader, kind).is_empty() {
            mark_undecided(&mut found);
        }
        for keyword in unshared_rules(reader, writer, kind) {
            let describe_side = |shape: &Shape<'_>| match shape.rules(kind).find(|(other, _)| *other == keyword) {
                Some((_, part)) => format!("a value {}", words::rule(keyword, part)),
                None => format!("a value with no rule `{keyword}`"),
            };
            found.push(at.finding(Topic::Rule, Verdict::Undecided, describe_side(writer), describe_side(reader)));
        }
        let verdict =
            Verdict::worst(reader.excluded.iter().map(|other_branch| avoids_branch(writer, *other_branch, kind)));
        if verdict != Verdict::Safe {
            let describe_side = |shape: &Shape<'_>| match shape.excluded.len() {
                0 => "a value with no `oneOf`",
                _ => "a `oneOf` whose alternatives may overlap",
            };
            found.push(at.finding(Topic::Rule, verdict, describe_side(writer), describe_side(reader)));
        }
        found
    }

    fn arrays(&mut self, writer: &Shape<'_>, reader: &Shape<'_>, at: &Place) -> Vec<Finding> {
        let mut found = limits::arrays(writer, reader, at);
        let rest = writer.prefix_len().max(reader.prefix_len());
        // Positions beyond the reader's limit have just been reported as a matter of length.
        let longest = [writer, reader].into_iter().filter_map(|shape| limits::item_count_range(shape).max).min();
        for position in (0..=rest).take_while(|position| longest.is_none_or(|longest| (*position as u64) < longest)) {
            let suffix = if position == rest { "[]".to_owned() } else { format!("[{position}]") };
            found.extend(self.compare(&writer.item(position), &reader.item(position), &at.suffixed(&suffix)));
        }
        found
    }
}

/// The ids of the nodes behind any bare `$ref`, so that a definition is recognised wherever it is used.
fn node_ids(nodes: &[Node<'_>]) -> Vec<usize> {
    nodes.iter().map(|node| unwrapped(*node).id()).collect()
}

/// Candidates for every value of one kind that the shape allows, when they are few.
fn possible_values(shape: &Shape<'_>, kind: Kinds, against_enum: bool) -> Option<Vec<Value>> {
    match (&shape.values, kind) {
        (Some(values), _) => Some(values.iter().copied().filter(|value| Kinds::of(value) == kind).cloned().collect()),
        (None, Kinds::NULL) => Some(vec![Value::Null]),
        (None, Kinds::BOOLEAN) => Some(vec![true.into(), false.into()]),
        (None, Kinds::INTEGER) if against_enum => {
            let (low, high) = (shape.bound(End::Lower)?.last_integer()?, shape.bound(End::Upper)?.last_integer()?);
            (high - low < MAX_RANGE).then(|| (low..=high).filter_map(Number::from_i128).map(Value::Number).collect())
        }
        _ => None,
    }
}

/// The rules of `shape` that `other` does not have word for word.
fn unshared_rules(shape: &Shape<'_>, other: &Shape<'_>, kind: Kinds) -> Vec<&'static str> {
    let shared = |keyword, part| other.rules(kind).any(|(k, theirs)| k == keyword && same_rule(keyword, part, theirs));
    shape.rules(kind).filter(|(keyword, part)| !shared(*keyword, *part)).map(|(keyword, _)| keyword).collect()
}

/// Whether the writer's payloads are sure not to match another branch of the reader's `oneOf` as well.
fn avoids_branch(writer: &Shape<'_>, other_branch: Node<'_>, kind: Kinds) -> Verdict {
    let Some(shapes) = Shape::all(&[other_branch]) else { return Verdict::Undecided };
    let overlapping: Vec<_> = shapes.iter().filter(|shape| !disjoint(writer, shape, kind)).collect();
    if overlapping.is_empty() || writer.excluded.iter().any(|own| same(*own, other_branch)) {
        return Verdict::Safe;
    }
    let needs_undeclared = |shape: &&Shape<'_>| !shape.required().is_subset(&writer.names());
    if kind == Kinds::OBJECT && !writer.is_map() && overlapping.iter().all(needs_undeclared) {
        Verdict::SafeIfDeclared
    } else {
        Verdict::Undecided
    }
}

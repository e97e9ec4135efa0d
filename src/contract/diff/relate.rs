//! Quick tests of how two subschemas relate, and names for the branches of a union. The tests for "allows anything",
//! "same" and "disjoint" return true only when that is certain.

use std::collections::HashSet;

use serde_json::Value;

use crate::contract::schema::words::{self, brief};
use crate::contract::schema::{Kinds, Node, Shape, equal};
use crate::text::clip;

/// What the value of a keyword is, for every keyword that can refuse a value. Any other keyword is an annotation or a
/// place to keep definitions.
fn keyword_value(keyword: &str) -> Option<KeywordValue> {
    Some(match keyword {
        "type" | "enum" | "const" | "required" | "dependentRequired" | "format" | "pattern" | "multipleOf"
        | "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "minLength" | "maxLength" | "minItems"
        | "maxItems" | "uniqueItems" | "minContains" | "maxContains" | "minProperties" | "maxProperties"
        | "contentEncoding" | "contentMediaType" => KeywordValue::Data,
        "allOf"
        | "anyOf"
        | "oneOf"
        | "not"
        | "if"
        | "then"
        | "else"
        | "items"
        | "prefixItems"
        | "additionalItems"
        | "contains"
        | "unevaluatedItems"
        | "additionalProperties"
        | "propertyNames"
        | "unevaluatedProperties" => KeywordValue::Schemas,
        "properties" | "patternProperties" | "dependentSchemas" | "dependencies" => KeywordValue::NamedSchemas,
        "$ref" | "$dynamicRef" | "$recursiveRef" => KeywordValue::Reference,
        _ => return None,
    })
}

enum KeywordValue {
    Data,
    Schemas,
    NamedSchemas,
    Reference,
}

/// The keywords of a node that can refuse a value.
fn constraints(node: Node<'_>) -> impl Iterator<Item = &str> {
    let keys = node.json().as_object().into_iter().flat_map(|map| map.keys());
    keys.map(String::as_str).filter(move |key| keyword_value(key).is_some() && node.get(key).is_some())
}

/// The definition that a node refers to, if it does nothing else.
pub(super) fn unwrapped(node: Node<'_>) -> Node<'_> {
    node.target().filter(|_| constraints(node).count() == 1).map_or(node, unwrapped)
}

/// Whether `nodes` allow every value.
pub(super) fn is_any(nodes: &[Node<'_>]) -> bool {
    nodes.iter().map(|node| unwrapped(*node)).all(|node| *node.json() != false && constraints(node).next().is_none())
}

/// Whether two subschemas are written alike, defaults included, apart from annotations and names of definitions.
pub(super) fn same(a: Node<'_>, b: Node<'_>) -> bool {
    a.draft() == b.draft() && Comparison::default().nodes(a, b)
}

/// Whether two subschemas hold a value to the same rule, which may span several keywords.
pub(super) fn same_rule(keyword: &str, a: Node<'_>, b: Node<'_>) -> bool {
    let keywords: &[&str] = match keyword {
        // These depend on all of their neighbours.
        "unevaluatedProperties" | "unevaluatedItems" => return same(a, b),
        "if" => &["if", "then", "else"],
        "contains" => &["contains", "minContains", "maxContains"],
        _ => &[keyword],
    };
    a.draft() == b.draft() && keywords.iter().all(|keyword| Comparison::default().keyword(keyword, a, b))
}

/// One test of whether two subschemas are written alike.
#[derive(Default)]
struct Comparison {
    /// The pairs of nodes seen so far. A pair that comes up again counts as alike, which ends recursion. If the pair
    /// differs, its first comparison fails the whole test anyway.
    seen: HashSet<(usize, usize)>,
}

impl Comparison {
    fn nodes(&mut self, a: Node<'_>, b: Node<'_>) -> bool {
        match (a.json(), b.json()) {
            (Value::Object(x), Value::Object(y)) => {
                let only_in_b = constraints(b).filter(|key| a.get(key).is_none());
                if !self.seen.insert((a.id(), b.id())) {
                    return true;
                }
                x.get("default") == y.get("default")
                    && constraints(a).chain(only_in_b).all(|key| self.keyword(key, a, b))
            }
            (Value::Array(x), Value::Array(y)) => {
                x.len() == y.len() && x.iter().zip(y).all(|(x, y)| self.nodes(a.at(x), b.at(y)))
            }
            (x, y) => x == y,
        }
    }

    fn keyword(&mut self, keyword: &str, a: Node<'_>, b: Node<'_>) -> bool {
        let (x, y) = match (a.get(keyword), b.get(keyword)) {
            (Some(x), Some(y)) => (x, y),
            (x, y) => return x.is_none() && y.is_none(),
        };
        match keyword_value(keyword) {
            None | Some(KeywordValue::Data) => equal(x, y),
            Some(KeywordValue::Schemas) => self.nodes(a.at(x), b.at(y)),
            Some(KeywordValue::NamedSchemas) => {
                a.entries(keyword).count() == b.entries(keyword).count()
                    && a.entries(keyword).all(|(name, x)| y.get(name).is_some_and(|y| self.nodes(x, b.at(y))))
            }
            Some(KeywordValue::Reference) => {
                keyword == "$ref" && a.target().zip(b.target()).is_some_and(|(x, y)| self.nodes(x, y))
            }
        }
    }
}

/// Whether no value of the kinds `within` has both shapes.
pub(super) fn disjoint(a: &Shape<'_>, b: &Shape<'_>, within: Kinds) -> bool {
    disjoint_to_depth(a, b, within, 2)
}

fn disjoint_to_depth(a: &Shape<'_>, b: &Shape<'_>, within: Kinds, depth: usize) -> bool {
    let common = a.kinds & b.kinds & within;
    if let (Some(x), Some(y)) = (&a.values, &b.values) {
        return !have_common_value(x, y);
    }
    if common != Kinds::OBJECT || depth == 0 {
        return common == Kinds::NONE;
    }
    a.required().union(&b.required()).any(|name| {
        let Some((xs, ys)) = Shape::all(&a.field(name)).zip(Shape::all(&b.field(name))) else { return false };
        xs.iter().all(|x| ys.iter().all(|y| disjoint_to_depth(x, y, Kinds::ALL, depth - 1)))
    })
}

fn have_common_value(a: &[&Value], b: &[&Value]) -> bool {
    a.iter().any(|a| b.iter().any(|b| equal(a, b)))
}

/// Whether two object shapes could be versions of one branch of a union: no tag differs, and a field is shared.
pub(super) fn may_be_same_variant(a: &Shape<'_>, b: &Shape<'_>) -> bool {
    let (ours, theirs) = (a.names(), b.names());
    let tag_differs = |name: &&str| match (Shape::listed(&a.field(name)), Shape::listed(&b.field(name))) {
        (Some(x), Some(y)) => !have_common_value(&x, &y),
        _ => false,
    };
    (ours.is_empty() || theirs.is_empty() || !ours.is_disjoint(&theirs)) && !ours.intersection(&theirs).any(tag_differs)
}

/// The constant fields of an object shape, as in `kind is "refund"`.
pub(super) fn tag(shape: &Shape<'_>) -> Option<String> {
    let constant = |name: &str| match Shape::listed(&shape.field(name))?[..] {
        [value] => Some(format!("{name} is {}", brief(value))),
        _ => None,
    };
    let constants: Vec<_> = shape.names().into_iter().filter_map(constant).collect();
    (!constants.is_empty()).then(|| constants.join(" and "))
}

/// Names one branch of a union.
pub(super) fn variant(shape: &Shape<'_>, kind: Kinds) -> String {
    let names = Vec::from_iter(shape.names());
    match tag(shape) {
        Some(tag) if kind == Kinds::OBJECT => format!("an object whose {tag}"),
        _ if kind == Kinds::OBJECT && !names.is_empty() => {
            format!("an object with {}", clip(&names.join(", "), 80))
        }
        _ => words::shapes(std::slice::from_ref(shape), kind),
    }
}

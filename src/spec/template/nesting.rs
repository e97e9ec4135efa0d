//! Keeps a loop from building a value so deep that dropping or iterating it would overflow the stack.
//!
//! The *height* of a value is how deep that recursion goes. It counts lists and maps, and also the layers of a lazy
//! list such as `a[1:] + b`, which holds its operands but shows only their items. Those layers cannot be seen from
//! outside, so a lazy list is *labelled* with its height when it is made.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use indexmap::IndexMap;
use minijinja::Value;
use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, Tuple, ValueKind};

use super::budget::{Budget, MAX_DEPTH, VALUE_SIZE};
use super::{TemplateError, cost, json};

/// A lazy list that is made of more parts than this is collected. The limit is needed because `a + a` doubles the
/// number of parts, even if there are no items.
const MAX_PARTS: usize = 1024;

/// Returns the allocation behind a list, tuple or map that stores its items and never changes. Returns `None` for any
/// other value, such as a lazy list.
pub(super) fn container(value: &Value) -> Option<Arc<dyn Any + Send + Sync>> {
    if let Some(list) = value.downcast_object::<Vec<Value>>() {
        return Some(list);
    }
    if let Some(map) = value.downcast_object::<IndexMap<Value, Value>>() {
        return Some(map);
    }
    Some(value.downcast_object::<Tuple>()?)
}

/// Caches the heights of large containers by address, so that a loop does not walk the same data in every iteration.
/// The weak reference keeps the address from being reused.
#[derive(Default)]
pub(super) struct Heights {
    known: HashMap<usize, (Weak<dyn Any + Send + Sync>, usize)>,
    visits: u64,
}

impl Heights {
    /// A container is cached only if walking it takes at least this many visits.
    const LARGE: u64 = 32;

    fn of(&mut self, value: &Value) -> usize {
        self.visits += 1;
        if value.as_object().is_none() {
            return 0;
        }
        if let Some(lazy) = value.downcast_object_ref::<Labelled>() {
            return lazy.height;
        }
        let Some(container) = container(value) else {
            return match value.kind() {
                // This is a group of `groupby`.
                ValueKind::Seq => 1 + self.highest(json::items(value)),
                // This is a range, a repeated literal or the list of a group. Its items are alike, so the first one is
                // enough.
                ValueKind::Iterable => 1 + self.highest(json::items(value).take(1)),
                // A namespace adds no recursion, because it is emptied before it is dropped.
                _ => 1,
            };
        };
        let address = Arc::as_ptr(&container).addr();
        if let Some((_, height)) = self.known.get(&address) {
            return *height;
        }
        let before = self.visits;
        let height = 1 + match value.kind() {
            ValueKind::Map => self.highest(json::fields(value).flat_map(|(key, field)| [key, field])),
            _ => self.highest(json::items(value)),
        };
        if self.visits - before >= Self::LARGE {
            if self.known.len() == self.known.capacity() {
                self.known.retain(|_, (container, _)| container.strong_count() > 0);
                self.known.reserve(self.known.len());
            }
            self.known.insert(address, (Arc::downgrade(&container), height));
        }
        height
    }

    fn highest(&mut self, values: impl Iterator<Item = Value>) -> usize {
        values.map(|value| self.of(&value)).max().unwrap_or(0)
    }
}

/// Checks the height of a value that has just been made.
pub(super) fn check(budget: &Budget, value: &Value) -> Result<(), TemplateError> {
    let height = budget.used().heights.of(value);
    budget.check_depth(height, MAX_DEPTH)
}

/// Labels a lazy result with the height that follows from its operands. If it is too high or has too many parts, it is
/// collected instead.
pub(super) fn label(budget: &Budget, result: Value, operands: &[Value]) -> Result<Value, TemplateError> {
    let Some(inner) = result.as_object().filter(|_| container(&result).is_none()).cloned() else { return Ok(result) };
    let parts = |operand: &Value| operand.downcast_object_ref::<Labelled>().map_or(1, |lazy| lazy.parts);
    let parts = operands.iter().map(parts).sum();
    let height = 1 + budget.used().heights.highest(operands.iter().cloned());
    // Half of the depth is left for the lists that the template may still put around this one.
    if height <= MAX_DEPTH / 2 && parts <= MAX_PARTS {
        return Ok(Value::from_object(Labelled { inner, height, parts }));
    }
    budget.check_room(cost::count(budget, &result)?.saturating_mul(3 * VALUE_SIZE))?;
    if result.kind() == ValueKind::Map {
        return Ok(Value::from_object(json::fields(&result).collect::<IndexMap<_, _>>()));
    }
    let list = Value::from(json::items(&result).collect::<Vec<_>>());
    if result.kind() == ValueKind::Seq {
        return Ok(list);
    }
    // The result must stay an iterable, because `is sequence` can tell an iterable from a list.
    budget.track(&list, 0)?;
    let height = budget.used().heights.of(&list);
    let items = list.downcast_object::<Vec<Value>>().expect("it was made from a vector");
    // The iterator must know its length, or a slice of it would be empty.
    let iterable = Value::make_object_iterable(items, |items| Box::new(items.iter().cloned()));
    let inner = iterable.as_object().expect("an iterable is an object").clone();
    Ok(Value::from_object(Labelled { inner, height, parts: 1 }))
}

/// Removes the label from a value. MiniJinja flattens a long sum of lists only if it sees its own types.
pub(super) fn unlabelled(value: &Value) -> Value {
    match value.downcast_object_ref::<Labelled>() {
        Some(lazy) => Value::from_dyn_object(lazy.inner.clone()),
        None => value.clone(),
    }
}

/// A lazy list or map with its label. It behaves like the value inside it.
#[derive(Debug)]
struct Labelled {
    inner: DynObject,
    height: usize,
    parts: usize,
}

impl Object for Labelled {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.inner.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.inner.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.inner.enumerate()
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.render(f)
    }
}

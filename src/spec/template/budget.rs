//! The limits of one evaluation, and what it has used of them.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use minijinja::value::{Enumerator, Object};
use minijinja::{State, Value};

use super::json::{self, Footprint};
use super::nesting::{self, Heights};
use super::{Scope, TemplateError};
use crate::spec::Limits;
use crate::spec::units::Size;

/// How deep a value may be on the way to a result: more than `limits.depth` can be, and little for a thread's stack.
pub(super) const DEEPEST: usize = 256;

/// A growing text has up to twice its length as capacity, and is copied once more when it becomes a value.
pub(super) const TEXT_COPIES: u64 = 3;

/// One item of a list.
pub(super) const SLOT: u64 = size_of::<Value>() as u64;

/// The limits that apply to a template.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Bounds {
    pub payload: u64,
    pub depth: usize,
    pub items: usize,
    /// Bytes of memory. What the scope's own data takes is added, so that passing data on always works.
    pub memory: u64,
}

impl From<&Limits> for Bounds {
    fn from(limits: &Limits) -> Self {
        Self { payload: limits.payload.0, depth: limits.depth, items: limits.items, memory: limits.memory.0 }
    }
}

/// What the result is for, which decides how large and how deep it may be.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Payload,
    /// A list of payloads. It may be the outputs of an earlier list, which together are larger than one payload.
    Items,
    /// Only its truth is kept.
    Condition,
}

/// One evaluation, over all the strings of a manifest value. It is also the root of MiniJinja's variables, which
/// is how a hook finds it.
pub(super) struct Budget {
    scope: Scope,
    bounds: Bounds,
    purpose: Purpose,
    /// Measured only when a bound is reached without it.
    scope_size: OnceLock<Footprint>,
    used: Mutex<Used>,
}

#[derive(Default)]
pub(super) struct Used {
    result: Footprint,
    /// The length of each text that is being written for a variable or a filter, innermost last.
    captures: Vec<u64>,
    /// The values that the template has made, with their sizes. Some may be out of use by now.
    made: Vec<(Made, u64)>,
    made_bytes: u64,
    next_sweep: u64,
    namespaces: Vec<Value>,
    /// Without variables, values nest no deeper than the text of the template does.
    pub has_variables: bool,
    pub heights: Heights,
}

enum Made {
    Text(Arc<str>),
    Container(Weak<dyn Any + Send + Sync>),
}

impl Used {
    fn memory(&self) -> u64 {
        const NAMESPACE: u64 = 512;
        let captures = self.captures.iter().sum::<u64>() * TEXT_COPIES;
        self.result.memory + captures + self.made_bytes + self.namespaces.len() as u64 * NAMESPACE
    }

    /// Forgets the values that are out of use.
    fn sweep(&mut self) {
        self.made.retain(|(made, _)| match made {
            Made::Text(text) => Arc::strong_count(text) > 1,
            Made::Container(container) => container.strong_count() > 0,
        });
        self.made_bytes = self.made.iter().map(|(_, bytes)| bytes).sum();
        self.next_sweep = self.made_bytes + self.made_bytes / 4 + (1 << 20);
    }
}

impl Budget {
    /// No template can spell this name.
    const VARIABLE: &str = "!budget";

    pub fn new(scope: &Scope, bounds: Bounds, purpose: Purpose) -> Arc<Self> {
        Arc::new(Self { scope: scope.clone(), bounds, purpose, scope_size: OnceLock::new(), used: Mutex::default() })
    }

    pub fn of(state: &State) -> Option<Arc<Self>> {
        state.lookup(Self::VARIABLE)?.downcast_object()
    }

    pub fn used(&self) -> MutexGuard<'_, Used> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn scope_size(&self) -> Footprint {
        *self.scope_size.get_or_init(|| {
            let mut size = Footprint::default();
            for (_, value) in &self.scope.0 {
                let _ = json::walk(value, 0, &mut |value, _| {
                    size.add(value);
                    Ok(())
                });
            }
            size
        })
    }

    /// Checks that this much more memory may be taken, and says how much may be, which is at least that.
    pub fn room_for(&self, bytes: u64) -> Result<u64, TemplateError> {
        let mut used = self.used();
        let room = |used: &Used, most: u64| most.checked_sub(used.memory()).filter(|room| *room >= bytes);
        if let Some(room) = room(&used, self.bounds.memory) {
            return Ok(room);
        }
        let most = self.bounds.memory.saturating_add(self.scope_size().memory);
        if room(&used, most).is_none() {
            used.sweep();
        }
        room(&used, most).ok_or_else(|| {
            let most = Size(self.bounds.memory);
            TemplateError::Limit(format!("needs more than the {most} of memory that `limits.memory` allows a template"))
        })
    }

    fn check_size(&self, bytes: u64) -> Result<(), TemplateError> {
        let most = self.bounds.payload;
        let fits = match self.purpose {
            Purpose::Payload => bytes <= most,
            Purpose::Items => bytes <= most || bytes - most <= self.scope_size().bytes,
            Purpose::Condition => true,
        };
        if fits {
            return Ok(());
        }
        Err(TemplateError::Limit(format!("makes at least {bytes} bytes, and `limits.payload` is {}", Size(most))))
    }

    pub fn check_depth(&self, depth: usize, most: usize) -> Result<(), TemplateError> {
        if depth <= most {
            return Ok(());
        }
        let limit = self.bounds.depth;
        Err(TemplateError::Limit(format!("nests a value at least {depth} deep, and `limits.depth` is {limit}")))
    }

    pub fn admit_items(&self, list: &Value) -> Result<(), TemplateError> {
        let most = self.bounds.items;
        let count = match list.len() {
            _ if !json::is_list(list) => return Ok(()),
            Some(count) if count > most => count.to_string(),
            None if json::items(list).nth(most).is_some() => format!("more than {most}"),
            _ => return Ok(()),
        };
        Err(TemplateError::Limit(format!("has {count} items, and `limits.items` is {most}")))
    }

    /// Counts a value as a part of the result, inside `depth` lists and objects.
    pub fn admit_result(&self, value: &Value, depth: usize) -> Result<(), TemplateError> {
        let deepest = match self.purpose {
            Purpose::Payload => self.bounds.depth,
            Purpose::Items => self.bounds.depth + 1,
            Purpose::Condition => DEEPEST,
        };
        let size = self.measure(value, depth, deepest, true)?;
        let mut used = self.used();
        used.result.bytes += size.bytes;
        used.result.memory += size.memory;
        Ok(())
    }

    /// Checks that a value may become JSON in order to be written into text.
    pub fn admit_printed(&self, value: &Value) -> Result<(), TemplateError> {
        let in_result = self.used().captures.is_empty();
        self.measure(value, 0, DEEPEST, in_result).map(drop)
    }

    fn measure(
        &self,
        value: &Value,
        depth: usize,
        deepest: usize,
        in_result: bool,
    ) -> Result<Footprint, TemplateError> {
        let before = self.used().result.bytes;
        let mut size = Footprint::default();
        let mut room = 0;
        json::walk(value, depth, &mut |value, depth| {
            self.check_depth(depth, deepest)?;
            size.add(value);
            if in_result {
                self.check_size(before + size.bytes)?;
            }
            if size.memory > room {
                room = self.room_for(size.memory)?;
            }
            Ok(())
        })?;
        Ok(size)
    }

    /// Counts text that is about to be written.
    pub fn admit_text(&self, bytes: u64) -> Result<(), TemplateError> {
        let mut used = self.used();
        if let Some(capture) = used.captures.last_mut() {
            *capture += bytes;
        } else {
            used.result.bytes += bytes;
            used.result.memory += bytes;
            self.check_size(used.result.bytes)?;
        }
        drop(used);
        self.room_for(0).map(drop)
    }

    pub fn begin_capture(&self) {
        self.used().captures.push(0);
    }

    pub fn end_capture(&self) {
        self.used().captures.pop();
    }

    /// Counts a value, if it is new, for as long as the template uses it. `inside` is what its new items take.
    pub fn track(&self, value: &Value, inside: u64) -> Result<(), TemplateError> {
        /// The counts of an `Arc`, and the entry in `made`.
        const OVERHEAD: u64 = 96;
        // A new value has two owners here: the caller, and the clone that is made to count them.
        let (made, bytes) = if let Some(text) = value.to_str().filter(|text| Arc::strong_count(text) == 2) {
            let bytes = text.len() as u64;
            (Made::Text(text), bytes)
        } else if let Some(container) = nesting::container(value).filter(|shared| Arc::strong_count(shared) == 2) {
            let slots = if json::is_list(value) { 1 } else { 3 };
            (Made::Container(Arc::downgrade(&container)), value.len().unwrap_or(0) as u64 * slots * SLOT + inside)
        } else {
            return Ok(());
        };
        let mut used = self.used();
        used.made.push((made, bytes + OVERHEAD));
        used.made_bytes += bytes + OVERHEAD;
        if used.made_bytes > used.next_sweep {
            used.sweep();
        }
        drop(used);
        self.room_for(0).map(drop)
    }

    /// Namespaces can be linked into a chain that would overflow the stack when dropped, or into a ring that would
    /// never be. So each is kept until [`Self::release`] empties it.
    pub fn keep_namespace(&self, namespace: &Value) -> Result<(), TemplateError> {
        self.used().namespaces.push(namespace.clone());
        self.room_for(0).map(drop)
    }

    /// Lets go of all but the result, once a string is done.
    pub fn release(&self) {
        let mut used = self.used();
        used.namespaces.iter().for_each(super::program::empty_namespace);
        *used = Used { result: used.result, ..Used::default() };
    }
}

impl Object for Budget {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        if key == Self::VARIABLE {
            return Some(Value::from_dyn_object(self.clone()));
        }
        self.scope.0.iter().rfind(|(name, _)| *name == key).map(|(_, value)| value.clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.scope.0.iter().map(|(name, _)| Value::from(*name)).collect())
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bounds.fmt(f)
    }
}

//! How much RAM a process may use, and how work waits for its share. For what agents remember, see `mail/`.
//!
//! This file works out a process's limits, and estimates what payloads take. `cap` finds the limit that the operating
//! system enforces, and `budget` makes callers wait until their bytes are free.

mod budget;
mod cap;

pub(crate) use self::budget::{Budget, Reservation};
use crate::protocol::Shape;
use crate::spec::{Limits, Size};

/// Work of up to this many bytes reserves nothing from a [`Budget`], since the limit on concurrency bounds its total.
pub(crate) const UNBUDGETED_BYTES: u64 = 64 * 1024;

/// How much memory this process may use.
#[derive(Debug, Clone)]
pub(crate) struct MemoryLimits {
    /// The bytes that the process divides among its work: `limits.memory`, or half of the cap if that is less.
    pub budget: u64,
    /// The size at which the process would be killed, and a description of what sets that size.
    cap: Option<(u64, &'static str)>,
}

impl MemoryLimits {
    pub fn of(limits: &Limits) -> Self {
        let configured = limits.memory_cap.map(|cap| (cap.0, "`limits.memory_cap`"));
        let cap = configured.into_iter().chain(cap::detect()).min();
        let budget = match cap {
            Some((bytes, _)) => limits.memory.0.min(bytes / 2),
            None => limits.memory.0,
        };
        Self { budget, cap }
    }

    /// Refuses work that would not fit under the cap even if it ran alone. The error is the end of a sentence, and
    /// the caller puts the name of the work before it.
    pub fn admit(&self, weight: &MemoryEstimate) -> Result<(), String> {
        match self.cap {
            Some((cap, source)) if weight.with_largest_parsed() > cap - cap / 4 => Err(format!(
                "would take about {} MiB of memory, and {source} allows this process {} in all",
                weight.with_largest_parsed().div_ceil(1 << 20),
                Size(cap),
            )),
            _ => Ok(()),
        }
    }
}

/// An estimate of the memory that working on some payloads takes. A payload is in memory three times while it is
/// checked, migrated or filled into a template, so the largest counts three times.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct MemoryEstimate {
    /// The total size of the payloads as text.
    text: u64,
    /// Their total size when parsed.
    parsed: u64,
    /// The parsed size of the largest.
    largest: u64,
}

impl MemoryEstimate {
    pub fn add(&mut self, size: u64, shape: Shape) {
        self.text += size;
        self.parsed += shape.parsed;
        self.largest = self.largest.max(shape.parsed);
    }

    /// The bytes needed with all the payloads parsed.
    pub fn with_all_parsed(&self) -> u64 {
        self.text + self.parsed + 2 * self.largest
    }

    /// The bytes needed with only the largest payload parsed, which is the least that the work can do with.
    fn with_largest_parsed(&self) -> u64 {
        self.text + 3 * self.largest
    }
}

//! How much memory a process may use, and the queue for it.

mod budget;
mod cap;

pub(crate) use budget::{Budget, Reservation};

use crate::protocol::Shape;
use crate::spec::{Limits, Size};

/// Work that takes less than this asks no budget: the count of slots bounds it.
pub(crate) const LIGHT: u64 = 64 * 1024;

/// What this process may use.
#[derive(Debug, Clone)]
pub(crate) struct MemoryLimits {
    /// What it plans with: `limits.memory`, or half of the cap if that is less.
    pub budget: u64,
    /// The size at which the process would be killed, and what sets it.
    cap: Option<(u64, &'static str)>,
}

impl MemoryLimits {
    pub fn of(limits: &Limits) -> Self {
        let configured = limits.memory_cap.map(|cap| (cap.0, "`limits.memory_cap`"));
        let cap = configured.into_iter().chain(cap::detect()).min();
        Self { budget: cap.map_or(limits.memory.0, |(cap, _)| limits.memory.0.min(cap / 2)), cap }
    }

    /// Refuses work that would not fit under the cap even if it ran alone. The words follow a subject.
    pub fn admit(&self, weight: &Weight) -> Result<(), String> {
        match self.cap {
            Some((cap, source)) if weight.least() > cap - cap / 4 => Err(format!(
                "would take about {} MiB of memory, and {source} allows this process {} in all",
                weight.least().div_ceil(1 << 20),
                Size(cap),
            )),
            _ => Ok(()),
        }
    }
}

/// The memory that working on some payloads takes. While one is checked, migrated or filled into a template, it is
/// there three times.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Weight {
    text: u64,
    parsed: u64,
    largest: u64,
}

impl Weight {
    pub fn add(&mut self, size: u64, shape: Shape) {
        self.text += size;
        self.parsed += shape.parsed;
        self.largest = self.largest.max(shape.parsed);
    }

    /// With all of them parsed.
    pub fn most(&self) -> u64 {
        self.text + self.parsed + 2 * self.largest
    }

    /// With only the largest parsed.
    fn least(&self) -> u64 {
        self.text + 3 * self.largest
    }
}

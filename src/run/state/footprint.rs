//! The memory that a run takes, and the payloads that its owner must load before a decision.

use crate::protocol::Payload;
use crate::run::Run;
use crate::run::event::{Event, Start};

/// The bytes that an owner takes besides the run's events: its channels, its futures and the run's definition.
pub(crate) const BASE_FOOTPRINT: u64 = 24 * 1024;
const BYTES_PER_EVENT: u64 = 400;
const BYTES_PER_ITEM: u64 = 200;
/// The size of an operation's step, with its entries in a journal.
const BYTES_PER_OPERATION: u64 = 2000;

#[derive(Debug)]
pub(crate) struct Footprint {
    /// The estimated size of the run once its payloads have been released.
    bytes: u64,
    /// The payloads that were added since the last call to [`Run::take_new_payloads`].
    new_payloads: Vec<Payload>,
}

impl Footprint {
    pub fn of(start: &Start) -> Self {
        let state: u64 = start.reused.iter().chain(&start.shared).chain(start.recording()).map(size_in_state).sum();
        Self { bytes: BASE_FOOTPRINT + state + inline_size(&start.input), new_payloads: vec![start.input.clone()] }
    }

    pub fn add(&mut self, event: &Event) {
        let state = event.state_payloads();
        self.bytes += BYTES_PER_EVENT;
        if let Event::Expanded { count, .. } = event {
            self.bytes += BYTES_PER_ITEM * count.unwrap_or(0) as u64;
        }
        if let Event::Requested { .. } | Event::Undoing { .. } = event {
            self.bytes += BYTES_PER_OPERATION;
        }
        for payload in event.payloads() {
            // `apply` only counts the items of a list, and keeps no parsed copy of them.
            let is_kept_parsed = !matches!(event, Event::Expanded { .. })
                && state.iter().any(|part| part.address() == payload.address());
            if is_kept_parsed {
                self.bytes += size_in_state(payload);
            } else if !matches!(event, Event::Finished { .. }) {
                self.bytes += inline_size(payload);
                self.new_payloads.push(payload.clone());
            }
        }
    }
}

/// A payload that is parsed into the run's state counts twice: as the payload, and as the state's own copy.
fn size_in_state(payload: &Payload) -> u64 {
    2 * payload.shape().parsed
}

/// The size of a payload's text, or 0 for a large payload, of which the run keeps only a reference.
fn inline_size(payload: &Payload) -> u64 {
    let size = payload.size();
    if size <= Payload::INLINE { size } else { 0 }
}

impl Run {
    /// About how many bytes the run takes while it is idle.
    pub fn footprint(&self) -> u64 {
        self.footprint.bytes
    }

    /// Returns the payloads that the run has gained since the last call. The owner must keep track of all of them,
    /// because a decision may read any payload that the run has ever had.
    pub fn take_new_payloads(&mut self) -> Vec<Payload> {
        std::mem::take(&mut self.footprint.new_payloads)
    }

    /// Drops the values that were computed from payloads. They are computed again when they are next needed.
    pub fn drop_parsed(&mut self) {
        for step in &mut self.steps {
            step.scope.take();
            if step.items.is_some() {
                step.output().release();
            }
        }
    }
}

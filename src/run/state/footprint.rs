//! The memory that a run takes, and the payloads that its owner must load before a decision.

use crate::protocol::Payload;
use crate::run::Run;
use crate::run::event::{Event, Start};

/// What an owner takes besides the run's events: its channels, its futures and the run's definition.
pub(crate) const BASE: u64 = 24 * 1024;
const EVENT: u64 = 400;
const ITEM: u64 = 200;

#[derive(Debug)]
pub(crate) struct Footprint {
    /// With its payloads released.
    bytes: u64,
    /// The payloads that have come since the owner last asked.
    new_payloads: Vec<Payload>,
}

impl Footprint {
    pub fn of(start: &Start) -> Self {
        let state = start.reused.iter().chain(&start.shared).map(|payload| 2 * payload.shape().parsed).sum::<u64>();
        Self { bytes: BASE + state + own_text(&start.input), new_payloads: vec![start.input.clone()] }
    }

    pub fn add(&mut self, event: &Event) {
        let state = event.state_payloads();
        self.bytes += EVENT;
        if let Event::Expanded { count, .. } = event {
            self.bytes += ITEM * count.unwrap_or(0) as u64;
        }
        for payload in event.payloads() {
            if !matches!(event, Event::Expanded { .. }) && state.iter().any(|part| part.address() == payload.address())
            {
                self.bytes += 2 * payload.shape().parsed;
            } else if !matches!(event, Event::Finished { .. }) {
                self.bytes += own_text(payload);
                self.new_payloads.push(payload.clone());
            }
        }
    }
}

/// A larger payload is stored, and only its reference is kept.
fn own_text(payload: &Payload) -> u64 {
    Some(payload.size()).filter(|size| *size <= Payload::INLINE).unwrap_or(0)
}

impl Run {
    /// About how many bytes it takes while it waits.
    pub fn footprint(&self) -> u64 {
        self.footprint.bytes
    }

    /// The payloads that it has gained since the last call. A decision may read any that it ever had.
    pub fn take_new_payloads(&mut self) -> Vec<Payload> {
        std::mem::take(&mut self.footprint.new_payloads)
    }

    /// Drops what it has made of its payloads, to make that again when it is next needed.
    pub fn drop_parsed(&mut self) {
        for step in &mut self.steps {
            step.scope.take();
            if step.items.is_some() {
                step.output().release();
            }
        }
    }
}

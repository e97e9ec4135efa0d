//! What an event that has just been logged adds to metrics and traces. A replay adds nothing.

pub(super) mod spans;

use crate::protocol::{Side, Timestamp};
use crate::run::{Event, Run};
use crate::spec::System;
use crate::telemetry::METRICS;

pub(super) fn account(system: &System, run: &Run, time: Timestamp, event: &Event) {
    match event {
        Event::Postponed { task, lane: None, .. } => METRICS.retries.add(&[("agent", run.agent_of(*task))], 1),
        Event::Asked(wait) => {
            if let Some(violation) = wait.subject.error.as_ref().and_then(|fault| fault.violation.as_ref()) {
                let known = violation.contract.as_ref().filter(|id| system.catalog.get(id).is_some());
                let side = if violation.side == Side::Input { "input" } else { "output" };
                METRICS
                    .violations
                    .add(&[("contract", &known.map_or("none".to_owned(), ToString::to_string)), ("side", side)], 1);
            }
        }
        Event::Answered(answer) => spans::wait(run, answer, time),
        Event::Finished { status, .. } => {
            let target = Some(run.start.target.as_str()).filter(|target| system.ports.contains_key(*target));
            let labels = [("target", target.unwrap_or("none")), ("status", &status.to_string())];
            METRICS.run_duration.add(&labels, time.since(run.start.created_at));
        }
        _ => {}
    }
}

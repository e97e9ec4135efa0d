//! The metrics and spans of runs. They are made from events that have just been logged, so a replay adds nothing.
//!
//! A metric for an event goes in [`record_event`], and a span in `spans`.

pub(super) mod spans;

use crate::protocol::{Side, Timestamp};
use crate::run::{Event, Run};
use crate::spec::System;
use crate::telemetry::METRICS;

/// A contract or a target that the manifest does not know gets the label `none`, since a client can make up any number
/// of names.
pub(super) fn record_event(system: &System, run: &Run, time: Timestamp, event: &Event) {
    match event {
        // A replay is meant to find failures, so it must not set off the alerts for real ones.
        Event::Postponed { .. } | Event::Finished { .. } if run.start.replay.is_some() => {}
        Event::Postponed { task, lane: None, .. } => METRICS.retries.add(&[("agent", run.agent_of(*task))], 1),
        Event::Asked(wait) => {
            if let Some(violation) = wait.subject.error.as_ref().and_then(|error| error.violation.as_ref()) {
                let known = violation.contract.as_ref().filter(|id| system.catalog.get(id).is_some());
                let side = if violation.side == Side::Input { "input" } else { "output" };
                let contract = known.map_or("none".to_owned(), ToString::to_string);
                METRICS.violations.add(&[("contract", &contract), ("side", side)], 1);
            }
        }
        Event::Suspended { task, .. } => spans::emit_suspended_start(run, *task),
        Event::Answered(answer) => spans::emit_wait(run, answer, time),
        Event::Finished { status, .. } => {
            let target = Some(run.start.target.as_str()).filter(|target| system.interfaces.contains_key(*target));
            let labels = [("target", target.unwrap_or("none")), ("status", &status.to_string())];
            METRICS.run_duration.add(&labels, time.since(run.start.created_at));
        }
        _ => {}
    }
}

//! What becomes of a handler that can only wait: it gives up its permit, its timeout is paused, and after a while it is
//! suspended.

use std::pin::pin;
use std::time::Duration;

use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until};

use super::state::{Operations, State};
use crate::pause::Pause;
use crate::protocol::{Outcome, Payload, Suspension, TaskError, code};
use crate::replica::{Permit, Replica};
use crate::spec::{HumanDuration, Limits};

/// How long a handler that is in the way waits for its requests to be confirmed. Suspending it before that would only
/// have it resumed at once.
const CONFIRM_WITHIN: Duration = Duration::from_millis(250);

/// How long early results are kept back from a handler that is not seen to be idle. It may never ask for the operation
/// that they wait for, if a deploy has removed that.
const KEEP_BACK_FOR: Duration = Duration::from_secs(2);

/// How much the replica wants to be rid of an idle handler.
#[derive(Clone, Copy, PartialEq)]
enum Pressure {
    None,
    /// It has no place among the idle handlers, or other work waits for memory.
    Crowded,
    Stopping,
}

/// Bounds the handlers that are alive without a permit.
pub(super) struct IdlePlaces(Semaphore);

impl IdlePlaces {
    pub fn new(concurrency: usize) -> Self {
        Self(Semaphore::new(concurrency.saturating_mul(4).clamp(64, Semaphore::MAX_PERMITS)))
    }

    /// Follows one handler, and returns its result if it is to be suspended. `waiting` pauses its timeout.
    pub async fn follow(
        &self,
        replica: &Replica,
        operations: &Operations,
        permit: &mut Permit,
        waiting: &watch::Sender<u32>,
    ) -> Outcome {
        let bus = &replica.bus;
        loop {
            let place = loop {
                let due = {
                    let mut state = operations.state();
                    if state.kept_back_since.is_some_and(|since| since.elapsed() >= KEEP_BACK_FOR) {
                        state.matcher.stop_ordering();
                        state.advance();
                    }
                    if state.idle_since.is_some() || state.contradiction.is_some() {
                        let place = self.0.try_acquire().ok();
                        state.lacks_permit = place.is_some();
                        break place;
                    }
                    state.kept_back_since.map(|since| since + KEEP_BACK_FOR)
                };
                tokio::select! {
                    () = operations.changed.notified() => {}
                    () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                }
            };
            if place.is_some() {
                permit.release();
            }
            // One future for the whole wait, so that the handler keeps its place in the queue for a permit.
            let mut reacquired = pin!(permit.reacquire());
            let mut wants_permit = false;
            let mut pause = None;
            loop {
                let pressure = if replica.stopping.is_cancelled() {
                    Pressure::Stopping
                } else if place.is_none() || bus.memory.is_wanted() {
                    Pressure::Crowded
                } else {
                    Pressure::None
                };
                let (is_idle, due) = {
                    let mut state = operations.state();
                    let due = suspend_at(&state, pressure, &bus.limits);
                    if state.contradiction.is_some() || due.is_some_and(|due| due <= Instant::now()) {
                        return suspend(&mut state, &bus.limits);
                    }
                    wants_permit |= state.idle_since.is_none() || !state.matcher.ended.is_empty();
                    (state.idle_since.is_some(), due)
                };
                pause = is_idle.then(|| pause.unwrap_or_else(|| Pause::new(waiting)));
                tokio::select! {
                    biased;
                    () = &mut reacquired, if wants_permit => break,
                    () = operations.changed.notified() => {}
                    () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                    () = replica.stopping.cancelled(), if pressure != Pressure::Stopping => {}
                    () = bus.memory.wanted(), if pressure == Pressure::None => {}
                }
            }
            let mut state = operations.state();
            state.lacks_permit = false;
            state.advance();
            if state.matcher.has_unsent() {
                operations.outgoing.notify_one();
            }
        }
    }
}

/// When to suspend the handler, unless something changes before that.
fn suspend_at(state: &State, pressure: Pressure, limits: &Limits) -> Option<Instant> {
    let idle_since = state.idle_since?;
    let quiet_since = state.progress_at.map_or(idle_since, |at| at.max(idle_since));
    let patience = limits.suspend_after.0.max(limits.heartbeat.0 * 2);
    let is_confirmed = state.matcher.is_confirmed();
    match pressure {
        Pressure::Stopping => Some(idle_since),
        _ if !is_confirmed && state.is_sending => None,
        // Without its journal the handler has done nothing yet, so a slow leader would have it resumed for ever.
        _ if !state.matcher.is_complete() => Some(quiet_since + patience),
        Pressure::Crowded if !is_confirmed => Some(quiet_since + CONFIRM_WITHIN),
        Pressure::Crowded => Some(idle_since),
        // A result waits for a permit. The tasks that hold them all may in turn wait for this handler's share of the
        // isolation lock, so this wait must end too.
        Pressure::None if !is_confirmed || !state.matcher.ended.is_empty() => Some(quiet_since + patience),
        Pressure::None if state.ending_soon > 0 || state.wakers.has_spawned => {
            Some(idle_since + limits.suspend_after.0)
        }
        Pressure::None => Some(idle_since),
    }
}

fn suspend(state: &mut State, limits: &Limits) -> Outcome {
    state.is_suspended = true;
    let undelivered = state.matcher.ended.iter().map(|ended| ended.position).min();
    let mut suspension = Suspension {
        seen: undelivered.unwrap_or(state.matcher.seen()),
        unconfirmed: !state.matcher.is_confirmed(),
        ..Suspension::default()
    };
    let mut output = Payload::default();
    if let Some(changed) = state.contradiction.take() {
        suspension.unconfirmed = false;
        suspension.changed = Some(changed.id);
        output = Payload::new(changed.asked.describe(Some(|ms| json!(HumanDuration(Duration::from_millis(ms))))));
        // The description is a little larger and deeper than its values, and the leader refuses a result over a limit.
        if let Err(why) = limits.admit(&output) {
            output = Payload::new(json!({"kind": changed.asked.kind(), "omitted": format!("what is asked {why}")}));
        }
    }
    // Only a leader that knows no suspensions shows this text.
    let why = "the handler waits for an operation, and this leader cannot carry out operations; upgrade the leader";
    Outcome {
        output,
        suspension: Some(Box::new(suspension)),
        ..Outcome::failed(TaskError::retryable(code::SUSPENDED, why))
    }
}

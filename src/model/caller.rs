//! The attempt that a call to a model is made for, and what the call tells it.

use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use crate::bus::{Bus, OutgoingText, Within};
use crate::pause::{Delay, Pause};
use crate::protocol::{Address, Progress};
use crate::telemetry::TraceParent;
use crate::text::clip;

/// A long wait is announced this often, for a watcher who has come late.
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
/// The reason outlasts its wait by this much. Otherwise each refused retry would add two events to the run's log.
const REASON_LINGERS: Duration = Duration::from_secs(2);

pub(crate) struct Caller<'a> {
    pub bus: &'a Bus,
    pub address: &'a Address,
    pub trace: TraceParent,
    pub progress: &'a mpsc::Sender<Progress>,
    pub text: &'a OutgoingText,
    /// Its last name is that of this call.
    pub within: Within,
    /// The attempt's count of waits. A call adds to it while it waits for its turn, which pauses the attempt's timeout.
    pub waiting: &'a watch::Sender<u32>,
    /// Has the reason while the call waits, for the run's report.
    pub delay: &'a Delay,
    pub tokens_left: Option<u64>,
    /// The timeout of one request, for an attempt that has no timeout as a whole.
    pub timeout: Option<Duration>,
}

impl Caller<'_> {
    pub(super) fn stream(&self, text: &str) {
        self.text.emit(&self.within, text);
    }

    /// Takes back what a request has streamed before it failed.
    pub(super) fn retract_text(&self) {
        if let Some(call) = self.within.names().last() {
            self.text.retract(call);
        }
    }

    pub(super) fn note(&self, note: String) {
        let _ = self.progress.try_send(Progress { note: Some(note), ..Progress::default() });
    }

    /// Waits with the attempt's timeout paused. `reason` completes "waiting because".
    pub(super) async fn wait(&self, time: Duration, reason: &str) {
        if time.is_zero() {
            return;
        }
        let _pause = Pause::new(self.waiting);
        let reason = clip(reason, 600);
        let until = Instant::now() + time;
        let mut left = time;
        while !left.is_zero() {
            let wake_at = until.min(Instant::now() + REMINDER_INTERVAL);
            if left >= Duration::from_millis(900) {
                self.delay.set(reason.clone(), wake_at + REASON_LINGERS);
                self.note(format!("waiting {:.0} s because {reason}", left.as_secs_f64()));
            }
            sleep_until(wake_at).await;
            left = until.saturating_duration_since(Instant::now());
        }
    }
}

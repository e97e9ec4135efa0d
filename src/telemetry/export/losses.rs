//! Counts the spans that are lost, and warns of them at most once a minute for each cause.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::lock;
use crate::telemetry::metrics::METRICS;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    QueueFull,
    ExportFailed,
    /// The collector took a batch only in part.
    Rejected,
    Shutdown,
}

impl Cause {
    fn label(self) -> &'static str {
        match self {
            Self::QueueFull => "queue_full",
            Self::ExportFailed => "export_failed",
            Self::Rejected => "rejected",
            Self::Shutdown => "shutdown",
        }
    }
}

#[derive(Debug)]
pub(super) struct Losses(Mutex<BTreeMap<Cause, Tally>>);

/// What has happened for one cause since its last warning.
#[derive(Debug, Default)]
struct Tally {
    spans: u64,
    /// The latest reason, if there is anything to warn of.
    reason: Option<String>,
    warned_at: Option<Instant>,
}

impl Losses {
    /// Starts each series at 0, so that Prometheus sees the first loss as an increase.
    pub fn new() -> Self {
        for cause in [Cause::QueueFull, Cause::ExportFailed, Cause::Rejected, Cause::Shutdown] {
            METRICS.spans_lost.add(&[("cause", cause.label())], 0);
        }
        Self(Mutex::default())
    }

    /// Logs nothing itself, because it may be called from within the log's subscriber.
    pub fn add(&self, cause: Cause, spans: u64, reason: String) {
        METRICS.spans_lost.add(&[("cause", cause.label())], spans);
        let mut tallies = lock(&self.0);
        let tally = tallies.entry(cause).or_default();
        tally.spans += spans;
        tally.reason = Some(reason);
    }

    pub async fn warn_forever(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.warn(WARNING_INTERVAL);
        }
    }

    /// Warns of everything that has had no warning yet, for a process that is about to exit.
    pub fn warn_now(&self) {
        self.warn(Duration::ZERO);
    }

    fn warn(&self, interval: Duration) {
        for (cause, spans, reason) in self.take_due(Instant::now(), interval) {
            if spans == 0 {
                tracing::warn!("the collector took every span, with a warning: {reason}");
            } else {
                tracing::warn!(spans, cause = cause.label(), "spans were lost: {reason}");
            }
        }
    }

    fn take_due(&self, now: Instant, interval: Duration) -> Vec<(Cause, u64, String)> {
        let mut due = Vec::new();
        for (cause, tally) in lock(&self.0).iter_mut() {
            let may_warn = tally.warned_at.is_none_or(|then| now.duration_since(then) >= interval);
            if may_warn && let Some(reason) = tally.reason.take() {
                due.push((*cause, std::mem::take(&mut tally.spans), reason));
                tally.warned_at = Some(now);
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_warns_at_once_and_then_sums_up_a_minute() {
        let (losses, start) = (Losses::new(), Instant::now());
        let due_at = |seconds| losses.take_due(start + Duration::from_secs(seconds), WARNING_INTERVAL);
        losses.add(Cause::ExportFailed, 1, "a".to_owned());
        assert_eq!(due_at(0), [(Cause::ExportFailed, 1, "a".to_owned())]);
        losses.add(Cause::ExportFailed, 2, "b".to_owned());
        losses.add(Cause::ExportFailed, 3, "c".to_owned());
        losses.add(Cause::QueueFull, 4, "d".to_owned());
        assert_eq!(due_at(59), [(Cause::QueueFull, 4, "d".to_owned())]);
        assert_eq!(due_at(60), [(Cause::ExportFailed, 5, "c".to_owned())]);
        assert_eq!(due_at(600), []);
    }
}

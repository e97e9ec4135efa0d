//! Keeps the order of signals that were sent while no leader ran.
//!
//! A sender normally waits until its signal is logged, so its next one cannot overtake it. Without a leader it gives up
//! waiting, and the leaders that start later handle many messages of the control lane at once.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Leader;
use crate::bus::{Delivery, Log};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Body, Frame, LEADER, SignalBody};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How many signals are remembered. The lane is delivered in order, so one that is not logged yet is among the latest.
const MAX_REMEMBERED: usize = 4096;

/// The signals at the front of the control lane. All handlers share them, so that a backlog is read only once.
#[derive(Default)]
pub(super) struct QueuedSignals {
    /// The `Link::since` of the connection on which they were read. A restored broker may use their sequences again.
    connection: Option<Instant>,
    /// The lane has been read up to this sequence.
    read_to: u64,
    by_sequence: BTreeMap<u64, QueuedSignal>,
}

#[derive(Clone)]
struct QueuedSignal {
    sequence: u64,
    root: String,
    name: String,
    key: String,
}

impl Leader {
    /// If this signal has waited for a leader, waits until the run has logged the signal that was stored before it. It
    /// gives up after an error or after two leases, because a signal out of order does less harm than one that is
    /// stuck.
    pub(super) async fn await_earlier_signal(&self, delivery: &Delivery, root: &str) {
        let lease = self.bus.limits.lease.0;
        if delivery.raw.time > self.started_at + lease {
            return;
        }
        let wait = async {
            let Some(earlier) = self.find_earlier_signal(delivery.raw.sequence, root).await? else { return Ok(()) };
            let QueuedSignal { sequence, name, key, .. } = &earlier;
            let mut log = Log::new(&self.bus, root, root, 0);
            let mut run = None;
            while self.bus.inboxes().get(*sequence).await?.is_some() {
                log.catch_up(&mut run).await?;
                if let Some(run) = &run
                    && (run.finished.is_some()
                        || run.signal(name, key).is_some()
                        || run.signal_refusals(name, key).0 > 0)
                {
                    break;
                }
                sleep(POLL_INTERVAL).await;
            }
            Result::<()>::Ok(())
        };
        let _ = timeout(lease * 2, wait).await;
    }

    /// The last signal to this run that is, or lately was, ahead of a sequence in the control lane.
    async fn find_earlier_signal(&self, before: u64, root: &str) -> Result<Option<QueuedSignal>> {
        let mut known = self.queued_signals.lock().await;
        let connection = Some(self.bus.link().since);
        if known.connection != connection {
            *known = QueuedSignals { connection, ..QueuedSignals::default() };
        }
        while known.read_to < before
            && let Some(queued) =
                self.bus.inboxes().next_queued(LEADER, Some(&Lane::control()), known.read_to + 1).await?
        {
            let sequence = queued.raw.sequence;
            known.read_to = sequence;
            if let Ok(Frame { address, body: Body::Signal(body), .. }) = queued.frame
                && let SignalBody::Send(signal) = *body
            {
                let signal = QueuedSignal { sequence, root: address.run, name: signal.name, key: signal.key };
                known.by_sequence.insert(sequence, signal);
            }
            if known.by_sequence.len() > MAX_REMEMBERED {
                known.by_sequence.pop_first();
            }
        }
        Ok(known
            .by_sequence
            .range(..before)
            .rev()
            .map(|(_, signal)| signal)
            .find(|signal| signal.root == root)
            .cloned())
    }
}

//! Keeps the order of signals that were sent while no leader ran.
//!
//! A sender normally waits until its signal is logged, so its next one cannot overtake it. Without a leader it gives up
//! waiting, and the leaders that start later handle many messages of the control lane at once.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Leader;
use crate::bus::{Delivery, Log};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Body, Frame, LEADER, Signal, SignalBody};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How far into the control lane the earlier signal is looked for.
const MAX_MESSAGES: usize = 256;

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
            let Some(Signal { name, key, .. }) = self.find_earlier_signal(delivery, root).await? else { return Ok(()) };
            let mut log = Log::new(&self.bus, root, root, 0);
            let mut run = None;
            loop {
                log.catch_up(&mut run).await?;
                if let Some(run) = &run
                    && (run.finished.is_some()
                        || run.signal(&name, &key).is_some()
                        || run.signal_refusals(&name, &key).0 > 0)
                {
                    return Result::<()>::Ok(());
                }
                sleep(POLL_INTERVAL).await;
            }
        };
        let _ = timeout(lease * 2, wait).await;
    }

    /// The last signal to this run that is ahead of `delivery` in the control lane.
    async fn find_earlier_signal(&self, delivery: &Delivery, root: &str) -> Result<Option<Signal>> {
        let mut earlier = None;
        let mut from = 0;
        for _ in 0..MAX_MESSAGES {
            let next = self.bus.inboxes().next_queued(LEADER, Some(&Lane::control()), from).await?;
            let Some(queued) = next.filter(|queued| queued.raw.sequence < delivery.raw.sequence) else { break };
            from = queued.raw.sequence + 1;
            if let Ok(Frame { address, body: Body::Signal(body), .. }) = queued.frame
                && let SignalBody::Send(signal) = *body
                && address.run == root
            {
                earlier = Some(signal);
            }
        }
        Ok(earlier)
    }
}

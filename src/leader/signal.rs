//! Cancels and wake-ups that the leader sends to a run through the control lane of its own inbox.

use super::Leader;
use crate::bus::{Alarm, Signal, retry_forever};
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Address, Body, LEADER, Progress, Timestamp, Wake};

/// The body of a wake-up: a frame that makes some replica claim a parked run and decide again.
pub(super) fn wake_up_body(reason: &str, wake: Wake) -> Body {
    Body::Progress(Progress { note: Some(reason.to_owned()), wake: Some(wake), ..Progress::default() })
}

impl Leader {
    /// Sends a run a signal from its parent or from one of its nested runs. If the control lane is full, the signal is
    /// stored as an alarm and sent later. The caller must not wait for room, because the message that it is handling
    /// may be what fills the lane.
    pub(super) async fn send_or_store_signal(&self, root: &str, run: &str, signal: Signal) -> Result<()> {
        retry_forever("reach a run", || async {
            match self.send_signal(&Address::of_run(root, run), &signal).await {
                Err(error) if error.kind() == ErrorKind::InboxFull => {
                    let signal = Some(Box::new(signal.clone()));
                    self.bus.alarms().set(&Alarm { signal, ..Alarm::at(Timestamp::now(), root, run) }).await
                }
                sent => sent,
            }
        })
        .await
    }

    /// Makes one try, which fails if the control lane is full.
    pub(super) async fn send_signal(&self, address: &Address, signal: &Signal) -> Result<()> {
        let body = match signal {
            Signal::Cancel(cancel) => Body::Cancel(cancel.clone()),
            Signal::ChildMoved(child) => {
                wake_up_body("a nested run has moved on", Wake { child: Some(child.clone()), bytes: 0 })
            }
        };
        self.bus.inboxes().send(LEADER, &Lane::control(), address, body, None, None).await?;
        Ok(())
    }
}

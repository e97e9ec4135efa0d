//! Cancels, wake-ups and messages about signals that the leader sends to a run through the control lane of its own
//! inbox.

use super::Leader;
use crate::bus::{Alarm, ControlNotice, retry_forever};
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Address, Body, LEADER, Progress, Timestamp, Wake};

/// The body of a wake-up: a frame that makes some replica claim a parked run and decide again.
pub(super) fn wake_up_body(reason: &str, wake: Wake) -> Body {
    Body::Progress(Progress { note: Some(reason.to_owned()), wake: Some(wake), ..Progress::default() })
}

impl Leader {
    /// Sends a run a notice from another run. If the control lane is full, the notice is
    /// stored as an alarm and sent later. The caller must not wait for room, because the message that it is handling
    /// may be what fills the lane.
    pub(super) async fn send_or_store_notice(&self, root: &str, run: &str, notice: ControlNotice) -> Result<()> {
        retry_forever("reach a run", || async {
            match self.send_notice(&Address::of_run(root, run), &notice).await {
                Err(error) if error.kind() == ErrorKind::InboxFull => {
                    let notice = Some(Box::new(notice.clone()));
                    self.bus.alarms().set(&Alarm { notice, ..Alarm::at(Timestamp::now(), root, run) }).await
                }
                sent => sent,
            }
        })
        .await
    }

    /// Makes one try, which fails if the control lane is full.
    pub(super) async fn send_notice(&self, address: &Address, notice: &ControlNotice) -> Result<()> {
        let body = match notice {
            ControlNotice::Cancel(cancel) => Body::Cancel(cancel.clone()),
            ControlNotice::Signal { body, .. } => Body::Signal(Box::new(body.clone())),
            ControlNotice::ChildMoved(child) => {
                wake_up_body("a nested run has moved on", Wake { child: Some(child.clone()), ..Wake::default() })
            }
            ControlNotice::Key(notice) => wake_up_body(
                "it is at the front of a key's queue",
                Wake { key: Some(notice.clone()), ..Wake::default() },
            ),
        };
        self.bus.inboxes().send(LEADER, &Lane::control(), address, body, None, None).await?;
        Ok(())
    }
}

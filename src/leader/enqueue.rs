//! Putting a run that has no room yet at the end of its queue: a new run as a copy of its TASK, and a parked run as a
//! wake-up.

use std::sync::Arc;
use std::time::Duration;

use super::Leader;
use super::admission::{PendingMove, Queue};
use super::maintenance::retention;
use super::notice::wake_up_body;
use super::submission::Submission;
use crate::bus::{Alarm, Delivery, SendOrder, retry_forever};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Address, LEADER, Timestamp, Wake};
use crate::replica::AckAction;

impl Leader {
    /// Moves a TASK to the queue of its target, so that it does not delay the runs of other targets. The run stays
    /// pending.
    pub(super) async fn move_to_queue(
        self: &Arc<Self>,
        delivery: &Delivery,
        submission: &Submission,
        pending_move: PendingMove,
        turn: SendOrder,
    ) -> Result<AckAction> {
        let address = &submission.frame.address;
        if self.is_for_finished_run(delivery, address).await? {
            // At the next delivery, the run's log is read.
            return Ok(AckAction::HandBack(Duration::ZERO));
        }
        if self.may_have_outlasted_its_run(delivery).await? {
            return Ok(AckAction::Leave);
        }
        let lane = &pending_move.queue.lane;
        self.open_queue(&pending_move.queue).await?;
        if let Some(workflow) = self.project.system.workflows.get(submission.target())
            && let Some(deadline) = workflow.deadline
        {
            let alarm = Alarm::at(delivery.raw.time + deadline.0, &address.root, &address.task);
            retry_forever("set an alarm", || self.bus.alarms().set(&alarm)).await?;
        }
        let trace = delivery.trace.as_deref();
        let sent = self.bus.inboxes().send_in_order(lane, address, submission.queued_copy(), trace, turn).await;
        let message = match sent {
            Ok(message) => message,
            Err(error) => return Ok(self.retry_enqueue_later(&error)),
        };
        pending_move.complete();
        let record = submission.pending_record(message);
        retry_forever("write the index", || self.bus.index().put(&record)).await?;
        Ok(AckAction::Ack)
    }

    /// A killed broker or a new consumer can give an old TASK as if for the first time. Retention would not see so
    /// young a copy of it, which could then outlast its run in the queue and start it again.
    async fn is_for_finished_run(&self, delivery: &Delivery, address: &Address) -> Result<bool> {
        // The copy of a TASK that is as young as this would still count as a message of the finished run.
        let is_young = Timestamp::now().since(delivery.raw.time) < retention::grace(&self.bus) / 4;
        if delivery.count > 1 || is_young {
            return Ok(false);
        }
        let record = retry_forever("read the index", || self.bus.index().get(&address.root, &address.task)).await?;
        Ok(record.is_some_and(|record| record.status.is_finished()))
    }

    /// Whether a message is so old that its run could have expired. The margin allows for clocks that differ.
    pub(super) fn is_old_message(&self, delivery: &Delivery) -> bool {
        Timestamp::now().since(delivery.raw.time) > self.bus.limits.retention.0 / 2
    }

    /// Retention keeps a run while its TASK is in the inbox. But a second delivery of that TASK may wait for room in a
    /// leader's memory until the first has been acknowledged and the run removed. Ask this only after finding no run.
    pub(super) async fn may_have_outlasted_its_run(&self, delivery: &Delivery) -> Result<bool> {
        Ok(self.is_old_message(delivery) && !retry_forever("read the inbox", || delivery.is_still_stored()).await?)
    }

    /// Puts a wake-up for a parked run at the end of its queue. `bytes` is the memory that the run will ask for.
    pub(super) async fn enqueue_wake_up(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        address: &Address,
        bytes: u64,
    ) -> Result<()> {
        self.open_queue(queue).await?;
        let body = wake_up_body("its turn has come", Wake { bytes, ..Wake::default() });
        self.bus.inboxes().send(LEADER, &queue.lane, address, body, None, None).await?;
        queue.add_to_backlog();
        Ok(())
    }

    async fn open_queue(self: &Arc<Self>, queue: &Queue) -> Result<()> {
        retry_forever("open a queue", || self.bus.lanes().open(LEADER, &queue.lane)).await?;
        self.serve_lane(&queue.lane);
        Ok(())
    }

    /// What to do with a message whose run could not be queued: leave it in its lane, for the broker to deliver again.
    pub(super) fn retry_enqueue_later(&self, error: &Error) -> AckAction {
        let limits = &self.bus.limits;
        AckAction::HandBack(if error.kind() == ErrorKind::InboxFull { limits.lease.0 } else { limits.renewal() })
    }
}

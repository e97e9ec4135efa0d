//! Waking a run whose owner has died after the message of its claim was removed.
//!
//! A wake-up that has nothing to add to a run is acknowledged without a trace in the log. If the broker has delivered
//! it twice, the other delivery may find the run parked a moment later, and claim it. That claim has no lease, so the
//! broker would hand the run to nobody. A claim that is open to this race gets a guard: an alarm that stays for as long
//! as the owner under that message has work left.

use std::time::Duration;

use super::Leader;
use super::replay::{LogContents, Replayed, RunKey};
use crate::bus::{Alarm, retry_forever};
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Address, Body, LEADER, Progress, Timestamp};

impl Leader {
    fn guard_interval(&self) -> Duration {
        self.bus.limits.lease.0 * 4
    }

    /// Guards the claim of a run under the inbox message `message`. Returns the time of the first check, which removes
    /// the guard unless the claim is logged by then.
    pub(super) async fn guard_claim(&self, (root, run): &RunKey, message: u64) -> Result<Timestamp> {
        let alarm = Alarm { guards: Some(message), ..Alarm::at(Timestamp::now() + self.guard_interval(), root, run) };
        retry_forever("set an alarm", || self.bus.alarms().set(&alarm)).await?;
        Ok(alarm.at)
    }

    /// Acts on a guard that is due, and is stored at `sequence`.
    pub(super) async fn check_claim(&self, sequence: u64, guard: &Alarm, message: u64) -> Result<()> {
        let key = (guard.root_id.clone(), guard.run_id.clone());
        // The inbox is read first, because an owner logs the end of its work before it acknowledges its message.
        let has_lease = self.bus.inboxes().get(message).await?.is_some();
        if !has_lease && !self.has_work_left_under(&key, message).await? {
            return self.bus.alarms().finish(sequence).await;
        }
        let next = Alarm { at: Timestamp::now() + self.guard_interval(), ..guard.clone() };
        let is_first_to_check = self.bus.alarms().replace(sequence, &next).await?;
        if is_first_to_check && !has_lease && !self.registry.is_locked(&key) {
            tracing::warn!(run_id = guard.run_id, "the message of a run has left the inbox too soon; sending another");
            // Unlike a wake-up, this makes its receiver claim a run that seems to have an owner.
            let body = Body::Progress(Progress { note: Some("its message is gone".to_owned()), ..Progress::default() });
            let address = Address::of_run(&guard.root_id, &guard.run_id);
            self.bus.inboxes().send(LEADER, &Lane::control(), &address, body, None, None).await?;
        }
        Ok(())
    }

    async fn has_work_left_under(&self, key: &RunKey, message: u64) -> Result<bool> {
        let replayed = match self.replay_from_cache(key).await {
            Ok(LogContents::Run(replayed)) => replayed,
            Ok(LogContents::Empty(_)) => return Ok(false),
            // No owner could go on with a log that cannot be read.
            Err(error) if error.kind() == ErrorKind::Unreadable => return Ok(false),
            Err(error) => return Err(error),
        };
        let run = &replayed.run;
        let has_work_left =
            run.owning_message() == Some(message) && (run.is_active() || self.lacks_last_writes(&replayed).await?);
        self.registry.cache(key, replayed);
        Ok(has_work_left)
    }

    /// Whether the owner that parked or finished a run has yet to index it, which follows its other writes.
    pub(super) async fn lacks_last_writes(&self, Replayed { log, run, .. }: &Replayed) -> Result<bool> {
        let record = retry_forever("read the index", || self.bus.index().get(log.root(), &run.start.run_id)).await?;
        // A finished run without a record may have expired, and must not be given one again.
        Ok(record.map_or(run.finished.is_none(), |record| record.last_sequence < log.last))
    }
}

//! Choosing the lane for a task of a high or a low priority, given that older replicas pull only the normal lanes.
//!
//! A run's log names only the normal lane of a task. The twin is chosen anew at each send, so a deploy or a rollback
//! can change the choice. A new owner need not know what was chosen, because it finds a TASK by its sequence.

use super::Leader;
use super::fleet::serves_lane;
use crate::bus::{ReplicaStatus, retry_forever};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{EDITION_OF_SCHEDULING, Heartbeat, LEADER, ReplicaState};
use crate::run::Dispatch;

impl Leader {
    /// The lane to send a task to now. While an older replica serves, that is the normal one, so that the task is not
    /// left to a part of the replicas. But a task of a replay always goes to the twin, because an older replica would
    /// take it for real work.
    pub(super) fn lane_for(&self, Dispatch { to, lane, priority, body, .. }: &Dispatch) -> Lane {
        if priority.is_normal() || (body.replay.is_none() && self.has_older_replica(to, lane)) {
            lane.clone()
        } else {
            lane.with_priority(*priority)
        }
    }

    /// Whether a replica that knows no priorities serves a lane.
    fn has_older_replica(&self, agent: &str, lane: &Lane) -> bool {
        let is_older = |status: &ReplicaStatus| {
            status.heartbeat.edition < EDITION_OF_SCHEDULING
                && status.is_serving(&self.bus)
                && (agent == LEADER || serves_lane(&status.heartbeat, lane))
        };
        self.fleet.find(agent, |status| is_older(status).then_some(())).is_some()
    }

    /// Whether only older replicas are left to work on an attempt.
    fn is_left_to_older_replicas(&self, Dispatch { to, lane, address, .. }: &Dispatch) -> bool {
        let pulls_twins = |replica: &Heartbeat| {
            replica.edition >= EDITION_OF_SCHEDULING
                && replica.state == ReplicaState::Serving
                && replica.problem.is_none()
                && serves_lane(replica, lane)
        };
        self.has_older_replica(to, lane)
            && !self.fleet.any(to, |replica| pulls_twins(replica) || replica.held.contains(&address.key()))
    }
}

/// Watches for one attempt to be stranded: to wait in a lane that none of the serving replicas knows.
#[derive(Default)]
pub(super) struct StrandedCheck {
    /// The sequence of a TASK that is known not to be in such a lane, so that it is read only once.
    cleared: Option<u64>,
}

impl StrandedCheck {
    /// Removes a stranded TASK from its lane, and returns whether it has. The caller then treats it as any lost task,
    /// and so does the next owner if this one dies first.
    pub async fn withdraw_if_stranded(&mut self, leader: &Leader, dispatch: &Dispatch) -> Result<bool> {
        let Some(message) = dispatch.message else { return Ok(false) };
        let keeps_its_lane = dispatch.priority.is_normal() || dispatch.body.replay.is_some();
        if keeps_its_lane || self.cleared == Some(message) || !leader.is_left_to_older_replicas(dispatch) {
            return Ok(false);
        }
        let queued = Box::pin(retry_forever("read an inbox", || leader.bus.inboxes().get(message))).await?;
        let is_stranded = queued.is_some_and(|queued| {
            !queued.lane.priority().is_normal() && queued.frame.is_ok_and(|frame| frame.address == dispatch.address)
        });
        if is_stranded {
            Box::pin(leader.bus.inboxes().withdraw(message)).await;
        } else {
            self.cleared = Some(message);
        }
        Ok(is_stranded)
    }
}

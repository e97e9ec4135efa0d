//! What the leader reads out of heartbeats.

use super::Leader;
use crate::bus::ReplicaStatus;
use crate::contract::Lane;
use crate::protocol::{ContractId, Heartbeat, LEADER, ReplicaState, Timestamp};
use crate::run::Fleet;

fn serves_lane(replica: &Heartbeat, lane: &Lane) -> bool {
    Lane::served_with(replica.accepts.iter().map(|offer| &offer.contract)).contains(lane)
}

impl Fleet for Leader {
    fn serves(&self, agent: &str, id: &ContractId) -> bool {
        let takes = |known: &ContractId| known.name == id.name && known.version.major == id.version.major;
        self.fleet.any(agent, |replica| replica.accepts.iter().any(|offer| takes(&offer.contract)))
    }

    fn takes(&self, agent: &str, lane: &Lane) -> bool {
        self.fleet.any(agent, |replica| replica.problem.is_none() && serves_lane(replica, lane))
    }

    fn has_let_go(&self, agent: &str, replica: &str, attempt: &str, began: Timestamp) -> bool {
        let has_said_so = |seen: &ReplicaStatus| {
            let heartbeat = &seen.heartbeat;
            let is_newer = seen.silence() + self.bus.limits.heartbeat.0 < Timestamp::now().since(began);
            // The list is optional, so of another implementation it proves nothing.
            let lists_all = heartbeat.edition > 0 || heartbeat.state == ReplicaState::Draining;
            heartbeat.state == ReplicaState::Stopped || (is_newer && lists_all && !heartbeat.held.contains(attempt))
        };
        self.fleet.find(agent, |seen| (seen.heartbeat.replica == replica).then(|| has_said_so(seen))).unwrap_or(false)
    }
}

impl Leader {
    /// Why no replica takes the tasks of a lane, if none does.
    pub(super) fn why_untaken(&self, agent: &str, lane: &Lane, contract: Option<&ContractId>) -> Option<String> {
        if self.takes(agent, lane) {
            return None;
        }
        let problem = |seen: &ReplicaStatus| {
            seen.heartbeat.problem.clone().filter(|_| seen.is_alive(&self.bus) && serves_lane(&seen.heartbeat, lane))
        };
        Some(match (self.fleet.find(agent, problem), contract) {
            (Some(problem), _) => format!("`{agent}` cannot work: {}", crate::text::clip(&problem, 600)),
            (None, Some(contract)) if self.fleet.any(agent, |_| true) => {
                format!("no live replica of `{agent}` takes {contract}")
            }
            (None, _) => format!("`{agent}` has no live replica"),
        })
    }

    pub(super) fn has_live_peer(&self) -> bool {
        self.fleet.any(LEADER, |leader| leader.replica != self.replica.id)
    }
}

//! Questions about the replicas of a system, which the leader answers from their heartbeats.

use super::Leader;
use crate::bus::ReplicaStatus;
use crate::chat::as_text;
use crate::contract::Lane;
use crate::error::Result;
use crate::manifest::env;
use crate::protocol::{ContractId, Heartbeat, LEADER, ReplicaState, Timestamp};
use crate::run::Fleet;
use crate::spec::{Plan, System};

pub(super) fn serves_lane(replica: &Heartbeat, lane: &Lane) -> bool {
    Lane::served_with(replica.accepts.iter().map(|offer| &offer.contract)).contains(lane)
}

impl Fleet for Leader {
    fn serves(&self, agent: &str, id: &ContractId) -> bool {
        let is_same_major = |known: &ContractId| known.name == id.name && known.version.major == id.version.major;
        self.fleet.any(agent, |replica| replica.accepts.iter().any(|offer| is_same_major(&offer.contract)))
    }

    fn takes(&self, agent: &str, lane: &Lane) -> bool {
        self.fleet.any(agent, |replica| replica.problem.is_none() && serves_lane(replica, lane))
    }

    fn has_released(&self, agent: &str, replica: &str, attempt: &str, began: Timestamp) -> bool {
        let has_said_so = |status: &ReplicaStatus| {
            let heartbeat = &status.heartbeat;
            let is_since_start = status.silence() + self.bus.limits.heartbeat.0 < Timestamp::now().since(began);
            // The list of held attempts is optional, so another implementation may leave out an attempt that it holds.
            let lists_all = heartbeat.edition > 0 || heartbeat.state == ReplicaState::Draining;
            heartbeat.state == ReplicaState::Stopped
                || (is_since_start && lists_all && !heartbeat.held.contains(attempt))
        };
        self.fleet
            .find(agent, |status| (status.heartbeat.replica == replica).then(|| has_said_so(status)))
            .unwrap_or(false)
    }

    fn has_leader_before(&self, edition: u32) -> bool {
        let is_older = |status: &ReplicaStatus| status.is_alive(&self.bus) && status.heartbeat.edition < edition;
        self.fleet.find(LEADER, |status| is_older(status).then_some(())).is_some()
    }

    fn pin_plan(&self, system: &System, target: &str) -> Result<Plan> {
        let mut plan = system.plan(target)?;
        for step in plan.workflows.values_mut().flat_map(|workflow| &mut workflow.steps) {
            let fallback = step.gate.as_mut().and_then(|gate| gate.fallback.as_mut()?.input.as_mut());
            for input in step.input.iter_mut().chain(fallback) {
                *input = env::expand_template(input)?;
            }
            for text in [&mut step.sleep, &mut step.wait_for, &mut step.ask, &mut step.timeout].into_iter().flatten() {
                *text = as_text(&env::expand_template(&text.as_str().into())?);
            }
        }
        Ok(plan)
    }
}

impl Leader {
    /// Says why no replica takes the tasks of a lane. Returns `None` if one does.
    pub(super) fn why_unserved(&self, agent: &str, lane: &Lane, contract: Option<&ContractId>) -> Option<String> {
        if self.takes(agent, lane) {
            return None;
        }
        let problem = |status: &ReplicaStatus| {
            status
                .heartbeat
                .problem
                .clone()
                .filter(|_| status.is_alive(&self.bus) && serves_lane(&status.heartbeat, lane))
        };
        Some(match (self.fleet.find(agent, problem), contract) {
            (Some(problem), _) => format!("`{agent}` cannot work: {}", crate::text::clip(&problem, 600)),
            (None, Some(contract)) if self.fleet.any(agent, |_| true) => {
                format!("no live replica of `{agent}` takes {contract}")
            }
            (None, _) => format!("`{agent}` has no live replica"),
        })
    }

    /// Says why the replica that holds an attempt makes no progress with it, if it has given a reason.
    pub(super) fn why_delayed(&self, agent: &str, attempt: &str) -> Option<String> {
        self.fleet.find(agent, |status| {
            let reason = status.heartbeat.delays.get(attempt).filter(|_| status.is_alive(&self.bus))?;
            Some(crate::text::clip(reason, 700))
        })
    }

    /// Whether a live replica of an agent lists an attempt as held, or has sent no heartbeat `since` then. Just after a
    /// connect, heartbeats may be missing, so the answer is yes.
    pub(super) fn may_still_hold(&self, agent: &str, attempt: &str, since: tokio::time::Instant) -> bool {
        let link = self.bus.link();
        let may_hold = |status: &ReplicaStatus| {
            status.is_alive(&self.bus)
                && (status.silence() >= since.elapsed() || status.heartbeat.held.contains(attempt))
        };
        !link.up
            || link.since.elapsed() < self.fleet.grace()
            || self.fleet.find(agent, |status| may_hold(status).then_some(())).is_some()
    }

    /// Waits until no live replica lists any of the attempts, each of which comes with its agent.
    pub(super) async fn wait_until_released(&self, attempts: &[(String, String)]) {
        let since = tokio::time::Instant::now();
        while attempts.iter().any(|(agent, attempt)| self.may_still_hold(agent, attempt, since)) {
            tokio::time::sleep(self.bus.limits.heartbeat.0 / 4).await;
        }
    }

    /// Whether another replica of the leader is alive.
    pub(super) fn has_live_peer(&self) -> bool {
        self.fleet.any(LEADER, |leader| leader.replica != self.replica.id)
    }
}

//! The job that hands on the work of a dead replica long before its leases run out.
//!
//! A replica is *missing* while its probes have no receiver, which means only that its connection has closed. It is
//! *gone* once it has been missing for `limits.takeover_after`, while its node of the broker was up. Wherever that
//! cannot be shown, the job does nothing, and the leases run out as they would without it.
//!
//! Every leader probes the other leaders. Only the first of those that are not missing probes the agents, and acts.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use crate::bus::{GoneReplicas, Notice, Probe, Prober, retry_forever};
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::{BrokerNode, LEADER, ReplicaState, Timestamp};
use crate::text::printable;

/// The time limit of each try at a roll call. The first are short, because an answer grows stale while others are
/// awaited.
const ROLL_CALL_LIMITS: [u64; 5] = [50, 100, 200, 400, 800];

/// A replica that may hold leases.
#[derive(Clone)]
struct Holder {
    agent: String,
    replica: String,
    /// `None` if the replica does not offer to be probed.
    node: Option<BrokerNode>,
    is_serving: bool,
    last_heartbeat: Timestamp,
    silence: Duration,
}

/// Some replicas of one agent are missing. If that set changes, or one of them sends a heartbeat, a new suspicion
/// replaces this one.
struct Suspicion {
    missing: GoneReplicas,
    since: Instant,
    /// Tells the task that the replicas have stayed missing.
    confirm: Option<oneshot::Sender<()>>,
    /// Returns whether the work was handed on. It is `None` once that has been read.
    task: Option<AbortOnDropHandle<bool>>,
}

/// What this leader knows, by agent.
#[derive(Default)]
struct Findings {
    suspicions: HashMap<String, Suspicion>,
    gone: HashMap<String, GoneReplicas>,
}

pub(super) async fn run(leader: &Arc<Leader>) {
    let bus = &leader.bus;
    let wait = bus.limits.takeover_after.0;
    if wait >= bus.limits.lease.0 {
        return;
    }
    let Ok(mut prober) = retry_forever("listen for answers to probes", || Prober::new(bus)).await else { return };
    let mut findings = Findings::default();
    let mut connection = bus.link().since;
    loop {
        let began = Instant::now();
        if std::mem::replace(&mut connection, bus.link().since) != connection {
            findings.suspicions.clear();
        }
        // Without an offer of its own, this leader is disconnected, on a node that is stopping, or not allowed to
        // probe.
        if leader.replica.probe_offer().is_none() || findings.probe(leader, &mut prober).await.is_err() {
            findings.suspicions.clear();
        }
        let unconfirmed = findings.suspicions.values().filter(|suspicion| suspicion.confirm.is_some());
        sleep_until(unconfirmed.map(|suspicion| suspicion.since + wait).fold(began + wait / 3, Instant::min)).await;
    }
}

impl Findings {
    /// Makes one round of probes, and acts on what it finds.
    async fn probe(&mut self, leader: &Arc<Leader>, prober: &mut Prober) -> Result<()> {
        let began = Instant::now();
        let holders = holders(leader);
        self.update_gone(&holders);
        let offering = holders.into_iter().filter(|holder| holder.node.is_some() && !self.is_gone(holder));
        let (leaders, agents): (Vec<_>, Vec<_>) = offering.partition(|holder| holder.agent == LEADER);
        let (mut missing, present) = self.split_missing(prober, leaders).await?;
        let is_active = |holder: &&Holder| holder.is_serving && holder.silence < leader.bus.limits.dead_after.0;
        if present.iter().filter(is_active).any(|other| other.replica < leader.replica.id) {
            self.suspicions.clear();
            return Ok(());
        }
        missing.extend(self.split_missing(prober, agents).await?.0);

        let mut by_agent: HashMap<String, Vec<Holder>> = HashMap::new();
        for holder in missing {
            by_agent.entry(holder.agent.clone()).or_default().push(holder);
        }
        self.suspicions.retain(|agent, suspicion| by_agent.get(agent).is_some_and(|now| ids(now) == suspicion.missing));
        for (agent, missing) in by_agent {
            let gone = self.gone.get(&agent).cloned().unwrap_or_default();
            let suspicion = self.suspicions.entry(agent).or_insert_with(|| Suspicion::begin(leader, missing, gone));
            if began >= suspicion.since + leader.bus.limits.takeover_after.0
                && let Some(confirm) = suspicion.confirm.take()
            {
                let _ = confirm.send(());
            }
        }
        Ok(())
    }

    /// Probes replicas. Returns those that are missing, and the others.
    async fn split_missing(&self, prober: &mut Prober, holders: Vec<Holder>) -> Result<(Vec<Holder>, Vec<Holder>)> {
        // A replica that has only just started must also learn who is gone, so each probe repeats that.
        let probes: Vec<Probe> = holders
            .iter()
            .map(|holder| Probe { agent: &holder.agent, replica: &holder.replica, gone: self.gone.get(&holder.agent) })
            .collect();
        let mut is_missing = prober.find_missing(&probes).await?.into_iter();
        Ok(holders.into_iter().partition(|_| is_missing.next() == Some(true)))
    }

    /// Adds the replicas whose work has been handed on, and drops those that are back or have been silent for long.
    fn update_gone(&mut self, holders: &[Holder]) {
        for (agent, suspicion) in &mut self.suspicions {
            if let Some(ended) = suspicion.task.as_mut().and_then(FutureExt::now_or_never) {
                suspicion.task = None;
                if ended.is_ok_and(|was_handed_on| was_handed_on) {
                    self.gone.entry(agent.clone()).or_default().extend(suspicion.missing.clone());
                }
            }
        }
        self.gone.retain(|_, gone| {
            gone.retain(|replica, last| holders.iter().any(|it| it.replica == *replica && it.last_heartbeat == *last));
            !gone.is_empty()
        });
    }

    fn is_gone(&self, holder: &Holder) -> bool {
        self.gone.get(&holder.agent).is_some_and(|gone| gone.contains_key(&holder.replica))
    }
}

impl Suspicion {
    /// `missing` are replicas of one agent, and `gone` are those of it that were found earlier.
    fn begin(leader: &Arc<Leader>, missing: Vec<Holder>, gone: GoneReplicas) -> Self {
        let (confirm, confirmed) = oneshot::channel();
        let ids = ids(&missing);
        let leader = leader.clone();
        let task = async move {
            hand_on(&leader, &missing, gone, confirmed).await.unwrap_or_else(|error| {
                tracing::debug!("a missing replica keeps its leases: {}", error.message());
                false
            })
        };
        let task = Some(AbortOnDropHandle::new(tokio::spawn(task)));
        Self { missing: ids, since: Instant::now(), confirm: Some(confirm), task }
    }
}

/// Once the suspicion is confirmed, hands on what the missing replicas held. Returns whether it has.
///
/// The deliveries are listed at the start of the wait. By its end, a living replica has received every listed message
/// that was on its way there, and so names it in the roll call.
async fn hand_on(
    leader: &Leader,
    missing: &[Holder],
    mut gone: GoneReplicas,
    confirmed: oneshot::Receiver<()>,
) -> Result<bool> {
    let bus = &leader.bus;
    let agent = &missing[0].agent;
    let delivered = bus.inboxes().list_delivered(agent).await?;
    let (confirmed, ()) = tokio::join!(confirmed, sleep(bus.limits.takeover_after.0 / 3));
    if confirmed.is_err() {
        return Ok(false);
    }
    for holder in missing {
        if !was_node_up(leader, holder).await? {
            return Ok(false);
        }
    }
    gone.extend(ids(missing));
    for limit in ROLL_CALL_LIMITS.map(Duration::from_millis) {
        let is_living = |holder: &Holder| gone.get(&holder.replica) != Some(&holder.last_heartbeat);
        let living = holders(leader).into_iter().filter(|holder| holder.agent == *agent && is_living(holder));
        let living: BTreeSet<String> = living.map(|holder| holder.replica).collect();
        if let Some(held) = bus.probes().call_roll(agent, &living, &gone, limit).await? {
            let messages = bus.inboxes().hand_on(&delivered, &held).await?;
            for holder in missing {
                tracing::warn!(messages, "{} is gone, so other replicas get its work", printable(&holder.replica));
            }
            // A replica with several lanes would notice the messages only at its next poll.
            bus.probes().send_notice(agent, &living, &Notice { gone, roll_call: None }).await?;
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the node through which a replica was connected has stayed up. If it has not, the replica is probably alive
/// and looking for a way back.
async fn was_node_up(leader: &Leader, holder: &Holder) -> Result<bool> {
    let bus = &leader.bus;
    let Some(node) = &holder.node else { return Ok(false) };
    if node.id == bus.probes().own_node().id {
        return Ok(true);
    }
    // Other nodes are known only by name. So there must have been no time for the node, or for all of them, to restart.
    let is_recent = holder.silence < bus.limits.heartbeat.0 + bus.limits.takeover_after.0 * 2;
    if !is_recent || bus.link().since.elapsed() < leader.fleet.grace() {
        return Ok(false);
    }
    for _ in 0..3 {
        // This is a write, which each node answers.
        let _ = leader.replica.broker_time().await;
        if bus.probes().has_heard_from(&node.name, bus.limits.takeover_after.0 / 2).await? {
            return Ok(true);
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok(false)
}

fn holders(leader: &Leader) -> Vec<Holder> {
    let limits = &leader.bus.limits;
    leader.fleet.find_all(|status| {
        let heartbeat = &status.heartbeat;
        let silence = status.silence();
        let may_hold = heartbeat.state != ReplicaState::Stopped && silence < limits.lease.0.max(limits.dead_after.0);
        may_hold.then(|| Holder {
            agent: status.name.clone(),
            replica: heartbeat.replica.clone(),
            node: heartbeat.probe.clone(),
            is_serving: heartbeat.state == ReplicaState::Serving,
            last_heartbeat: status.signed_at,
            silence,
        })
    })
}

fn ids(holders: &[Holder]) -> GoneReplicas {
    holders.iter().map(|holder| (holder.replica.clone(), holder.last_heartbeat)).collect()
}

//! A replica's part in a quick takeover: it listens for probes, says which messages it holds when a leader asks, and
//! remembers which of its peers are gone. The leader's part is in `leader/maintenance/takeover.rs`.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Replica;
use crate::bus::{GoneReplicas, ReplicaStatus};
use crate::protocol::{BrokerNode, Heartbeat, RollCallAnswer};
use crate::sync::lock;

/// More would not fit a heartbeat. A replica that holds more does not answer, and its dead peers keep their leases.
const MAX_LISTED_LEASES: usize = 80_000;

/// How soon a replica that has got no probe from itself tries again, in case the broker's permissions have changed.
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct ProbeState {
    /// The node through which probes arrive, and the `Link::since` of the connection on which that was seen.
    reachable: Option<(BrokerNode, Instant)>,
    gone: GoneReplicas,
}

impl Replica {
    pub(super) async fn answer_probes(self: Arc<Self>) {
        let Ok(mut listener) = self.bus.probes().listen(&self.id).await else { return };
        loop {
            let reconnected = self.bus.restored();
            let connection = self.bus.link().since;
            let node = self.bus.probes().own_node();
            let serve = async {
                while !listener.is_reachable().await {
                    sleep(RETRY_AFTER).await;
                    if let Ok(again) = self.bus.probes().listen(&self.id).await {
                        listener = again;
                    }
                }
                lock(&self.probe_state).reachable = Some((node, connection));
                self.bus.presence().send_heartbeat(self.heartbeat()).await;
                loop {
                    let notice = listener.next_notice().await;
                    lock(&self.probe_state).gone = notice.gone;
                    if let Some(id) = notice.roll_call {
                        self.answer_roll_call(id).await;
                    }
                }
            };
            tokio::select! {
                () = reconnected => {}
                () = serve => {}
            }
        }
    }

    async fn answer_roll_call(&self, id: String) {
        let leases: Vec<u64> = lock(&self.leases).values().map(|delivery| delivery.raw.sequence).collect();
        if leases.len() <= MAX_LISTED_LEASES {
            let roll_call = Some(RollCallAnswer { id, leases });
            self.bus.presence().send_heartbeat(Heartbeat { roll_call, ..self.heartbeat() }).await;
        }
    }

    /// The node through which this replica can be probed, if that has been seen to work on the present connection.
    /// A node that is stopping closes the connections of living replicas, so through that there is no offer.
    pub fn probe_offer(&self) -> Option<BrokerNode> {
        let (node, connection) = lock(&self.probe_state).reachable.clone()?;
        let link = self.bus.link();
        (connection == link.since && !link.is_lame_duck).then_some(node)
    }

    /// Whether a leader has handed on the messages of another replica of this identity since its last heartbeat.
    pub fn is_gone(&self, peer: &ReplicaStatus) -> bool {
        lock(&self.probe_state).gone.get(&peer.heartbeat.replica).is_some_and(|last| peer.signed_at <= *last)
    }
}

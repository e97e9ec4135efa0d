//! The state that all the tasks and messages of one replica share.

use std::sync::Arc;

use super::isolation::IsolationLock;
use super::job::{Handlers, Resources};
use super::operations::OperationService;
use super::payloads::Loader;
use crate::bus::{Bus, Monitor};
use crate::contract::Catalog;
use crate::protocol::Timestamp;
use crate::replica::Replica;
use crate::spec::{self, Interface};
use crate::text::Secrets;

/// One replica of an agent, of any kind.
///
/// `serve` builds the host once the replica has connected and a leader has set the broker up. Until the replica has
/// drained, it then calls `handle_task` for each delivered task and `handle_message` for each delivered message, many
/// at a time. Each call returns the `AckAction` that says whether the delivery leaves the inbox or is handed back.
///
/// A task goes through these calls, in this order:
///
/// 1. `handle_task` verifies the frame.
/// 2. `process_task` calls `await_turn`, which waits until no other replica holds the attempt. An attempt that has a
///    result already is only acknowledged.
/// 3. `prepare_and_run` takes the isolation lock, loads the payloads and records the start.
/// 4. `run_handler` checks the input against its contract, runs the handler under the watchdog, and checks the output.
///    If the handler is suspended, its result says so, and the leader sends a new attempt when it can go on.
/// 5. `process_task` stores the result. The task is acknowledged only after that, so a crash at any point loses
///    nothing. An attempt that was interrupted has no result, and is handed back.
pub(super) struct Host {
    pub replica: Arc<Replica>,
    pub bus: Bus,
    /// The heartbeats of this agent's replicas.
    pub peers: Monitor,
    pub agent: spec::Agent,
    pub interface: Interface,
    pub catalog: Catalog,
    pub resources: Arc<Resources>,
    pub handlers: Handlers,
    /// What must not appear in the logs and errors of tasks.
    pub secrets: Secrets,
    pub loader: Loader,
    pub isolation: IsolationLock,
    pub operations: OperationService,
}

impl Host {
    /// Whether another replica lists this attempt or message in its heartbeats, and is not known to be gone.
    pub fn is_held_elsewhere(&self, key: &str) -> bool {
        self.peers.any_status(self.bus.identity(), |peer| {
            peer.heartbeat.replica != self.replica.id
                && peer.heartbeat.held.contains(key)
                && !self.replica.is_gone(peer)
        })
    }

    /// Whether another replica has fallen silent, and may have taken a task of this time after its last heartbeat.
    pub fn has_peer_silent_since(&self, time: Timestamp) -> bool {
        let two_heartbeats = self.bus.limits.heartbeat.0 * 2;
        self.peers.any_status(self.bus.identity(), |peer| {
            peer.silence() > two_heartbeats && time < peer.signed_at + two_heartbeats && !self.replica.is_gone(peer)
        })
    }
}

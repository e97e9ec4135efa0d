//! The agent's side of workflows in code: a handler's calls, sleeps, waits and questions, and its suspension.
//!
//! The leader carries out each operation and logs it. A replica has only a copy of the task's journal, from which it
//! answers a handler that has started again from its top.
//!
//! | File | Holds |
//! |---|---|
//! | `state` | `Operations`, which a handler and its host share. Read this first. |
//! | `asked` | the checks and the digests of what a handler asks for |
//! | `matching` | which recorded operation a request stands for, and which requests are new |
//! | `relay` | the frames to and from the leader |
//! | `wakers` | how a Rust handler is found to be idle |
//! | `idle` | the permit, the timeout and the suspension of an idle handler |
//! | `results` | the migration of a stored result |
//! | `reported` | the chunks and the usage that a replay must not report again |

mod asked;
mod idle;
mod matching;
mod relay;
mod reported;
mod results;
mod state;
#[cfg(test)]
mod tests;
mod wakers;

use std::sync::Arc;

use tokio::sync::watch;

pub(crate) use self::asked::{Asked, duration_ms, invalid, milliseconds};
use self::idle::IdlePlaces;
pub(crate) use self::matching::Ticket;
use self::relay::Relay;
pub(crate) use self::reported::Reported;
pub(super) use self::results::read_as;
pub(crate) use self::results::unreadable_result;
pub(crate) use self::state::Operations;
use crate::protocol::{Address, Outcome};
use crate::replica::{Permit, Replica};

/// What the jobs of one replica share to have their operations carried out.
pub(super) struct OperationService {
    relay: Relay,
    places: IdlePlaces,
}

impl OperationService {
    pub fn new(concurrency: usize) -> Self {
        Self { relay: Relay::default(), places: IdlePlaces::new(concurrency) }
    }

    /// Serves one attempt while its handler runs. Returns only if the handler is to be suspended, with the result that
    /// says so. `waiting` is the count that pauses the handler's timeout.
    pub async fn serve(
        &self,
        replica: &Replica,
        address: &Address,
        operations: &Arc<Operations>,
        permit: &mut Permit,
        waiting: &watch::Sender<u32>,
    ) -> Outcome {
        // Most handlers never get past this line, and the box keeps the rest out of their futures.
        operations.outgoing.notified().await;
        Box::pin(async {
            tokio::select! {
                biased;
                never = self.relay.serve(replica, address, operations) => match never {},
                outcome = self.places.follow(replica, operations, permit, waiting) => outcome,
            }
        })
        .await
    }
}

//! The effects that take a ticket for a key, check where it stands, and remove it.

use std::sync::Arc;

use super::Reporter;
use crate::bus::{TicketHolder, retry_forever};
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::KeyTicket;
use crate::run::{Input, KeyInput, Run};

/// Performs one effect on one of a run's requests for a key.
pub(super) struct KeyDriver {
    leader: Arc<Leader>,
    reporter: Reporter,
    holder: TicketHolder,
    /// The request's ticket. While it has none, this has the sequence of the one that was lost, or 0.
    ticket: KeyTicket,
    seed: String,
}

impl KeyDriver {
    pub fn new(leader: Arc<Leader>, run: &Run, number: usize, reporter: Reporter) -> Self {
        let (start, request) = (&run.start, run.key_request(number));
        let holder = TicketHolder {
            root_id: start.root_id.clone(),
            run_id: start.run_id.clone(),
            request: number,
            target: request.target.clone(),
        };
        let sequence = request.sequence.or(request.lost).unwrap_or(0);
        let ticket = KeyTicket { key: request.key.digest.clone(), sequence };
        Self { leader, reporter, holder, ticket, seed: start.seed.clone() }
    }

    pub async fn queue_and_report(self) {
        let KeyTicket { key, sequence: lost } = &self.ticket;
        self.report("join the queue of a key", || async {
            let ticket = self.leader.bus.key_queues().join_for_run(key, &self.holder, &self.seed, *lost).await?;
            Ok(KeyInput::Queued { request: self.holder.request, sequence: ticket.sequence })
        })
        .await;
    }

    pub async fn check_and_report(self) {
        self.report("read the queue of a key", || self.leader.check_ticket(&self.holder, &self.ticket)).await;
    }

    pub async fn leave_and_report(self, timed_out: Vec<(String, String)>) {
        self.leader.wait_until_released(&timed_out).await;
        self.report("free a key", || async {
            self.leader.leave_queue(&self.holder.target, &self.ticket, &self.holder.run_id).await?;
            Ok(KeyInput::Left { request: self.holder.request })
        })
        .await;
    }

    /// Keeps trying even after an error that is not retryable, because other runs may wait for the key.
    async fn report<F: Future<Output = Result<KeyInput>>>(&self, what: &str, call: impl Fn() -> F) {
        loop {
            match retry_forever(what, &call).await {
                Ok(input) => return self.reporter.report(Input::Key(input)),
                Err(error) => tracing::error!("{error}"),
            }
            tokio::time::sleep(self.leader.bus.limits.lease.0).await;
        }
    }
}

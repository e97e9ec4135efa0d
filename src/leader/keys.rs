//! Turns at keys: who is at the front of a key's queue, and telling a run when it gets there.
//!
//! The first `max` tickets of a queue are its front. Tickets join only at the end, so one that is at the front stays
//! there until it leaves, and no lock is needed. A run looks once, after it has logged its ticket. From then on,
//! whoever removes a ticket tells the runs that this has moved to the front.

use super::Leader;
use super::submission::Submission;
use crate::bus::{ControlNotice, Log, StoredTicket, TicketHolder, retry_forever};
use crate::error::Result;
use crate::protocol::{KeyNotice, KeyTicket};
use crate::run::{KeyInput, Run, Standing, TicketUse};
use crate::spec::WhenFull;

/// A ticket at the front of its queue, and what its run must be told.
#[derive(PartialEq)]
pub(super) struct AtFront {
    pub stored: StoredTicket,
    pub notice: KeyNotice,
}

impl AtFront {
    /// A ticket whose target no longer has `per_key` is at the front wherever it is.
    pub fn granted(stored: StoredTicket) -> Self {
        let notice = KeyNotice { request: stored.holder.request, sequence: stored.ticket.sequence, replaced_by: None };
        Self { stored, notice }
    }
}

impl Leader {
    /// The front of a key's queue, under this leader's manifest. With `replace`, a ticket there must give way if enough
    /// tickets of other runs are behind it to fill the front.
    pub(super) async fn front_of(&self, target: &str, key: &str) -> Result<Vec<AtFront>> {
        let per_key = self.project.system.per_key(target);
        let max = per_key.map_or(1, |per_key| per_key.max);
        let replaces = per_key.is_some_and(|per_key| per_key.when_full == WhenFull::Replace);
        let first = self.bus.key_queues().first(key, if replaces { max * 2 } else { max }).await?;
        let at_front = |(index, stored): (usize, &StoredTicket)| {
            let mut others = first[index..].iter().filter(|later| later.holder.root_id != stored.holder.root_id);
            let mut entry = AtFront::granted(stored.clone());
            entry.notice.replaced_by = others.nth(max - 1).map(|later| later.holder.root_id.clone());
            entry
        };
        Ok(first.iter().enumerate().take(max).map(at_front).collect())
    }

    pub(super) async fn tell(&self, AtFront { stored, notice }: &AtFront) -> Result<()> {
        let TicketHolder { root_id, run_id, .. } = &stored.holder;
        self.send_or_store_notice(root_id, run_id, ControlNotice::Key(notice.clone())).await
    }

    /// Finds where a run's ticket stands, and tells the runs that it replaces.
    pub(super) async fn check_ticket(&self, holder: &TicketHolder, ticket: &KeyTicket) -> Result<KeyInput> {
        let checked = |standing| KeyInput::Checked { request: holder.request, sequence: ticket.sequence, standing };
        let when_full = self.project.system.per_key(&holder.target).map(|per_key| per_key.when_full);
        loop {
            let front = self.front_of(&holder.target, &ticket.key).await?;
            let is_own = |entry: &&AtFront| entry.stored.ticket == *ticket && entry.stored.holder == *holder;
            if let Some(own) = front.iter().find(is_own) {
                return Ok(KeyInput::Notice(own.notice.clone()));
            }
            let Some(own) = self.bus.key_queues().get(ticket, &holder.run_id).await? else {
                return Ok(checked(Standing::Missing));
            };
            match when_full {
                None => return Ok(KeyInput::Notice(AtFront::granted(own).notice)),
                Some(WhenFull::Reject) => match front.first() {
                    Some(first) if !self.remove_a_stray(&front).await? => {
                        return Ok(checked(Standing::Refused { held_by: first.stored.holder.run_id.clone() }));
                    }
                    _ => {}
                },
                Some(WhenFull::Queue | WhenFull::Replace) => {
                    for replaced in front.iter().filter(|entry| entry.notice.replaced_by.is_some()) {
                        self.tell(replaced).await?;
                    }
                    return Ok(checked(Standing::Behind));
                }
            }
        }
    }

    /// A client may see a run end before its ticket has left, and that ticket must not refuse the client's next run.
    /// Returns whether a ticket was removed.
    async fn remove_a_stray(&self, front: &[AtFront]) -> Result<bool> {
        for AtFront { stored, .. } in front {
            let StoredTicket { ticket, holder, .. } = stored;
            let run = match Log::read(&self.bus, &holder.root_id, &holder.run_id).await {
                Err(error) if error.is_retryable() => return Err(error),
                read => read.ok().and_then(|(_, run)| run),
            };
            if run.is_some_and(|run| self.use_of(&run, stored) == TicketUse::Stray) {
                self.leave_queue(&holder.target, ticket, &holder.run_id).await?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What a run's log says about a ticket. One that is done with stays while a handler that has timed out goes on.
    pub(super) fn use_of(&self, run: &Run, StoredTicket { ticket, holder, .. }: &StoredTicket) -> TicketUse {
        let is_at_work =
            |(agent, attempt): &(String, String)| self.fleet.any(agent, |replica| replica.held.contains(attempt));
        match run.use_of(ticket, holder.request) {
            TicketUse::Stray if run.timed_out_attempts(None).iter().any(is_at_work) => TicketUse::Unsettled,
            found => found,
        }
    }

    /// Removes a run's ticket, and tells the runs for which that changes something. If the ticket is gone already, an
    /// earlier try may have stopped half way, so the whole front is told.
    pub(super) async fn leave_queue(&self, target: &str, ticket: &KeyTicket, run_id: &str) -> Result<()> {
        let mut before = Vec::new();
        if let Some(stored) = self.bus.key_queues().get(ticket, run_id).await? {
            before = self.front_of(target, &ticket.key).await?;
            self.bus.key_queues().remove(&stored).await?;
        }
        for entry in self.front_of(target, &ticket.key).await?.iter().filter(|entry| !before.contains(entry)) {
            self.tell(entry).await?;
        }
        Ok(())
    }

    /// The ticket with which a new run starts, if its submit has taken one.
    ///
    /// The sweep removes a ticket that has no TASK after two leases, and may be about to. So a ticket counts only if
    /// its TASK was stored within one lease. Otherwise the run takes a new one.
    pub(super) async fn usable_ticket(&self, submission: &Submission) -> Result<Option<KeyTicket>> {
        let Some(ticket) = submission.ticket() else { return Ok(None) };
        let holder = TicketHolder::of_submit(&submission.frame.address.task, submission.target());
        let queues = self.bus.key_queues();
        let is_in_time = |stored: StoredTicket| submission.stored_at() <= stored.stored_at + self.bus.limits.lease.0;
        retry_forever("read the queue of a key", || async {
            if queues.get(ticket, &holder.run_id).await?.is_some_and(is_in_time) {
                return Ok(Some(ticket.clone()));
            }
            let replacement = queues.join_again(ticket, &holder).await?;
            self.leave_queue(&holder.target, ticket, &holder.run_id).await?;
            Ok(Some(replacement))
        })
        .await
    }
}

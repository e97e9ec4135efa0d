//! The job that frees a key which no run will free: the ticket of a client that died before it sent its TASK, of a
//! request that was submitted twice, or of a run that ended just as it took the ticket. It also tells a run whose turn
//! has come without a ticket leaving, because a deploy has raised `max` or removed `per_key`.

use std::collections::{HashMap, HashSet};

use tokio::time::{Instant, sleep};

use crate::bus::{Log, StoredTicket, TicketHolder};
use crate::error::Result;
use crate::leader::Leader;
use crate::leader::keys::AtFront;
use crate::protocol::Timestamp;
use crate::run::{Run, TicketUse};

/// How many tickets a round judges, which bounds the fronts that it keeps in memory.
const MAX_PER_ROUND: usize = 2000;

/// One walk through all the tickets. It goes on as new ones come.
struct Pass {
    began_at: Instant,
    /// After a reconnect, the same sequence may mean another ticket.
    restored_at: Option<Timestamp>,
    next: u64,
    /// The tickets that could not be judged yet.
    unsettled: Vec<StoredTicket>,
}

impl Pass {
    fn begin(leader: &Leader) -> Self {
        Self { began_at: Instant::now(), restored_at: leader.bus.link().restored_at, next: 0, unsettled: Vec::new() }
    }
}

/// What one round has read, all of it after the tickets that it judges.
struct Round<'a> {
    leader: &'a Leader,
    /// The latest run that was read. The tickets of a list's items follow each other.
    run: Option<Run>,
    /// The ids of the runs whose TASKs no leader has taken yet.
    submitted: Option<HashSet<String>>,
    fronts: HashMap<String, Vec<AtFront>>,
}

pub(super) async fn run(leader: &Leader) {
    let lease = leader.bus.limits.lease.0;
    let mut pass = Pass::begin(leader);
    loop {
        if pass.restored_at != leader.bus.link().restored_at || pass.began_at.elapsed() > lease * 120 {
            pass = Pass::begin(leader);
        }
        if let Err(error) = run_round(leader, &mut pass).await {
            tracing::debug!("cannot sweep the keys now: {}", error.message());
        }
        sleep(lease).await;
    }
}

async fn run_round(leader: &Leader, pass: &mut Pass) -> Result<()> {
    let old_enough = |stored: &StoredTicket| Timestamp::now().since(stored.stored_at) >= leader.bus.limits.lease.0 * 2;
    let enough = pass.unsettled.len() + MAX_PER_ROUND;
    while pass.unsettled.len() < enough
        && let Some(stored) = leader.bus.key_queues().next_from(pass.next).await?.filter(old_enough)
    {
        pass.next = stored.ticket.sequence + 1;
        pass.unsettled.push(stored);
    }
    let mut round = Round { leader, run: None, submitted: None, fronts: HashMap::new() };
    let mut still_unsettled = Vec::new();
    for stored in &pass.unsettled {
        match round.settle(stored).await {
            Ok(true) => {}
            Ok(false) => still_unsettled.push(stored.clone()),
            Err(error) if error.is_retryable() => return Err(error),
            // A run whose log this leader cannot read keeps its key.
            Err(error) => tracing::debug!("cannot judge a ticket: {}", error.message()),
        }
    }
    pass.unsettled = still_unsettled;
    Ok(())
}

impl Round<'_> {
    /// Returns false if the ticket must be looked at again.
    async fn settle(&mut self, stored: &StoredTicket) -> Result<bool> {
        let StoredTicket { ticket, holder, .. } = stored;
        match self.use_of(stored).await? {
            TicketUse::Unsettled => return Ok(false),
            TicketUse::Stray => self.leader.leave_queue(&holder.target, ticket, &holder.run_id).await?,
            TicketUse::Used => self.tell_if_at_front(stored).await?,
        }
        Ok(true)
    }

    async fn use_of(&mut self, stored: &StoredTicket) -> Result<TicketUse> {
        let TicketHolder { root_id, run_id, .. } = &stored.holder;
        // A TASK leaves the inbox only once its run has a log. So it is gone for good only if the log is still empty
        // after the inbox has been read.
        for has_read_inbox in [false, true] {
            if self.run.as_ref().is_none_or(|run| run.start.run_id != *run_id) {
                self.run = Log::read(&self.leader.bus, root_id, run_id).await?.1;
            }
            if let Some(run) = &self.run {
                return Ok(self.leader.use_of(run, stored));
            }
            if !has_read_inbox && self.is_submitted(run_id).await? {
                return Ok(TicketUse::Unsettled);
            }
        }
        Ok(TicketUse::Stray)
    }

    /// Whether the run's TASK is in the leader's inbox. The index nearly always says where, which saves a search.
    async fn is_submitted(&mut self, run_id: &str) -> Result<bool> {
        let bus = &self.leader.bus;
        if let Some(message) = bus.index().get(run_id, run_id).await?.and_then(|record| record.message)
            && bus.inboxes().get(message).await?.is_some()
        {
            return Ok(true);
        }
        if self.submitted.is_none() {
            self.submitted = Some(bus.inboxes().submitted_runs().await?);
        }
        Ok(self.submitted.as_ref().is_some_and(|submitted| submitted.contains(run_id)))
    }

    async fn tell_if_at_front(&mut self, stored: &StoredTicket) -> Result<()> {
        let leader = self.leader;
        let StoredTicket { ticket, holder, .. } = stored;
        let unlimited = AtFront::granted(stored.clone());
        let entry = if leader.project.system.per_key(&holder.target).is_none() {
            Some(&unlimited)
        } else {
            if !self.fronts.contains_key(&ticket.key) {
                self.fronts.insert(ticket.key.clone(), leader.front_of(&holder.target, &ticket.key).await?);
            }
            self.fronts[&ticket.key].iter().find(|entry| entry.stored == *stored)
        };
        match entry.filter(|entry| self.run.as_ref().is_some_and(|run| run.heeds(&entry.notice))) {
            Some(entry) => leader.tell(entry).await,
            None => Ok(()),
        }
    }
}

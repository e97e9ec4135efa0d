//! A client's part in keys: taking a run's place in the queue as it is submitted, and finding who has a key.

use std::collections::HashMap;

use tokio::time::Instant;

use super::Client;
use crate::bus::TicketHolder;
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Address, Body, TaskBody, new_id};
use crate::run::Suspended;
use crate::spec::Key;

/// How many different keys of one report have their holders looked up.
const MAX_KEYS_LOOKED_UP: usize = 100;

impl Client {
    /// Takes a ticket for the run, and then sends its TASK. So the order of a key's runs is that of their submits,
    /// whichever leader takes each, and whenever.
    pub(super) async fn send_with_ticket(
        &self,
        key: &Key,
        lane: &Lane,
        address: &Address,
        mut task: TaskBody,
        trace: Option<&str>,
    ) -> Result<u64> {
        let queues = self.bus.key_queues();
        let holder = TicketHolder::of_submit(&address.task, task.target.as_deref().unwrap_or_default());
        // A ticket whose TASK is never sent holds up its key until a leader sweeps it, so what can fail comes first.
        self.check_trust().await?;
        self.through_short_outage(|| self.bus.inboxes().prepare_task(lane, address, &task)).await?;
        let began_at = Instant::now();
        let occasion = new_id();
        let join = || async {
            match queues.join(&key.digest, &holder, &occasion).await {
                // No leader that knows keys has started yet. The run joins the queue when one takes it.
                Err(error) if error.kind() == ErrorKind::Broker && matches!(queues.exist().await, Ok(false)) => {
                    Ok(None)
                }
                joined => joined.map(Some),
            }
        };
        let ticket = self.through_short_outage(join).await?;
        task.ticket.clone_from(&ticket);
        let message = self.send(lane, address, Body::Task(Box::new(task)), trace).await?;
        // The leader does not use a ticket that is a lease older than its TASK. Taking the replacement here keeps this
        // run ahead of the caller's next.
        if let Some(ticket) = ticket.filter(|_| began_at.elapsed() > self.bus.limits.lease.0)
            && let Err(error) = self.through_short_outage(|| queues.join_again(&ticket, &holder)).await
        {
            tracing::warn!("the run is queued, but a later run of its key may pass it: {}", error.message());
        }
        Ok(message)
    }

    /// Fills in `held_by` for the waits for a key.
    pub(super) async fn name_holders(&self, suspended: &mut [Suspended]) -> Result<()> {
        let mut holders = HashMap::<String, Vec<String>>::new();
        for entry in suspended {
            let Some((target, key)) = &entry.queue else { continue };
            if !holders.contains_key(key) && holders.len() < MAX_KEYS_LOOKED_UP {
                let max = self.project.system.per_key(target).map_or(1, |per_key| per_key.max);
                let front = self.bus.key_queues().first(key, max).await?;
                let mut ids: Vec<String> = front.into_iter().map(|stored| stored.holder.run_id).collect();
                ids.dedup();
                holders.insert(key.clone(), ids);
            }
            entry.held_by = holders.get(key).cloned().unwrap_or_default();
            // The run is at the front already, and no leader has told it yet.
            if entry.step.is_none() && entry.held_by.contains(&entry.run_id) {
                entry.held_by.clear();
            }
        }
        Ok(())
    }
}

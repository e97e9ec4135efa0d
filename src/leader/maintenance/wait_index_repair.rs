//! The job that checks the index of waits against the logs, and corrects it.
//!
//! Owners normally keep the index right themselves (see `leader::wait_index`). So the check runs only in these cases:
//!
//! - While a leader of the first release is alive, and once more after the last has gone. Such a leader opens and
//!   closes waits without updating the index.
//! - For each new [`StreamCopy`], because a broker that was killed forgets some removals.
//! - Once an hour, as a fallback.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::bus::{Bus, Log, StreamCopy};
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::{LEADER, Place, Timestamp};
use crate::run::Run;

const FALLBACK_INTERVAL: Duration = Duration::from_secs(3600);

/// How things stood when a check began.
struct Check {
    started_at: Instant,
    old_leader_active_at: Option<Timestamp>,
    /// `None` if the broker has not said.
    copy: Option<StreamCopy>,
}

impl Check {
    fn is_needed_after(&self, last: &Self) -> bool {
        self.old_leader_active_at > last.old_leader_active_at
            || (self.copy.is_some() && self.copy != last.copy)
            || last.started_at.elapsed() > FALLBACK_INTERVAL
    }
}

pub(super) async fn run(leader: &Leader) {
    let mut last_successful = None;
    loop {
        let check = Check {
            old_leader_active_at: old_leader_active_at(leader),
            copy: leader.bus.waits().copy_in_use().await.ok(),
            started_at: Instant::now(),
        };
        if last_successful.as_ref().is_none_or(|last| check.is_needed_after(last)) {
            let started_at = check.started_at;
            match repair(leader).await {
                Ok(()) => last_successful = Some(check),
                Err(error) => tracing::debug!("cannot mend the index of waits: {error}"),
            }
            // The job rests for as long as the check took, so that it works at most half of the time.
            sleep(started_at.elapsed()).await;
        }
        sleep(leader.bus.limits.heartbeat.0).await;
    }
}

async fn repair(leader: &Leader) -> Result<()> {
    add_missing_waits(leader).await?;
    remove_stale_waits(&leader.bus).await
}

/// The latest time at which a leader of the first release may have been working, if one has been seen.
fn old_leader_active_at(leader: &Leader) -> Option<Timestamp> {
    let latest = Cell::new(None);
    // The closure finds nothing, so that `find` visits every replica.
    leader.fleet.find(LEADER, |status| {
        if status.heartbeat.edition == 0 {
            // A replica that was killed may have gone on for a moment after its last heartbeat.
            let active_at = if status.is_alive(&leader.bus) {
                Timestamp::now()
            } else {
                status.signed_at + leader.bus.limits.dead_after.0 * 2
            };
            latest.set(latest.get().max(Some(active_at)));
        }
        None::<()>
    });
    latest.get()
}

/// Indexes the open waits of each root run that is marked for attention but not as indexed, and of its nested runs.
pub(super) async fn add_missing_waits(leader: &Leader) -> Result<()> {
    let bus = &leader.bus;
    let mut marks = bus.waits().needing_attention().await?;
    marks.retain(|mark| !mark.is_indexed);
    for mark in &marks {
        let mut to_visit = vec![(mark.root.clone(), Place::default())];
        while let Some((run_id, place)) = to_visit.pop() {
            let Some((mut log, run)) = read_or_skip(bus, &mark.root, &run_id).await? else { continue };
            for (task, child) in run.nested_runs().into_iter().rev() {
                to_visit.push((child, run.place_of_task(task, &place)));
            }
            let open: Vec<usize> = run.unanswered().collect();
            leader.write_waits(&run, &place, open.clone()).await?;
            // A wait may have been answered meanwhile, and its owner may have removed it before it was added here.
            if !open.is_empty()
                && !log.is_current().await?
                && let Some((_, run)) = read_or_skip(bus, &mark.root, &run_id).await?
            {
                let closed = open.into_iter().filter(|wait| !run.is_open(*wait)).collect();
                leader.write_waits(&run, &place, closed).await?;
            }
        }
        bus.waits().mark_as_indexed(mark).await?;
    }
    Ok(())
}

/// Removes the waits that are in the index, but are not open according to their run's log.
async fn remove_stale_waits(bus: &Bus) -> Result<()> {
    let mut waits_by_run = HashMap::<_, Vec<usize>>::new();
    let mut after = 0;
    loop {
        let page = bus.waits().list(after, 256).await?;
        let Some((last_sequence, _)) = page.last() else { break };
        after = *last_sequence;
        for wait in page.iter().filter_map(|(_, wait)| wait.as_ref()) {
            waits_by_run.entry((wait.root_id.clone(), wait.run_id.clone())).or_default().push(wait.number as usize);
        }
    }
    for ((root, run_id), waits) in waits_by_run {
        let run = match Log::read(bus, &root, &run_id).await {
            Ok((_, run)) => run,
            Err(error) if error.is_retryable() => return Err(error),
            Err(_) => continue,
        };
        for number in waits {
            if !run.as_ref().is_some_and(|run| run.is_open(number)) {
                bus.waits().remove(&root, &run_id, number).await?;
            }
        }
    }
    Ok(())
}

/// Returns `None` for a log that is empty or unreadable, so that one such log does not hold up the others.
async fn read_or_skip(bus: &Bus, root: &str, run: &str) -> Result<Option<(Log, Run)>> {
    match Log::read(bus, root, run).await {
        Ok((log, run)) => Ok(run.map(|run| (log, run))),
        Err(error) if error.is_retryable() => Err(error),
        Err(error) => {
            tracing::warn!("{}", error.message());
            Ok(None)
        }
    }
}

//! Deciding whether a run has ended so fully that it may be erased.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::bus::{Bus, IndexRecord, Log, Term};
use crate::error::{ErrorKind, Result};
use crate::protocol::{Labels, Timestamp};

pub(super) enum Verdict {
    Ended {
        nested: BTreeSet<String>,
        /// False if the run was erased before.
        is_stored: bool,
    },
    /// The run, or one that is nested in it, is still going.
    Unfinished,
    /// There is no such root run. It may just have expired.
    Unknown,
}

/// How far one run is from its end. A greater value is further from it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    /// It has no log, and no TASK that would begin one.
    Absent,
    Ended,
    /// Its log has ended, but its owner has yet to do the last writes.
    Ending,
    Unfinished,
}

/// A run's end is logged before its owner's last writes, and before its cancelled nested runs have stopped. This waits
/// for those, long enough for another leader to take over from one that has died.
pub(super) async fn await_end(bus: &Bus, root: &str) -> Result<Verdict> {
    let deadline = Instant::now() + bus.limits.lease.0 * 3;
    loop {
        let record = bus.index().get(root, root).await?;
        let records = bus.eraser().nested_records(root).await?;
        let nested = records.iter().map(|record| record.run_id.clone()).collect();
        if Log::find_tombstone(bus, root, root).await?.is_some() {
            return Ok(Verdict::Ended { nested, is_stored: record.is_some() });
        }
        let mut furthest = match progress_of(bus, root, root, record.as_ref()).await? {
            Progress::Unfinished => return Ok(Verdict::Unfinished),
            Progress::Absent if record.is_none() => return Ok(Verdict::Unknown),
            progress => progress,
        };
        for record in &records {
            furthest = furthest.max(progress_of(bus, root, &record.run_id, Some(record)).await?);
        }
        match furthest {
            Progress::Ending | Progress::Unfinished if Instant::now() < deadline => {
                sleep(Duration::from_millis(50)).await;
            }
            Progress::Unfinished => return Ok(Verdict::Unfinished),
            // A run that is still `Ending` has lost its index record, which nobody will write again.
            _ => return Ok(Verdict::Ended { nested, is_stored: true }),
        }
    }
}

async fn progress_of(bus: &Bus, root: &str, run: &str, record: Option<&IndexRecord>) -> Result<Progress> {
    if record.is_some_and(|record| record.status.is_finished()) {
        return Ok(Progress::Ended);
    }
    match (Log::read(bus, root, run).await, record) {
        (Ok((_, Some(run))), _) if run.finished.is_some() => Ok(Progress::Ending),
        (Ok((_, None)), None) => Ok(Progress::Absent),
        (Ok((_, None)), Some(record)) if was_refused(bus, record).await? => Ok(Progress::Absent),
        (Err(error), _) if error.kind() != ErrorKind::Unreadable => Err(error),
        _ => Ok(Progress::Unfinished),
    }
}

/// Whether the index lists a run as pending, although its TASK is gone and has started no log.
pub(in crate::leader) async fn was_refused(bus: &Bus, record: &IndexRecord) -> Result<bool> {
    let Some(message) = record.message else { return Ok(false) };
    let IndexRecord { root_id, run_id, .. } = record;
    Ok(bus.inboxes().get(message).await?.is_none()
        && matches!(Log::read(bus, root_id, run_id).await, Ok((_, None)))
        && bus.index().get(root_id, run_id).await?.as_ref() == Some(record))
}

/// Whether the index has a run of the session that `counts`.
pub(in crate::leader) async fn has_run_in_session(
    bus: &Bus,
    session: &str,
    counts: impl Fn(&IndexRecord) -> bool,
) -> Result<bool> {
    const PAGE: usize = 16;
    let is_wanted = |record: &IndexRecord| record.session.as_deref() == Some(session) && counts(record);
    // The record of an earlier release does not name its session.
    let may_be_wanted = |run: &IndexRecord| is_wanted(run) || (run.lacks_details() && counts(run));
    if bus.postings().are_complete().await? {
        let term = Term::all(Some(session), &Labels::new()).remove(0);
        let mut postings = bus.postings().read(term, None, Timestamp::default()).await?;
        while let Some(runs) = postings.next(PAGE).await? {
            if runs.iter().any(|(_, run)| may_be_wanted(run)) {
                return Ok(true);
            }
        }
        return Ok(false);
    }
    let mut before = None;
    loop {
        let runs = bus.index().list(before, Timestamp::default(), PAGE, may_be_wanted).await?;
        let Some((last, _)) = runs.last() else { return Ok(false) };
        before = Some(*last);
        for (_, mut run) in runs {
            bus.index().add_details(&mut run).await?;
            if is_wanted(&run) {
                return Ok(true);
            }
        }
    }
}

//! The leader's background jobs: the work that no message would ever start. Each file is one job.
//!
//! | Job | Does |
//! |---|---|
//! | [`alarms`] | wakes parked and queued runs when their alarms are due |
//! | [`takeover`] | hands on the work of a replica that has died |
//! | [`key_sweep`] | frees the keys that no run will free |
//! | [`schedules`] | starts the runs of schedules |
//! | [`retention`] | removes finished runs, tombstones and sessions that have grown old |
//! | [`provision`] | keeps the broker's streams and consumers in place |
//! | [`wait_index_repair`] | makes the index of waits agree with the logs |
//! | [`posting_repair`] | makes the postings of sessions and labels agree with the index |
//!
//! To add a job, give it a file with a `pub(super) async fn run(leader)`, and add it to [`run_jobs`] and to the table
//! above. A job follows three rules:
//!
//! - It loops forever. After an error, it logs the error and tries again in its next round.
//! - Each of its steps is safe to repeat, because every leader replica runs every job. A job with much to do can
//!   divide it with a [`share`].
//! - It is safe to stop at any await, because it is dropped when the replica stops.

mod alarms;
mod key_sweep;
mod posting_repair;
pub(super) mod provision;
pub(super) mod retention;
pub(super) mod schedules;
mod share;
mod takeover;
mod wait_index_repair;

use std::sync::Arc;

use super::Leader;

/// Runs all the jobs. It never returns.
pub(super) async fn run_jobs(leader: &Arc<Leader>) {
    tokio::join!(
        alarms::run(leader),
        takeover::run(leader),
        key_sweep::run(leader),
        retention::run(leader),
        provision::run(leader),
        wait_index_repair::run(leader),
        schedules::run(leader),
        posting_repair::run(leader)
    );
}

/// Does the parts of the jobs that should come before the replica takes its first message. Above all it learns the
/// backlog of each queue, so that new runs do not overtake those. Errors are ignored, since the jobs repeat this work.
pub(super) async fn run_startup_checks(leader: &Arc<Leader>) {
    let _ = tokio::join!(
        provision::sync_lanes(leader),
        wait_index_repair::add_missing_waits(leader),
        posting_repair::notice_rollback(&leader.bus)
    );
}

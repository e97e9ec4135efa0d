//! The job that removes what has grown old. This file has its rounds, and each of these has one part of them:
//!
//! - `runs` removes finished runs after `limits.retention`. Each leader has its share of them.
//! - `forgotten` removes the tombstones of forgotten runs after the same time.
//! - `sessions` removes sessions after `limits.session_retention`.
//!
//! The records of replays go after `limits.retention` too.

mod forgotten;
mod runs;
mod sessions;

use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::forgotten::{erase_revived_records, remove_old_tombstones, settle_receipts};
use self::runs::RunExpiry;
use self::sessions::{SessionCursor, remove_old_sessions};
use super::share::Share;
use crate::bus::Bus;
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::Timestamp;

/// Where many runs expire, they are removed at least this often, so that the broker gets no long bursts of deletes.
const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const BUSY_RUNS: usize = 200;

/// A time by the broker's clock, and the moment at which this process learned it.
#[derive(Clone, Copy)]
struct ClockReading {
    time: Timestamp,
    read_at: Instant,
}

pub(super) async fn run(leader: &Leader) {
    let limits = &leader.bus.limits;
    let shortest = limits.session_retention.map_or(limits.retention.0, |age| age.0.min(limits.retention.0));
    let interval = (shortest / 2).clamp(Duration::from_millis(100), Duration::from_secs(60));
    tokio::join!(expire_runs(leader, interval), expire_the_rest(leader, interval));
}

async fn expire_runs(leader: &Leader, interval: Duration) {
    let mut expiry = RunExpiry::new(&leader.bus, interval);
    let mut last_reading = None;
    let mut pause = interval.min(BUSY_INTERVAL);
    loop {
        sleep(pause).await;
        let began = Instant::now();
        let connection = leader.bus.link().since;
        let round = async {
            let now = read_broker_clock(leader, &mut last_reading).await?;
            expiry.remove_old_runs(now, || Share::of(leader)).await
        };
        pause = match round.await {
            Ok(BUSY_RUNS..) => interval.min(BUSY_INTERVAL).saturating_sub(began.elapsed()),
            Ok(_) => interval,
            Err(error) => {
                tracing::warn!("cannot expire old runs now: {}", error.message());
                // A round that a lost connection has ended may have left a backlog, and the next one can succeed.
                if leader.bus.link().since == connection { interval } else { interval.min(BUSY_INTERVAL) }
            }
        };
    }
}

async fn expire_the_rest(leader: &Leader, interval: Duration) {
    let bus = &leader.bus;
    let mut last_reading = None;
    let mut cursor = SessionCursor::default();
    let mut checked_copy = None;
    loop {
        sleep(interval).await;
        let round = async {
            let now = read_broker_clock(leader, &mut last_reading).await?;
            remove_old_tombstones(bus, now).await?;
            erase_revived_records(bus, &mut checked_copy).await?;
            bus.replays().remove_old(|changed_at| changed_at + bus.limits.retention.0 <= now).await?;
            remove_old_sessions(bus, &mut cursor, now).await?;
            settle_receipts(bus, now).await
        };
        if let Err(error) = round.await {
            tracing::warn!("cannot expire old sessions, replays and tombstones now: {}", error.message());
        }
    }
}

/// How long after a run's index record a message still counts as that run's. An attempt that was cancelled may store
/// its log then. It is shorter than the retention, before which no new run can have the id.
pub(in crate::leader) fn grace(bus: &Bus) -> Duration {
    (bus.limits.retention.0 / 4).min(Duration::from_secs(2))
}

/// How long a process that is slow, or that has lost its lease, may take to finish a write for a run.
fn late_write_delay(bus: &Bus) -> Duration {
    bus.limits.lease.0 * 12
}

/// The broker's clock has dated the runs, so their age must be measured by it too. Reading that clock takes a write,
/// which a full store refuses just when removing runs matters most. In that case this counts on from the last time that
/// the broker gave.
async fn read_broker_clock(leader: &Leader, last_reading: &mut Option<ClockReading>) -> Result<Timestamp> {
    let reading = match (leader.replica.broker_time().await, *last_reading) {
        (Ok(time), _) => ClockReading { time, read_at: Instant::now() },
        (Err(_), Some(reading)) => reading,
        (Err(_), None) => ClockReading { time: leader.bus.index().last_written_at().await?, read_at: Instant::now() },
    };
    *last_reading = Some(reading);
    Ok(reading.time + reading.read_at.elapsed())
}

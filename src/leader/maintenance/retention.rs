//! The job that removes finished runs once they are older than `limits.retention`.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::bus::{Bus, IndexRecord, Log};
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::Timestamp;

/// A time by the broker's clock, and the moment at which this process learned it.
#[derive(Clone, Copy)]
struct ClockReading {
    time: Timestamp,
    read_at: Instant,
}

pub(super) async fn run(leader: &Leader) {
    let retention = leader.bus.limits.retention.0;
    let mut last_reading = None;
    loop {
        sleep((retention / 2).clamp(Duration::from_millis(100), Duration::from_secs(60))).await;
        let round = async {
            let now = read_broker_clock(leader, &mut last_reading).await?;
            remove_older_than(&leader.bus, retention, now).await
        };
        if let Err(error) = round.await {
            tracing::warn!("cannot expire old runs now: {}", error.message());
        }
    }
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

/// The index is in the order of last change, so this stops at the first record that is too young.
async fn remove_older_than(bus: &Bus, retention: Duration, now: Timestamp) -> Result<()> {
    let mut from = 0;
    while let Some((raw, record)) = bus.index().next_from(from).await?
        && raw.time + retention <= now
    {
        from = raw.sequence + 1;
        if let Some(record) = record
            && (record.status.is_finished() || was_refused(bus, &record).await?)
        {
            bus.index().remove_run(&record.root_id).await?;
        }
    }
    Ok(())
}

/// Whether the index lists a run as pending, although its TASK is gone and has started no log.
pub(super) async fn was_refused(bus: &Bus, record: &IndexRecord) -> Result<bool> {
    let Some(message) = record.message else { return Ok(false) };
    let root = &record.root_id;
    Ok(bus.inboxes().get(message).await?.is_none()
        && matches!(Log::read(bus, root, root).await, Ok((_, None)))
        && bus.index().get(root, root).await?.as_ref() == Some(record))
}

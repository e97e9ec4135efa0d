//! Removing the sessions that have been idle for `limits.session_retention`.

use std::collections::HashSet;

use crate::bus::{Bus, IndexRecord};
use crate::error::Result;
use crate::leader::forget::has_run_in_session;
use crate::protocol::Timestamp;

/// How far this replica has come with the entries of sessions. The old entries of a session that is still in use stay
/// at the start of their stream, and would otherwise be read in every round.
#[derive(Default)]
pub(super) struct SessionCursor {
    next: u64,
    /// The connection's `restored_at` when `next` was set. After a reconnect, the sequence may mean another message.
    restored_at: Option<Timestamp>,
    /// The sessions whose last entry is old, but which had a recent or unfinished run when they were last looked at.
    unchanged: HashSet<String>,
}

/// A session whose runs have all failed has no entry by which it could be found, but may have their turns. Nothing
/// refers to those once its last run has expired. Several of its runs may be on their way out at once.
pub(super) async fn remove_session_without_entries(bus: &Bus, expiring: &IndexRecord, now: Timestamp) -> Result<()> {
    let stays = |run: &IndexRecord| run.run_id != expiring.run_id && !run.has_expired(bus.limits.retention.0, now);
    if let Some(session) = &expiring.session
        && bus.limits.session_retention.is_some()
        && bus.sessions().has_only_chunks(session).await?
        && !has_run_in_session(bus, session, stays).await?
    {
        bus.sessions().erase(session).await?;
    }
    Ok(())
}

/// Removes the sessions that have had no entry, and no run that was going, for `limits.session_retention`.
pub(super) async fn remove_old_sessions(bus: &Bus, cursor: &mut SessionCursor, now: Timestamp) -> Result<()> {
    let Some(retention) = bus.limits.session_retention else { return Ok(()) };
    let is_old = |time: Timestamp| time + retention.0 <= now;
    let restored_at = bus.link().restored_at;
    if cursor.restored_at != restored_at {
        *cursor = SessionCursor { restored_at, ..SessionCursor::default() };
    }
    while let Some((session, entry)) = bus.sessions().next_entry(cursor.next).await?
        && is_old(entry.time)
    {
        cursor.next = entry.sequence + 1;
        cursor.unchanged.insert(session);
    }
    let is_recent = |run: &IndexRecord| !run.status.is_finished() || !is_old(run.updated_at);
    for session in cursor.unchanged.clone() {
        // A session with a newer entry is looked at again when that entry has grown old.
        if bus.sessions().changed_at(&session).await?.is_none_or(is_old) {
            if has_run_in_session(bus, &session, is_recent).await? {
                continue;
            }
            // A run that has ended since the first look has left an entry.
            if bus.sessions().changed_at(&session).await?.is_none_or(is_old) {
                bus.sessions().erase(&session).await?;
            }
        }
        cursor.unchanged.remove(&session);
    }
    Ok(())
}

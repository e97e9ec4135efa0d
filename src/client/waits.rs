//! Finding the approvals, escalations and questions that are open, and the sleeps and waits for signals of a run.

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Client;
use crate::bus::Log;
use crate::error::{ErrorKind, Result};
use crate::protocol::{LEADER, Place, Timestamp};
use crate::run::{OpenWait, Run, Suspended, Waiting};

pub(crate) struct WaitPage {
    /// The waits, oldest first, each with the cursor that lists those after it. Their payloads are not loaded.
    pub waits: Vec<(u64, OpenWait)>,
    pub has_more: bool,
    /// The number of waits on all pages together.
    pub total: u64,
}

/// What a run and its nested runs wait for.
#[derive(Default)]
pub(super) struct Open {
    pub waits: Vec<OpenWait>,
    pub suspended: Vec<Suspended>,
}

impl Client {
    /// Reads what a run and its nested runs wait for from their logs.
    pub(super) fn open_within<'a>(&'a self, run: &'a Run, place: Place) -> BoxFuture<'a, Result<Open>> {
        Box::pin(async move {
            let now = Timestamp::now();
            if run.deadline().is_some_and(|deadline| deadline <= now) {
                return Ok(Open::default());
            }
            let place = &place;
            let of_child = |(task, child): (usize, String)| async move {
                match Log::read(&self.bus, &run.start.root_id, &child).await?.1 {
                    Some(inner) => self.open_within(&inner, run.place_of_task(task, place)).await,
                    None => Ok(Open::default()),
                }
            };
            let mut open = Open { waits: run.open_waits(place), suspended: run.suspended(place) };
            open.waits.retain(|wait| wait.is_in_time(now));
            let mut children = stream::iter(run.nested_runs()).map(of_child).buffered(16);
            while let Some(inner) = children.try_next().await? {
                open.waits.extend(inner.waits);
                open.suspended.extend(inner.suspended);
            }
            Ok(open)
        })
    }

    /// Up to `limit` of the system's waits, starting after the cursor `after`.
    pub(crate) async fn wait_page(&self, after: u64, limit: usize) -> Result<WaitPage> {
        if !self.bus.provisioning().is_done().await? {
            return Ok(WaitPage { waits: Vec::new(), has_more: false, total: 0 });
        }
        let Some(total) = self.count_indexed_waits().await? else {
            return self.wait_page_from_logs(after, limit).await;
        };
        let mut stored = self.bus.waits().list(after, limit.saturating_add(1)).await?;
        let has_more = stored.len() > limit;
        stored.truncate(limit);
        let read = stored.len() as u64;
        let now = Timestamp::now();
        let open = |(cursor, wait): (u64, Option<OpenWait>)| Some((cursor, wait.filter(|wait| wait.is_in_time(now))?));
        let last = stored.last().map(|(cursor, _)| *cursor);
        let mut waits: Vec<(u64, OpenWait)> = stored.into_iter().filter_map(open).collect();
        // Junk and expired waits have been left out. The next page must start after those too.
        match (waits.last_mut(), last) {
            (Some((cursor, _)), Some(last)) => *cursor = last,
            (None, Some(last)) if has_more => return Box::pin(self.wait_page(last, limit)).await,
            _ => {}
        }
        let total =
            if after == 0 && !has_more { waits.len() as u64 } else { total.saturating_sub(read - waits.len() as u64) };
        Ok(WaitPage { waits, has_more, total })
    }

    /// The number of indexed waits, or `None` if the index may be incomplete. Leaders of the first release, edition 0,
    /// do not write to it, and a newer leader takes a moment to add the waits that they opened.
    async fn count_indexed_waits(&self) -> Result<Option<u64>> {
        let leaders = self.bus.presence().list(LEADER).await?;
        let newest = leaders.iter().map(|status| status.signed_at).max().unwrap_or_default();
        let recent = self.bus.limits.dead_after.0 * 3;
        if leaders.iter().any(|status| status.heartbeat.edition == 0 && newest.since(status.signed_at) < recent) {
            return Ok(None);
        }
        self.bus.waits().count().await
    }

    async fn wait_page_from_logs(&self, after: u64, limit: usize) -> Result<WaitPage> {
        let mut waits = Vec::new();
        for mark in self.bus.waits().needing_attention().await? {
            match Log::read(&self.bus, &mark.root, &mark.root).await {
                Ok((_, Some(run))) => waits.extend(self.open_within(&run, Place::default()).await?.waits),
                Ok((_, None)) => {}
                Err(error) if error.is_retryable() => return Err(error),
                Err(error) => tracing::warn!("{}", error.message()),
            }
        }
        waits.sort_by_key(|wait| wait.since);
        let total = waits.len() as u64;
        let waits: Vec<_> = (1..).zip(waits).filter(|(cursor, _)| *cursor > after).take(limit).collect();
        Ok(WaitPage { has_more: waits.last().is_some_and(|(cursor, _)| *cursor < total), waits, total })
    }

    /// Every wait of the system, oldest first. Their payloads are not loaded.
    pub(crate) async fn all_waits(&self) -> Result<Vec<OpenWait>> {
        let mut waits: Vec<OpenWait> =
            self.wait_page(0, usize::MAX).await?.waits.into_iter().map(|(_, wait)| wait).collect();
        waits.sort_by_key(|wait| wait.since);
        Ok(waits)
    }

    /// Passes a wait with its payload to `use_it`. The payload counts against the memory budget until `use_it` returns.
    ///
    /// Returns `None` if the payload has gone with its run. That happens between listing a wait and reading it, and to
    /// a wait that a killed broker has brought back.
    pub(crate) async fn with_wait<T>(&self, wait: &OpenWait, use_it: impl FnOnce(Waiting) -> T) -> Result<Option<T>> {
        match self.bus.hold_in_memory(&wait.root_id, "the payload of a wait", wait.payloads()).await {
            Ok(_held) => Ok(Some(use_it(wait.describe()))),
            Err(error) if error.kind() == ErrorKind::Unreadable && !self.may_go_on(&wait.root_id).await? => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The log of a finished run is not read, because it may be partly removed.
    async fn may_go_on(&self, root: &str) -> Result<bool> {
        match self.bus.index().get(root, root).await? {
            Some(record) if !record.status.is_finished() => Ok(Log::read(&self.bus, root, root).await?.1.is_some()),
            _ => Ok(false),
        }
    }
}

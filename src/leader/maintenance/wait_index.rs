//! Keeping the index of waits true to the logs.
//!
//! An owner adds a wait after it is logged and before `notified` is, and removes it before its answer is logged. So a
//! crash leaves nothing that the next owner does not repeat, and an owner whose append fails mends what it has touched.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::bus::{Log, retry_forever};
use crate::error::Result;
use crate::leader::Leader;
use crate::leader::owner::Owner;
use crate::protocol::{LEADER, Place, Timestamp};
use crate::run::{Event, Run};

const AT_ONCE: usize = 64;

impl Owner {
    pub async fn index_waits(&mut self, waits: Vec<usize>) -> Result<()> {
        let place = match self.place_in_root.take() {
            Some(place) => place,
            None => self.leader.place_of(&self.run).await?,
        };
        self.indexed_waits.extend(&waits);
        let written = self.leader.write_waits(&self.run, &place, waits).await;
        self.place_in_root = Some(place);
        written
    }

    /// `events` are applied, and about to be logged.
    pub async fn unindex_closed_waits(&mut self, events: &[(Timestamp, Event)]) -> Result<()> {
        let mut closed = Vec::new();
        for (_, event) in events {
            match event {
                Event::Answered(answer) => closed.push(answer.wait as usize),
                Event::Ending { .. } => closed.extend(self.run.unanswered()),
                _ => {}
            }
        }
        self.indexed_waits.extend(&closed);
        self.leader.write_waits(&self.run, &Place::default(), closed).await
    }
}

impl Leader {
    /// Adds those of the waits that are open to the index, and removes the others.
    async fn write_waits(&self, run: &Run, place: &Place, waits: Vec<usize>) -> Result<()> {
        let (bus, start) = (&self.bus, &run.start);
        let write = |number: usize| async move {
            match run.open_wait(number, place) {
                Some(wait) => retry_forever("index a wait", || bus.waits().put(&wait)).await,
                None => {
                    retry_forever("index a wait", || bus.waits().remove(&start.root_id, &start.run_id, number)).await
                }
            }
        };
        stream::iter(waits).map(write).buffered(AT_ONCE).try_collect().await
    }

    pub(crate) async fn reindex_waits(&self, run: &Run, waits: BTreeSet<usize>) -> Result<()> {
        if waits.is_empty() {
            return Ok(());
        }
        self.write_waits(run, &self.place_of(run).await?, waits.into_iter().collect()).await
    }

    /// A run that a leader of the first release began does not know its place, which its parents' logs then give.
    async fn place_of(&self, run: &Run) -> Result<Place> {
        let (None, Some(parent)) = (run.place_in_root(), &run.start.parent) else {
            return Ok(run.place_in_root().unwrap_or_default());
        };
        let (_, parent) =
            retry_forever("read a run's log", || Log::read(&self.bus, &run.start.root_id, &parent.run_id)).await?;
        let Some((task, parent)) = parent.and_then(|parent| Some((parent.task_of_child(&run.start.run_id)?, parent)))
        else {
            return Ok(Place::default());
        };
        Ok(parent.place_of_task(task, &Box::pin(self.place_of(&parent)).await?))
    }

    /// A leader of the first release asks and answers without a word to the index. So while one is about, and once
    /// more after the last has gone, the index is held against the logs. So it is on each new connection, since a
    /// broker that was killed forgets its last removals. Otherwise that is only a last resort.
    pub(crate) async fn mend_wait_index(&self) {
        const LAST_RESORT: Duration = Duration::from_secs(3600);
        let (mut checked_at, mut checked, mut checked_connection) = (Instant::now(), None, None);
        loop {
            let (newest_sign, connection) = (self.newest_sign_of_the_first_release(), self.bus.link().restored_at);
            if newest_sign > checked || checked_connection != Some(connection) || checked_at.elapsed() > LAST_RESORT {
                let began = Instant::now();
                let mended = async {
                    self.index_unindexed_waits().await?;
                    self.unindex_stale_waits().await
                };
                match mended.await {
                    Ok(()) => (checked_at, checked, checked_connection) = (began, newest_sign, Some(connection)),
                    Err(error) => tracing::debug!("cannot mend the index of waits: {error}"),
                }
                sleep(began.elapsed()).await;
            }
            sleep(self.bus.limits.heartbeat.0).await;
        }
    }

    fn newest_sign_of_the_first_release(&self) -> Option<Timestamp> {
        let newest = std::cell::Cell::new(None);
        self.fleet.find(LEADER, |seen| {
            // One that was killed may have gone on for a moment after its last heartbeat.
            let at = if seen.is_alive(&self.bus) {
                Timestamp::now()
            } else {
                seen.signed_at + self.bus.limits.dead_after.0 * 2
            };
            newest.set(newest.get().max((seen.heartbeat.edition == 0).then_some(at)));
            None::<()>
        });
        newest.get()
    }

    pub(crate) async fn index_unindexed_waits(&self) -> Result<()> {
        let mut marks = self.bus.waits().needing_attention().await?;
        marks.retain(|mark| !mark.is_indexed);
        for mark in &marks {
            let mut runs = vec![(mark.root.clone(), Place::default())];
            while let Some((run_id, place)) = runs.pop() {
                let Some((mut log, run)) = self.read_if_possible(&mark.root, &run_id).await? else { continue };
                runs.extend(
                    run.nested_runs().into_iter().rev().map(|(task, child)| (child, run.place_of_task(task, &place))),
                );
                let open: Vec<usize> = run.unanswered().collect();
                self.write_waits(&run, &place, open.clone()).await?;
                // One may have been answered in the meantime, and removed before it was added.
                if !open.is_empty()
                    && !log.is_current().await?
                    && let Some((_, run)) = self.read_if_possible(&mark.root, &run_id).await?
                {
                    self.write_waits(&run, &place, open.into_iter().filter(|wait| !run.is_open(*wait)).collect())
                        .await?;
                }
            }
            self.bus.waits().mark_as_indexed(mark).await?;
        }
        Ok(())
    }

    async fn unindex_stale_waits(&self) -> Result<()> {
        let (mut after, mut by_run) = (0, HashMap::<_, Vec<usize>>::new());
        while let page @ [.., (last, _)] = &self.bus.waits().list(after, 256).await?[..] {
            after = *last;
            for wait in page.iter().filter_map(|(_, wait)| wait.as_ref()) {
                by_run.entry((wait.root_id.clone(), wait.run_id.clone())).or_default().push(wait.number as usize);
            }
        }
        for ((root, run_id), waits) in by_run {
            let run = match Log::read(&self.bus, &root, &run_id).await {
                Ok((_, run)) => run,
                Err(error) if error.is_retryable() => return Err(error),
                Err(_) => continue,
            };
            for number in waits.into_iter().filter(|number| !run.as_ref().is_some_and(|run| run.is_open(*number))) {
                self.bus.waits().remove(&root, &run_id, number).await?;
            }
        }
        Ok(())
    }

    /// A log that cannot be read must not hold up the others.
    async fn read_if_possible(&self, root: &str, run: &str) -> Result<Option<(Log, Run)>> {
        match Log::read(&self.bus, root, run).await {
            Ok((log, run)) => Ok(run.map(|run| (log, run))),
            Err(error) if error.is_retryable() => Err(error),
            Err(error) => {
                tracing::warn!("{}", error.message());
                Ok(None)
            }
        }
    }
}

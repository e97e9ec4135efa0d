//! How owners keep the index of waits in step with the logs. A wait is an open approval, escalation or question.
//!
//! An owner adds a wait to the index after the wait is logged and before its `Notified` event is, and removes it before
//! its answer is logged. So after a crash the next owner repeats whatever was left undone. An owner whose append fails
//! corrects the entries that it has touched.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Leader;
use super::owner::Owner;
use crate::bus::{Log, retry_forever};
use crate::error::Result;
use crate::protocol::Place;
use crate::run::Run;

const CONCURRENT_WRITES: usize = 64;

impl Owner {
    pub async fn index_waits(&mut self, waits: Vec<usize>) -> Result<()> {
        self.make_findable().await?;
        let place = match self.place_in_root.take() {
            Some(place) => place,
            None => self.leader.find_place_in_root(&self.run).await?,
        };
        self.touched_waits.extend(&waits);
        let written = self.leader.write_waits(&self.run, &place, waits).await;
        self.place_in_root = Some(place);
        written
    }

    /// Removes waits that have closed. The events that close them have been applied, and are about to be logged.
    pub async fn unindex_waits(&mut self, closed: Vec<usize>) -> Result<()> {
        self.touched_waits.extend(&closed);
        self.leader.write_waits(&self.run, &Place::default(), closed).await
    }
}

impl Leader {
    /// Adds those of `waits` that are open to the index, and removes the others.
    pub(super) async fn write_waits(&self, run: &Run, place: &Place, waits: Vec<usize>) -> Result<()> {
        let bus = &self.bus;
        let start = &run.start;
        let write = |number: usize| async move {
            match run.open_wait(number, place) {
                Some(wait) => retry_forever("index a wait", || bus.waits().put(&wait)).await,
                None => {
                    retry_forever("index a wait", || bus.waits().remove(&start.root_id, &start.run_id, number)).await
                }
            }
        };
        stream::iter(waits).map(write).buffered(CONCURRENT_WRITES).try_collect().await
    }

    /// Makes the index agree with `run` about `waits`.
    pub(super) async fn reindex_waits(&self, run: &Run, waits: BTreeSet<usize>) -> Result<()> {
        if waits.is_empty() {
            return Ok(());
        }
        self.write_waits(run, &self.find_place_in_root(run).await?, waits.into_iter().collect()).await
    }

    /// Where a run is within its root run. A leader of the first release did not log that, so for a nested run that
    /// such a leader started, the place is worked out from the logs of the run's ancestors.
    async fn find_place_in_root(&self, run: &Run) -> Result<Place> {
        if let Some(place) = run.place_in_root() {
            return Ok(place);
        }
        let Some(parent) = &run.start.parent else { return Ok(Place::default()) };
        let (_, parent) =
            retry_forever("read a run's log", || Log::read(&self.bus, &run.start.root_id, &parent.run_id)).await?;
        let Some(parent) = parent else { return Ok(Place::default()) };
        let Some(task) = parent.task_of_child(&run.start.run_id) else { return Ok(Place::default()) };
        Ok(parent.place_of_task(task, &Box::pin(self.find_place_in_root(&parent)).await?))
    }
}

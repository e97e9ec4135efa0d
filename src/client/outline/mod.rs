//! The parts of a large run, one page at a time. `recent` keeps the state of the runs that are being looked at.

mod recent;

use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

pub(crate) use self::recent::{ReadRun, RecentRuns};
use super::Client;
use super::waits::Open;
pub(crate) use super::watch::Notice;
use crate::bus::Log;
use crate::error::Result;
use crate::protocol::{Place, Timestamp};
use crate::run::view::outline::detail::Detail;
use crate::run::{OpenWait, Run, Suspended, Waiting};
use crate::spec::Kind;

/// How many waits for a person are listed. Each comes with its payload.
const LISTED_WAITS: usize = 10;
const LISTED_SUSPENDED: usize = 200;
/// How many of a run's nested runs are asked what they wait for. Each costs a replay of its log.
const NESTED_RUNS_READ: usize = 32;

/// What a run and its nested runs wait for, or the beginning of it.
#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct OpenWaits {
    /// The first 10 approvals, escalations and questions.
    waiting: Vec<Waiting>,
    waiting_count: usize,
    /// The first 200 sleeps, and waits for a signal, a key or a start time.
    suspended: Vec<Suspended>,
    suspended_count: usize,
    /// How many nested runs wait for something that is neither listed nor counted here. Only 32 are read.
    unread_runs: usize,
}

impl Client {
    /// Passes a detail with its payloads to `use_it`. They count against the memory budget until `use_it` returns.
    /// `run` is the one that the detail is of, unless that has no log.
    pub(crate) async fn with_detail<T>(
        &self,
        run: Option<&Run>,
        mut detail: Detail,
        whole: bool,
        use_it: impl FnOnce(&Detail) -> T,
    ) -> Result<T> {
        let agent = detail.agent.as_ref().and_then(|agent| self.project.system.agents.get(agent));
        detail.is_model_agent = agent.is_some_and(|agent| matches!(agent.kind, Kind::Model(_)));
        let payloads = detail.choose_payloads(whole);
        let root = run.map_or("", |run| &run.start.root_id);
        let _held = self.bus.hold_in_memory(root, "the step's payloads", payloads.clone()).await?;
        detail.fill();
        // The run stays in memory after this request, and its payloads should not.
        payloads.iter().for_each(|payload| payload.release());
        Ok(use_it(&detail))
    }

    /// Passes what a run waits for to `use_it`, within the memory budget.
    pub(crate) async fn with_open_waits<T>(&self, run: &Run, use_it: impl FnOnce(&OpenWaits) -> T) -> Result<T> {
        let now = Timestamp::now();
        if run.deadline().is_some_and(|deadline| deadline <= now) {
            return Ok(use_it(&OpenWaits::default()));
        }
        let place = Place::default();
        let mut waits = run.open_waits(&place);
        waits.retain(|wait| wait.is_in_time(now));
        let mut suspended = run.suspended(&place);

        let (nested, unread_runs) = run.nested_runs_likely_to_wait(NESTED_RUNS_READ);
        let place = &place;
        let read = |(task, child): (usize, String)| async move {
            match Log::read(&self.bus, &run.start.root_id, &child).await?.1 {
                Some(inner) => self.open_within(&inner, run.place_of_task(task, place)).await,
                None => Ok(Open::default()),
            }
        };
        let mut children = stream::iter(nested).map(read).buffered(16);
        while let Some(inner) = children.try_next().await? {
            waits.extend(inner.waits);
            suspended.extend(inner.suspended);
        }

        let waiting_count = waits.len();
        let suspended_count = suspended.len();
        waits.truncate(LISTED_WAITS);
        suspended.truncate(LISTED_SUSPENDED);
        self.name_holders(&mut suspended).await?;
        let payloads: Vec<_> = waits.iter().flat_map(OpenWait::payloads).collect();
        let _held = self.bus.hold_in_memory(&run.start.root_id, "the payloads of the waits", payloads).await?;
        let waiting = waits.iter().map(OpenWait::describe).collect();
        Ok(use_it(&OpenWaits { waiting, waiting_count, suspended, suspended_count, unread_runs }))
    }
}

//! Listing, pausing and resuming schedules, and running one by hand.

use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::{BROKER_TIMEOUT, Client, Request, Watch};
use crate::bus::ReplicaStatus;
use crate::error::Result;
use crate::protocol::{EDITION_OF_SCHEDULING, LEADER, Timestamp};
use crate::run::RunStatus;
use crate::run::schedule::{Pause, ScheduleState, Skip, SkipReason, scheduled_run_id};
use crate::spec::{HumanDuration, Overlap, SCHEDULE_LABEL, Schedule};

const CONCURRENT_READS: usize = 16;

/// A schedule of the manifest, and how far it has come. Its times are RFC 3339, with the offset of its time zone.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[schemars(rename = "Schedule")]
#[non_exhaustive]
pub struct ScheduleReport {
    /// Its name in the manifest, which is also the label `schedule` of its runs.
    pub name: String,
    /// The agent, workflow or team that it runs.
    pub target: String,
    /// Its cron expression, unless it has `every`.
    pub cron: Option<String>,
    /// Its interval, unless it has `cron`.
    pub every: Option<String>,
    /// The name of its time zone.
    pub timezone: String,
    /// What becomes of a time that comes while the previous run is unfinished.
    pub overlap: Overlap,
    /// How late a missed time still runs.
    pub catch_up: String,
    /// Whether an operator has paused it.
    pub paused: bool,
    /// Its next time, unless it is paused.
    pub next: Option<String>,
    /// The latest time that has started a run.
    pub last: Option<ScheduledRun>,
    /// The times that have come, and wait for their turn.
    pub queued: Vec<String>,
    /// The latest times that were skipped, oldest first.
    pub skipped: Vec<SkippedTimes>,
    /// Why it does not run as the manifest says, if it does not.
    pub problem: Option<String>,
}

/// The run of one time of a schedule.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ScheduledRun {
    /// The time that the run is for. It may have started later.
    pub scheduled_at: String,
    /// The run's id.
    pub run_id: String,
    /// The run's status, unless the run is no longer kept.
    pub status: Option<RunStatus>,
}

/// Consecutive times of a schedule that were skipped for one reason.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SkippedTimes {
    /// The first of them.
    pub first: String,
    /// The last of them.
    pub last: String,
    /// How many they are, unless they were too many to count.
    pub count: Option<u64>,
    /// Why they were skipped.
    pub reason: SkipReason,
    /// For a bad input: what is wrong with it.
    pub detail: Option<String>,
}

impl Client {
    /// The schedules of the manifest. Like the other methods for schedules, it needs the feature `cli`.
    pub async fn schedules(&self) -> Result<Vec<ScheduleReport>> {
        let leaders = self.leaders_if_set_up().await?;
        let names = self.project.system.schedules.keys();
        let reports: Vec<_> = names.map(|name| self.report_schedule(name, leaders.as_deref())).collect();
        stream::iter(reports).buffered(CONCURRENT_READS).try_collect().await
    }

    /// Starts a run of a schedule now, with `scheduled_at` as the present time. It does so even if the schedule is
    /// paused, and the run does not count for `overlap`.
    pub async fn run_schedule(&self, name: &str) -> Result<Watch> {
        let schedule = self.project.system.schedule(name)?;
        let (input, _) = self.project.scheduled_input(name, Timestamp::now())?;
        self.submit(Request::new(&schedule.target, input.to_value()).label(SCHEDULE_LABEL, name)).await
    }

    /// Has a schedule skip its times until it is resumed. Runs that have started go on.
    pub async fn pause_schedule(&self, name: &str) -> Result<ScheduleReport> {
        self.set_paused(name, true).await
    }

    /// Lets a schedule go on with its next time. The times of the pause are not made up for.
    pub async fn resume_schedule(&self, name: &str) -> Result<ScheduleReport> {
        self.set_paused(name, false).await
    }

    async fn set_paused(&self, name: &str, paused: bool) -> Result<ScheduleReport> {
        self.project.system.schedule(name)?;
        self.bus.provisioning().wait_until_done(BROKER_TIMEOUT).await?;
        self.check_trust().await?;
        let leaders = self.leaders_if_set_up().await?;
        let report = self.report_schedule(name, leaders.as_deref()).await?;
        // A record that resumes a schedule skips all times before it, so one that is not paused must get none.
        if !paused && !report.paused {
            return Ok(report);
        }
        self.bus.schedules().set_paused(name, paused).await?;
        self.report_schedule(name, leaders.as_deref()).await
    }

    /// The leaders that are alive, or `None` if no leader has ever set the broker up.
    async fn leaders_if_set_up(&self) -> Result<Option<Vec<ReplicaStatus>>> {
        if !self.bus.provisioning().is_done().await? {
            return Ok(None);
        }
        let mut leaders = self.bus.presence().list(LEADER).await?;
        leaders.retain(|leader| leader.is_alive(&self.bus));
        Ok(Some(leaders))
    }

    async fn report_schedule(&self, name: &str, leaders: Option<&[ReplicaStatus]>) -> Result<ScheduleReport> {
        let schedule = self.project.system.schedule(name)?;
        let timing = &schedule.timing;
        let store = self.bus.schedules();
        let (state, pause) = match leaders {
            Some(_) => (store.get(name).await?.state.unwrap_or_default(), store.pause(name).await?),
            None => (ScheduleState::default(), None),
        };
        let paused = pause.map_or(state.is_paused, |pause| pause == Pause::Paused);
        let mut last = None;
        if let Some(time) = state.last {
            let run_id = scheduled_run_id(name, time);
            let status = self.bus.index().get(&run_id, &run_id).await?.map(|record| record.status);
            last = Some(ScheduledRun { scheduled_at: timing.format(time), run_id, status });
        }
        let describe = |skip: &Skip| SkippedTimes {
            first: timing.format(skip.first),
            last: timing.format(skip.last),
            count: skip.count,
            reason: skip.reason,
            detail: skip.detail.clone(),
        };
        Ok(ScheduleReport {
            name: name.to_owned(),
            target: schedule.target.clone(),
            cron: timing.cron().map(str::to_owned),
            every: timing.every().map(|every| every.to_string()),
            timezone: timing.zone().to_owned(),
            overlap: schedule.overlap,
            catch_up: HumanDuration(schedule.catch_up).to_string(),
            paused,
            next: timing.after(Timestamp::now()).filter(|_| !paused).map(|time| timing.format(time)),
            last,
            queued: state.waiting().map(|time| timing.format(time)).collect(),
            skipped: state.skipped.iter().map(describe).collect(),
            problem: find_problem(schedule, &state, leaders.unwrap_or_default()),
        })
    }
}

fn find_problem(schedule: &Schedule, state: &ScheduleState, leaders: &[ReplicaStatus]) -> Option<String> {
    if let Some(old) = leaders.iter().find(|leader| leader.heartbeat.edition < EDITION_OF_SCHEDULING) {
        return Some(format!("it waits until {}, which is of an earlier release, has gone", old.heartbeat.replica));
    }
    if !leaders.iter().any(|leader| leader.heartbeat.replica == state.defined_by) {
        return Some("no running leader serves it".to_owned());
    }
    if state.definition != schedule.digest() {
        return Some("the leaders run another definition of it; deploy the manifest".to_owned());
    }
    state.starting.as_ref()?.problem.clone()
}

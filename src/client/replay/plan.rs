//! Finds what a replay is to cover, before anything is run.

use std::collections::HashSet;
use std::time::SystemTime;

use futures_util::TryStreamExt;
use serde_json::json;

use super::drive::Skipped;
use super::report::{Case, ReplayReport, StoredReplay};
use crate::bus::ReplicaStatus;
use crate::client::recorded::Recorded;
use crate::client::{Client, RunFilter};
use crate::error::{Error, Result};
use crate::protocol::{EDITION_OF_REPLAYS, Timestamp, Usage, digest, new_id};
use crate::spec::System;

pub(crate) struct ReplayOptions {
    pub agent: String,
    pub candidate: String,
    pub judge: Option<String>,
    pub live: bool,
    /// As it was typed, and the time that this means now.
    pub since: (String, SystemTime),
    /// Chooses among the root runs. Its own `since` is not used.
    pub filter: RunFilter,
    pub limit: Option<usize>,
    /// The paths whose changes do not count.
    pub ignored: Vec<String>,
    /// The arguments in which a call may differ from a recorded one, each as `NAME.KEY`.
    pub ignored_arguments: Vec<String>,
    pub concurrency: usize,
    /// Whether to go on with the unfinished replay that has the same options. That is never done unasked, because a
    /// change to an agent's code need not change its version.
    pub resume: bool,
}

/// A replay that is ready to begin or to go on.
pub(crate) struct ReplayPlan {
    pub(super) stored: StoredReplay,
    /// The cases that were compared before an interruption.
    pub(super) done: Vec<Case>,
    pub(super) sources: Vec<Source>,
    /// An unfinished replay with the same options, whose place this one takes.
    superseded: Option<StoredReplay>,
    /// Whether it goes on with an unfinished replay.
    pub is_resumed: bool,
    /// What the tasks that are left to replay have used.
    pub former_usage: Usage,
    /// The runs whose logs cannot be read, and so may hold more tasks.
    pub unreadable: Vec<Skipped>,
}

/// A recorded run, and those of its tasks that are left to replay.
pub(super) struct Source {
    pub root: String,
    pub run: String,
    pub tasks: HashSet<String>,
}

impl ReplayOptions {
    /// The recorded agent need not be in the manifest any more.
    pub fn check(&self, system: &System) -> Result<()> {
        for name in [&self.agent, &self.candidate] {
            if !system.agents.contains_key(name) && system.interfaces.contains_key(name) {
                let agents: Vec<String> = system.plan(name)?.agents.into_keys().collect();
                return Err(Error::usage(format!(
                    "`{name}` is a workflow or a team, and a replay starts no later step"
                ))
                .help(format!("replay one of its agents, with --target {name}: {}", agents.join(", "))));
            }
        }
        system.agent(&self.candidate)?;
        self.judge.iter().try_for_each(|judge| system.target(judge).map(drop))
    }

    fn digest(&self) -> String {
        let RunFilter { status, target, session, labels, .. } = &self.filter;
        let what = json!([self.agent, self.candidate, self.judge, self.live, self.ignored, self.ignored_arguments]);
        let which = json!([self.since.0, self.limit, status, target, session, labels]);
        digest(format!("{what}{which}").as_bytes())
    }
}

impl ReplayPlan {
    pub fn report(&self) -> &ReplayReport {
        &self.stored.report
    }

    pub fn superseded(&self) -> Option<&ReplayReport> {
        self.superseded.as_ref().map(|stored| &stored.report)
    }

    /// How many inputs are left to replay.
    pub fn left(&self) -> usize {
        self.sources.iter().map(|source| source.tasks.len()).sum()
    }
}

impl Client {
    /// Changes nothing. `progress` is called with the number of runs that have been read.
    pub(crate) async fn plan_replay(&self, options: &ReplayOptions, progress: impl Fn(u64)) -> Result<ReplayPlan> {
        let version = self.version_of_candidate(&options.candidate).await?;
        let is_same = |stored: &StoredReplay| stored.options == options.digest();
        let latest = self.stored_replays().await?.into_iter().find(is_same).filter(|stored| !stored.report.finished);
        let (unfinished, superseded) =
            if options.resume { (Some(check_resumable(latest, version.as_ref())?), None) } else { (None, latest) };
        let mut plan = ReplayPlan {
            is_resumed: unfinished.is_some(),
            done: match &unfinished {
                Some(stored) => self.cases_of(stored).await?,
                None => Vec::new(),
            },
            stored: unfinished.unwrap_or_else(|| new_replay(options, version)),
            sources: Vec::new(),
            former_usage: Usage::default(),
            unreadable: Vec::new(),
            superseded,
        };
        self.find_sources(options, &mut plan, progress).await?;
        plan.stored.report.total = plan.done.len() + plan.left();
        Ok(plan)
    }

    /// The runs that the replay which a plan supersedes has left going.
    pub(crate) async fn superseded_runs(&self, plan: &ReplayPlan) -> Result<Vec<String>> {
        self.open_runs_of(plan.superseded.as_slice()).await
    }

    /// Takes the newest runs first, up to the limit.
    async fn find_sources(&self, options: &ReplayOptions, plan: &mut ReplayPlan, progress: impl Fn(u64)) -> Result<()> {
        let done: HashSet<_> = plan.done.iter().filter_map(|case| case.before.task_id.clone()).collect();
        let mut room = options.limit.unwrap_or(usize::MAX).saturating_sub(done.len());
        let mut runs = self.recorded_runs(&RunFilter { since: Some(plan.stored.since), ..options.filter.clone() });
        let mut read = 0;
        while room > 0
            && let Some(recorded) = runs.try_next().await?
        {
            read += 1;
            progress(read);
            let run = match recorded {
                Recorded::Run(run) => run,
                Recorded::Unreadable { run_id, why } => {
                    plan.unreadable.push(Skipped { run_id, task_id: None, why });
                    continue;
                }
            };
            let mut tasks = run.ended_tasks(&options.agent);
            tasks.retain(|task| {
                (!plan.is_resumed || task.ended_at <= plan.stored.until) && !done.contains(&task.address.task)
            });
            tasks.truncate(room);
            room -= tasks.len();
            for task in &tasks {
                plan.former_usage.add(&task.usage);
                // The leader's clock may be ahead of this one.
                plan.stored.until = plan.stored.until.max(task.ended_at);
            }
            if !tasks.is_empty() {
                let tasks = tasks.into_iter().map(|task| task.address.task).collect();
                plan.sources.push(Source { root: run.start.root_id.clone(), run: run.start.run_id.clone(), tasks });
            }
        }
        Ok(())
    }

    /// The version that was deployed last, among the candidate's serving replicas.
    async fn version_of_candidate(&self, candidate: &str) -> Result<Option<String>> {
        if !self.bus.provisioning().is_done().await? {
            return Ok(None);
        }
        let replicas = self.bus.presence().list(candidate).await?;
        Ok(ReplicaStatus::latest_version(replicas.iter(), &self.bus))
    }

    /// Fails if a process that would take part knows no replays. Returns whether the candidate has a live replica.
    pub(crate) async fn check_fleet_for_replay(&self, candidate: &str) -> Result<bool> {
        self.require_leaders_of(EDITION_OF_REPLAYS, "replays").await?;
        let mut replicas = self.bus.presence().list(candidate).await?;
        replicas.retain(|replica| replica.is_serving(&self.bus));
        if let Some(old) = replicas.iter().find(|replica| replica.heartbeat.edition < EDITION_OF_REPLAYS) {
            let cause = format!("{} does not know replays, and would take one for real work", old.heartbeat.replica);
            return Err(Error::conflict(cause).help(format!("upgrade every replica of `{candidate}` first")));
        }
        Ok(!replicas.is_empty())
    }
}

fn check_resumable(unfinished: Option<StoredReplay>, version: Option<&String>) -> Result<StoredReplay> {
    let Some(stored) = unfinished else {
        return Err(Error::not_found("no replay with these options is unfinished")
            .help("give the options that it had, or leave out --resume"));
    };
    let ReplayReport { replay_id, candidate, .. } = &stored.report;
    match stored.report.version.as_ref().zip(version) {
        Some((then, now)) if then != now => {
            let cause =
                format!("replay {replay_id} has results of version {then} of `{candidate}`, which is now {now}");
            Err(Error::conflict(cause).help("leave out --resume, to begin anew"))
        }
        _ => Ok(stored),
    }
}

fn new_replay(options: &ReplayOptions, version: Option<String>) -> StoredReplay {
    let now = Timestamp::now();
    let since = Timestamp::from(options.since.1);
    let report = ReplayReport {
        replay_id: digest(new_id().as_bytes())[..12].to_owned(),
        agent: options.agent.clone(),
        candidate: options.candidate.clone(),
        version,
        judge: options.judge.clone(),
        live: options.live,
        since: since.to_string(),
        created_at: now.to_string(),
        updated_at: now.to_string(),
        ..ReplayReport::default()
    };
    StoredReplay { report, options: options.digest(), since, until: now, ..StoredReplay::default() }
}

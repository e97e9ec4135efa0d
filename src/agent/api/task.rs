//! A task, as a Rust handler sees it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::reply::Failure;
use crate::agent::host::job::Job;
use crate::json;
use crate::protocol::{State, TaskError, TeamContext, code};
use crate::sync::lock;
use crate::text::printable;

/// One piece of work, whose input has passed its contract.
///
/// The handler gets a new `Task` for each attempt. Through it, the handler reads the run's context, reports progress,
/// stores checkpoints, asks for [operations](crate::operation::Operation) and sends messages, in any order, until it
/// returns.
pub struct Task<I> {
    /// The input, migrated to the newest version that the agent accepts.
    pub input: I,
    pub(crate) job: Job,
}

impl<I> Task<I> {
    /// Reports how far the task is, from 0 to 1, to the clients that watch the run. The call never waits, and the
    /// report is not stored.
    pub fn progress(&self, fraction: f64, note: impl AsRef<str>) {
        self.job.report_progress(Some(fraction), note.as_ref());
    }

    /// The agent's `config` table in the manifest.
    pub fn config<C: DeserializeOwned>(&self) -> Result<C, Failure> {
        C::deserialize(&self.job.resources.config)
            .map_err(|error| Failure::permanent(format!("the agent's `config` in the manifest is wrong: {error}")))
    }

    /// The folder of the manifest, which its paths are relative to.
    pub fn dir(&self) -> &Path {
        &self.job.resources.dir
    }

    /// The run that the task belongs to.
    pub fn run_id(&self) -> &str {
        &self.job.address.run
    }

    /// The task's id. It is the same on every attempt, so it can be the idempotency key of a side effect.
    pub fn id(&self) -> &str {
        &self.job.address.task
    }

    /// The number of this attempt, counting from 1. A suspension does not start a new one.
    pub fn attempt(&self) -> u32 {
        self.job.attempt()
    }

    /// Whether `muster replay` has sent this task, to see what the handler does with a recorded input. Muster then
    /// answers its operations from the recording, and the handler must skip any side effect of its own.
    pub fn is_replay(&self) -> bool {
        self.job.is_replayed()
    }

    /// The contract version that the input has, as `name@x.y.z`.
    pub fn contract(&self) -> Option<String> {
        self.job.contract.as_ref().map(ToString::to_string)
    }

    /// A read-only view of the run so far.
    pub fn context(&self) -> Context<'_> {
        let context = &self.job.context;
        Context {
            request: self.job.activity.request.get_or_init(|| context.request.value()),
            steps: context.steps.parse().unwrap_or_default(),
            revision: context.revision.as_ref().and_then(|revision| revision.parse().ok()),
            team: self.job.shared().team.as_ref(),
        }
    }

    /// One key of a state, as it was when the task was sent. [`Reply::set_state`](super::reply::Reply::set_state)
    /// changes it.
    pub fn state(&self, state: State, key: &str) -> Option<&Value> {
        self.job.shared().states.0.get(&state)?.get(key)
    }

    /// Does `work` and stores its value, unless this task has stored one under `name` already: in an earlier attempt,
    /// or in a replica that died. A failure is not stored, and work that is interrupted is done again.
    ///
    /// Give each piece of work a name of its own: a name that is used again gives its first value, with a warning. A
    /// value that would come back from JSON as something else fails the task, and is not stored.
    ///
    /// ```no_run
    /// # async fn fetch(url: &str) -> Result<String, muster::Failure> { Ok(url.to_owned()) }
    /// # async fn handle(task: muster::Task<String>) -> Result<(), muster::Failure> {
    /// let page = task.once("page", fetch(&task.input)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn once<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let checked_work = async {
            let value = work.await.map_err(|failure| failure.0)?;
            let invalid = |why| TaskError::permanent(code::AGENT, format!("the value of checkpoint `{name}` {why}"));
            json::check_round_trip(&value).map_err(invalid)?;
            Ok(value)
        };
        let (value, _) = self.job.once(&format!("own/{name}"), checked_work).await.map_err(Failure)?;
        let uses =
            *lock(&self.job.activity.checkpoint_uses).entry(name.to_owned()).and_modify(|n| *n += 1).or_insert(1);
        if uses == 2 {
            let warning = format!(
                "the checkpoint `{name}` is used again, so it gives its first value and its work is not done; give each \
                 piece of work a name of its own"
            );
            tracing::warn!("{}", printable(&warning));
            self.job.report_progress(None, &warning);
        }
        Ok(value)
    }

    /// Whether the task was cancelled or has timed out. An async handler is dropped at its next `await`, so only a
    /// handler that computes for a long time needs to check this.
    pub fn is_cancelled(&self) -> bool {
        self.job.cancelled.is_cancelled()
    }
}

/// What a task may know about its run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Context<'a> {
    /// The input of the run.
    pub request: &'a Value,
    /// The steps that this one needs, directly or not, by their ids.
    pub steps: BTreeMap<String, Upstream>,
    /// Set when a revise loop has sent the work back.
    pub revision: Option<Revision>,
    /// Set when the task is done for a team.
    pub team: Option<&'a TeamContext>,
}

/// An earlier step that a task builds on.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct Upstream {
    /// `complete`, `partial`, `failed` or `skipped`.
    pub status: String,
    /// `None` if the step was skipped.
    pub confidence: Option<f64>,
    /// The evidence that the step's result is based on.
    pub sources: Vec<String>,
}

/// Why a step runs again.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct Revision {
    /// The number of this revision, counting from 1.
    pub round: u32,
    /// The reviewer's output, or the reason that a person gave.
    pub feedback: Value,
    /// What this step gave last time.
    pub previous: Value,
}

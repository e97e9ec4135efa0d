//! What the host hands to any kind of handler.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::bus::{Bus, Checkpoint, retry_forever};
use crate::error::Error;
use crate::mail::Mailer;
use crate::protocol::{
    Address, ContractId, Origin, Outcome, Parsed, Payload, Progress, Shared, State, TaskContext, TaskError, Timestamp,
    Usage, code,
};
use crate::sync::lock;
use crate::telemetry::TraceParent;
use crate::text::clip;

/// Must return soon after the job is cancelled; one that does not is left behind.
pub(crate) type Handler = Box<dyn Fn(Job) -> BoxFuture<'static, Outcome> + Send + Sync>;

pub(crate) struct Handlers {
    pub task: Handler,
    /// Its job has a message as its input, and its output is dropped.
    pub message: Option<Handler>,
}

/// One attempt, with its input checked and lifted.
#[derive(Clone)]
pub(crate) struct Job {
    pub address: Address,
    pub step: Option<String>,
    pub input: Payload,
    pub contract: Option<ContractId>,
    pub context: TaskContext,
    pub shared: Option<Payload>,
    pub tokens_left: Option<u64>,
    pub origin: Option<Origin>,
    pub trace: TraceParent,
    pub setting: Arc<Setting>,
    pub tally: Arc<Tally>,
    pub progress: mpsc::Sender<Progress>,
    pub cancelled: CancellationToken,
}

/// What every job of a replica shares.
#[derive(Default)]
pub(crate) struct Setting {
    pub config: Value,
    pub dir: PathBuf,
    /// Absent in a unit test.
    pub post: Option<Arc<Mailer>>,
    /// Whether anybody may talk to the agent.
    pub listens: bool,
    #[cfg(feature = "model")]
    pub model: Option<crate::model::MeteredModel>,
}

/// What an attempt gathers as it goes.
#[derive(Default)]
pub(crate) struct Tally {
    /// How many waits hold its timeout still.
    pub waiting: watch::Sender<u32>,
    pub usage: Mutex<Usage>,
    /// What it has tried to say: the part that makes the id, and the whole.
    pub said: Mutex<Vec<(Value, Value)>>,
    #[cfg(feature = "model")]
    counted: Mutex<std::collections::HashSet<String>>,
    pub starts: Mutex<WorkerStarts>,
    /// How often the handler has been given the value of each of its own checkpoints.
    pub checkpoint_uses: Mutex<HashMap<String, u32>>,
    pub request: OnceLock<Parsed>,
    shared: OnceLock<Shared>,
    /// Makes two callers with one name do the work once, and is all the store that a unit test has.
    checkpoints: Mutex<HashMap<String, Arc<tokio::sync::OnceCell<Checkpoint>>>>,
}

/// When a worker was given the job, for each time that it was.
#[derive(Default)]
pub(crate) struct WorkerStarts {
    /// Those that ended with the worker's death.
    pub died: Vec<Timestamp>,
    pub present: Option<Timestamp>,
    /// Earlier deliveries of it have ended in crashes, so it runs alone from its first start here.
    pub is_suspect: bool,
}

impl Job {
    /// Progress is not stored, and a handler must never wait for it: what does not fit the queue is dropped.
    pub fn report(&self, fraction: Option<f64>, note: &str) {
        let fraction = fraction.filter(|fraction| fraction.is_finite()).map(|fraction| fraction.clamp(0.0, 1.0));
        let _ = self.progress.try_send(Progress { fraction, note: Some(clip(note, 2000)), ..Progress::default() });
    }

    pub fn bus(&self) -> Option<&Bus> {
        self.setting.post.as_ref().map(|post| &post.bus)
    }

    pub fn shared(&self) -> &Shared {
        self.tally
            .shared
            .get_or_init(|| self.shared.as_ref().and_then(|shared| shared.parse().ok()).unwrap_or_default())
    }

    pub fn usage(&self) -> Usage {
        *lock(&self.tally.usage)
    }

    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T, TaskError>>) -> Result<T, TaskError> {
        let finished = self.cancelled.run_until_cancelled(work).await;
        finished.unwrap_or_else(|| Err(TaskError::permanent(code::CANCELLED, "the task was cancelled")))
    }

    /// What a command is told about its task, but for the request and the earlier steps.
    pub fn describe(&self) -> Value {
        let mut view = json!({
            "run_id": self.address.run,
            "session_id": self.address.session,
            "step": self.step,
            "contract": self.contract.as_ref().map(ToString::to_string),
            "config": self.setting.config,
            "revision": self.context.revision.as_ref().map(Payload::value),
            "team": self.shared().team.as_ref().map(|t| json!({"name": t.name, "context": t.context, "interactions": t.interactions})),
        });
        for state in [State::Session, State::Team, State::Workflow] {
            view[state.to_string()] = self.shared().states.0.get(&state).cloned().unwrap_or_default().into();
        }
        view
    }

    /// Does `work` unless the task has a checkpoint of this name. Returns the value, and the attempt that made it.
    pub async fn once<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, TaskError>>,
    ) -> Result<(T, u32), TaskError> {
        let unfit = |why: String| TaskError::permanent(code::AGENT, format!("the value of checkpoint `{name}` {why}"));
        let broken = |error: Error| unfit(format!("cannot be kept: {}", error.message()));
        let find_or_make = || async {
            if let Some(bus) = self.bus()
                && let Some(known) = retry_forever("read a checkpoint", || bus.checkpoints().get(&self.address, name))
                    .await
                    .map_err(broken)?
            {
                return Ok::<_, TaskError>(known);
            }
            let value = crate::json::to_value(&work.await?).map_err(|error| unfit(format!("is not JSON: {error}")))?;
            let value = Payload::new(value);
            let Some(bus) = self.bus() else { return Ok(Checkpoint { attempt: self.address.attempt, value }) };
            bus.limits.admit(&value).map_err(unfit)?;
            retry_forever("store a checkpoint", || bus.checkpoints().create(&self.address, name, &value))
                .await
                .map_err(broken)
        };
        let cell = lock(&self.tally.checkpoints).entry(name.to_owned()).or_default().clone();
        let Checkpoint { attempt, value } = cell.get_or_try_init(find_or_make).await?;
        Ok((value.parse().map_err(|error| unfit(format!("has another type: {error}")))?, *attempt))
    }

    /// Counts the call that a checkpoint holds, once however often it is read.
    #[cfg(feature = "model")]
    pub fn count(&self, checkpoint: &str, usage: &Usage) {
        if lock(&self.tally.counted).insert(checkpoint.to_owned()) {
            lock(&self.tally.usage).add(usage);
        }
    }
}

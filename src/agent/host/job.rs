//! The interface between the host and a kind of agent: the host calls a `Handler` with a `Job`.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;

use super::job_log::JobLog;
use super::operations::{Operations, Reported};
use crate::bus::{Bus, Checkpoint, OutgoingText};
use crate::mail::Mailer;
use crate::pause::Delay;
use crate::protocol::{
    Address, ContractId, Origin, Outcome, Parsed, Payload, Progress, Replay, Shared, State, TaskContext, TaskError,
    Timestamp, Usage, code,
};
use crate::sync::lock;
use crate::telemetry::TraceParent;
use crate::text::clip;

/// The time between SIGTERM and SIGKILL for a handler's process. The host waits a little longer than this for a
/// cancelled handler.
pub(crate) const STOP_GRACE: Duration = Duration::from_secs(1);

/// Does one job. It must return soon after the job is cancelled, or the host stops waiting and aborts it.
pub(crate) type Handler = Box<dyn Fn(Job) -> BoxFuture<'static, Outcome> + Send + Sync>;

pub(crate) struct Handlers {
    pub task: Handler,
    /// The input of this handler's job is a message, and its output is dropped.
    pub message: Option<Handler>,
}

/// One attempt at a task, or one start of a message's handler.
///
/// The host builds a job once the input has been checked and migrated, and gives it to the handler. The handler reports
/// progress, stores checkpoints and sends messages through the job, and watches `cancelled`. All clones share one
/// `Activity`, which the host reads after the handler has returned.
#[derive(Clone)]
pub(crate) struct Job {
    pub address: Address,
    /// How many of the attempts that `address` counts were suspensions.
    pub suspensions: u32,
    pub step: Option<String>,
    pub input: Payload,
    pub contract: Option<ContractId>,
    pub context: TaskContext,
    /// The states and the team's context, unparsed. [`Self::shared`] parses them.
    pub shared: Option<Payload>,
    pub tokens_left: Option<u64>,
    /// The message that led to this work, if one did.
    pub origin: Option<Origin>,
    /// Set if the task is a part of `muster replay`. It then changes no session and no memory, and sends no message.
    pub replay: Option<Arc<Replay>>,
    pub trace: TraceParent,
    pub resources: Arc<Resources>,
    pub activity: Arc<Activity>,
    pub progress: mpsc::Sender<Progress>,
    pub cancelled: CancellationToken,
}

/// What every job of a replica shares.
#[derive(Default)]
pub(crate) struct Resources {
    pub config: Value,
    pub dir: PathBuf,
    /// Absent in a unit test.
    pub mailer: Option<Arc<Mailer>>,
    /// Whether any agent may talk to this one.
    pub is_listener: bool,
    #[cfg(feature = "model")]
    pub model: Option<crate::model::MeteredModel>,
}

/// What a job has done so far, and the values that it has parsed.
#[derive(Default)]
pub(crate) struct Activity {
    pub operations: Arc<Operations>,
    pub reported: Mutex<Reported>,
    pub text: OutgoingText,
    /// The number of waits under way. The job's timeout is paused while this is not 0.
    pub waiting: watch::Sender<u32>,
    pub delay: Delay,
    pub usage: Mutex<Usage>,
    /// Every message that the handler has tried to send, in order.
    pub sent_messages: Mutex<Vec<SentMessage>>,
    /// By the name of a checkpoint: the part of `usage` that its work has recorded.
    pub usage_of_work: Mutex<HashMap<String, Usage>>,
    /// The checkpoints whose usage is in `usage`.
    pub counted: Mutex<HashSet<String>>,
    pub starts: Mutex<WorkerStarts>,
    pub log: Mutex<JobLog>,
    /// How often the handler has been given the value of each of its own checkpoints.
    pub checkpoint_uses: Mutex<HashMap<String, u32>>,
    pub request: OnceLock<Parsed>,
    shared: OnceLock<Shared>,
    /// Makes concurrent callers with the same name do the work only once. In a unit test, checkpoints are stored only
    /// here.
    pub checkpoints: Mutex<HashMap<String, Arc<tokio::sync::OnceCell<Checkpoint>>>>,
}

impl Activity {
    pub fn new(operations: Operations, reported: Reported, text: OutgoingText, delay: Delay) -> Self {
        Self { operations: Arc::new(operations), reported: reported.into(), text, delay, ..Self::default() }
    }

    /// Prepares for a handler that starts again from its top. What it repeats must get the same ids as before.
    pub fn restart(&self) {
        lock(&self.sent_messages).clear();
        lock(&self.reported).restart();
        self.text.restart();
        self.operations.restart();
    }
}

pub(crate) struct SentMessage {
    /// The parts of the message from which its id is derived.
    pub key: Value,
    /// The whole `Talk`, as JSON.
    pub talk: Value,
}

/// The times at which the job was given to a worker process.
#[derive(Default)]
pub(crate) struct WorkerStarts {
    /// The starts that ended with the worker's death.
    pub died: Vec<Timestamp>,
    /// The latest start, unless the worker has died since.
    pub current: Option<Timestamp>,
    /// Whether earlier deliveries of the task ended in crashes, so that the job runs alone from its first start.
    pub is_suspect: bool,
}

/// The error for a handler that panicked. It is permanent, since the same input would most likely meet the bug again.
pub(crate) fn panic_error(error: JoinError) -> TaskError {
    let panic = error.try_into_panic().ok();
    let message = panic
        .as_ref()
        .and_then(|panic| panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied()));
    TaskError::permanent(code::PANIC, format!("the handler panicked: {}", message.unwrap_or("no message")))
}

impl Job {
    /// The number of the attempt as a handler sees it, which does not count suspensions.
    pub fn attempt(&self) -> u32 {
        self.address.attempt - self.suspensions
    }

    /// Whether this is a recorded task, so that its handler must have no effects. A call that `--live` makes is real.
    pub fn is_replayed(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.is_replayed)
    }

    /// A handler must never wait for its progress to be sent, so a report that does not fit in the queue is dropped.
    pub fn report_progress(&self, fraction: Option<f64>, note: &str) {
        let fraction = fraction.filter(|fraction| fraction.is_finite()).map(|fraction| fraction.clamp(0.0, 1.0));
        let _ = self.progress.try_send(Progress { fraction, note: Some(clip(note, 2000)), ..Progress::default() });
    }

    /// Returns `None` in a unit test.
    pub fn bus(&self) -> Option<&Bus> {
        self.resources.mailer.as_ref().map(|mailer| &mailer.bus)
    }

    pub fn shared(&self) -> &Shared {
        self.activity
            .shared
            .get_or_init(|| self.shared.as_ref().and_then(|shared| shared.parse().ok()).unwrap_or_default())
    }

    pub fn usage(&self) -> Usage {
        *lock(&self.activity.usage)
    }

    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T, TaskError>>) -> Result<T, TaskError> {
        let finished = self.cancelled.run_until_cancelled(work).await;
        finished.unwrap_or_else(|| Err(TaskError::permanent(code::CANCELLED, "the task was cancelled")))
    }

    /// The context that an `exec` command or a worker gets, without `request` and `steps`. Those two are large, so the
    /// callers splice in their text.
    pub fn context_json(&self) -> Value {
        let mut view = json!({
            "run_id": self.address.run,
            "session_id": self.address.session,
            "step": self.step,
            "replay": self.is_replayed(),
            "contract": self.contract.as_ref().map(ToString::to_string),
            "config": self.resources.config,
            "revision": self.context.revision.as_ref().map(Payload::value),
            "team": self.shared().team.as_ref().map(|t| json!({"name": t.name, "context": t.context, "interactions": t.interactions})),
        });
        for state in [State::Session, State::Team, State::Workflow] {
            view[state.to_string()] = self.shared().states.0.get(&state).cloned().unwrap_or_default().into();
        }
        view
    }
}

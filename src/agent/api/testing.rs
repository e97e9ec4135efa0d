//! Runs a handler in a unit test, with no broker and no manifest.
//!
//! ```
//! use muster::testing::Trial;
//! use muster::{Failure, Reply, Task};
//!
//! async fn count(task: Task<String>) -> Result<Reply<usize>, Failure> {
//!     task.progress(0.5, "counting");
//!     Ok(Reply::new(task.input.split_whitespace().count()))
//! }
//!
//! # #[tokio::main] async fn main() {
//! let outcome = Trial::new("two words".to_owned()).run(count).await;
//! assert_eq!(outcome.result.unwrap().output, 2);
//! assert_eq!(outcome.progress, ["counting"]);
//! # }
//! ```

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};

use super::reply::{Failure, Reply};
use super::task::Task;
use crate::agent::host::job::{Job, Resources};
use crate::mail::Talk;
use crate::protocol::{Address, Payload, Shared, State, TaskContext, new_id};
use crate::sync::lock;
use crate::telemetry::TraceParent;

/// One task for a handler under test.
pub struct Trial<I> {
    input: I,
    resources: Resources,
    context: TaskContext,
    shared: Shared,
    attempt: u32,
}

/// What the handler did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<O> {
    /// What it returned.
    pub result: Result<Reply<O>, Failure>,
    /// The notes that it reported, in order.
    pub progress: Vec<String>,
    /// What it told other agents, in order. Nothing was checked or sent, and no reply came.
    pub talk: Vec<Talk>,
}

impl<I> Trial<I> {
    /// The first attempt at a task, with an empty config.
    pub fn new(input: I) -> Self {
        Self {
            input,
            resources: Resources { config: json!({}), dir: PathBuf::from("."), ..Resources::default() },
            context: TaskContext::default(),
            shared: Shared::default(),
            attempt: 1,
        }
    }

    /// Sets what [`Task::config`] reads.
    #[must_use]
    pub fn config(mut self, config: Value) -> Self {
        self.resources.config = config;
        self
    }

    /// Sets [`Task::attempt`].
    #[must_use]
    pub fn attempt(self, attempt: u32) -> Self {
        Self { attempt, ..self }
    }

    /// Sets the request in [`Task::context`].
    #[must_use]
    pub fn request(mut self, request: Value) -> Self {
        self.context.request = Payload::new(request);
        self
    }

    /// Sets what [`Task::state`] reads.
    #[must_use]
    pub fn state(mut self, state: State, key: &str, value: Value) -> Self {
        self.shared.states.of(state).insert(key.to_owned(), value);
        self
    }

    /// Makes the task the first revision of `previous`.
    #[must_use]
    pub fn revision(mut self, feedback: Value, previous: Value) -> Self {
        self.context.revision = Some(Payload::new(json!({"round": 1, "feedback": feedback, "previous": previous})));
        self
    }

    /// Runs the handler to its end.
    pub async fn run<O, F: Future<Output = Result<Reply<O>, Failure>>>(
        self,
        handler: impl FnOnce(Task<I>) -> F,
    ) -> Outcome<O> {
        let (progress, mut reported) = tokio::sync::mpsc::channel(1 << 20);
        let run = new_id();
        let job = Job {
            address: Address { task: new_id(), attempt: self.attempt, ..Address::of_run(&run, &run) },
            step: None,
            input: Payload::default(),
            contract: None,
            context: self.context,
            shared: Some(Payload::of(&self.shared)),
            tokens_left: None,
            origin: None,
            activity: Arc::default(),
            trace: TraceParent::derive(None, &run),
            resources: Arc::new(self.resources),
            progress,
            cancelled: tokio_util::sync::CancellationToken::new(),
        };
        let activity = job.activity.clone();
        let result = handler(Task { input: self.input, job }).await;
        let sent = std::mem::take(&mut *lock(&activity.sent_messages));
        Outcome {
            result,
            talk: sent.into_iter().filter_map(|message| serde_json::from_value(message.talk).ok()).collect(),
            progress: std::iter::from_fn(|| reported.try_recv().ok()).filter_map(|progress| progress.note).collect(),
        }
    }
}

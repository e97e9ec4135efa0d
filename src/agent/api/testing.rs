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

use serde::Serialize;
use serde_json::{Value, json};

use super::answers::Answers;
pub use super::answers::AskedOperation;
use super::reply::{Failure, Reply};
use super::task::Task;
use crate::agent::host::job::{Job, Resources};
use crate::mail::Talk;
use crate::protocol::{Address, OperationResult, Payload, Replay, Shared, State, TaskContext, Usage, new_id};
use crate::sync::lock;
use crate::telemetry::TraceParent;

/// One task for a handler under test.
pub struct Trial<I> {
    input: I,
    resources: Resources,
    context: TaskContext,
    shared: Shared,
    attempt: u32,
    is_replay: bool,
    answers: Answers,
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
    /// The operations that it asked for, in order. A `first` is followed by its own.
    pub operations: Vec<AskedOperation>,
    /// The text that it emitted, in order.
    pub chunks: Vec<String>,
    /// The sum of the usage that it recorded.
    pub usage: Usage,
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
            is_replay: false,
            answers: Answers::default(),
        }
    }

    /// Makes [`Task::is_replay`] true.
    #[must_use]
    pub fn replay(self) -> Self {
        Self { is_replay: true, ..self }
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

    /// Gives the result of the operation with this name: the output of a call, the payload of a signal, or a person's
    /// answer. For a name that the handler uses several times, give one for each, in order.
    ///
    /// No operation takes real time. Without a given result, a sleep ends, a wait or a question reaches its timeout,
    /// and anything else fails. A `first` is won by the first of its operations that has a given result, or else by the
    /// shortest sleep or timeout.
    ///
    /// ```
    /// use muster::testing::Trial;
    /// use muster::{Failure, Reply, Task};
    ///
    /// async fn order(task: Task<u64>) -> Result<Reply<bool>, Failure> {
    ///     let receipt: String = task.call("charge", "pay", task.input).undo("refund").await?;
    ///     task.sleep("cool-off", "48h").await?;
    ///     let ship = task.ask("ship", "Ship it?").show(receipt).timeout("3d").await?;
    ///     Ok(Reply::new(ship.unwrap_or(false)))
    /// }
    ///
    /// # #[tokio::main] async fn main() {
    /// let outcome = Trial::new(250).answer("charge", "r-1").answer("ship", true).run(order).await;
    /// assert!(outcome.result.unwrap().output);
    /// assert_eq!(outcome.operations[0].undo.as_deref(), Some("refund"));
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the value cannot be written as JSON.
    #[must_use]
    #[track_caller]
    pub fn answer(mut self, name: &str, value: impl Serialize) -> Self {
        let output = Payload::new(crate::json::to_value(&value).expect("the answer must be JSON"));
        self.answers.give(name, OperationResult { output, ..OperationResult::default() });
        self
    }

    /// Like [`Self::answer`], for an operation that fails.
    #[must_use]
    pub fn failure(mut self, name: &str, failure: Failure) -> Self {
        self.answers.give(name, OperationResult { error: Some(failure.0), ..OperationResult::default() });
        self
    }

    /// Like [`Self::answer`], for a wait or a question that reaches its timeout, or a sleep that wins its `first`.
    #[must_use]
    pub fn timeout(mut self, name: &str) -> Self {
        self.answers.give(name, OperationResult { timed_out: true, ..OperationResult::default() });
        self
    }

    /// Runs the handler to its end. It is never suspended.
    pub async fn run<O, F: Future<Output = Result<Reply<O>, Failure>>>(
        self,
        handler: impl FnOnce(Task<I>) -> F,
    ) -> Outcome<O> {
        let (progress, mut reported) = tokio::sync::mpsc::channel(1 << 20);
        let run = new_id();
        let job = Job {
            address: Address { task: new_id(), attempt: self.attempt, ..Address::of_run(&run, &run) },
            suspensions: 0,
            step: None,
            input: Payload::default(),
            contract: None,
            context: self.context,
            shared: Some(Payload::of(&self.shared)),
            tokens_left: None,
            origin: None,
            replay: self.is_replay.then(|| Arc::new(Replay { is_replayed: true, ..Replay::default() })),
            activity: Arc::default(),
            trace: TraceParent::derive(None, &run),
            resources: Arc::new(self.resources),
            progress,
            cancelled: tokio_util::sync::CancellationToken::new(),
        };
        let activity = job.activity.clone();
        let mut answers = self.answers;
        let answer_all = async {
            loop {
                activity.operations.await_requests().await;
                answers.serve(&activity.operations);
            }
        };
        let result = tokio::select! {
            biased;
            result = handler(Task { input: self.input, job }) => result,
            never = answer_all => never,
        };
        activity.operations.close();
        answers.serve(&activity.operations);
        let reports: Vec<_> = std::iter::from_fn(|| reported.try_recv().ok()).collect();
        let usage = *lock(&activity.usage);
        let sent = std::mem::take(&mut *lock(&activity.sent_messages));
        Outcome {
            result,
            talk: sent.into_iter().filter_map(|message| serde_json::from_value(message.talk).ok()).collect(),
            progress: reports.iter().filter_map(|progress| progress.note.clone()).collect(),
            operations: answers.asked,
            chunks: activity.text.take_unsent(),
            usage,
        }
    }
}

//! Workflows in code, as a Rust handler sees them.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::operation::{Ask, Call, IntoDuration, Operation, WaitFor, payload_of};
use super::task::Task;
use crate::agent::host::checkpoints::current_work;
use crate::agent::host::operations::{milliseconds, unreadable_result};
use crate::agent::host::performing::Performed;
use crate::agent::kinds::rust::deserialize;
use crate::protocol::{Action, ErrorClass, Payload, Side, TaskError, Violation};

impl<I> Task<I> {
    /// Calls an agent, a workflow or a team in the agent's `calls`, as a step of this run that has the given name. See
    /// [`Operation`] for what a handler with operations must keep to.
    ///
    /// A call that fails gives a permanent [`Failure`](crate::Failure) with the callee's code. A result that is not a
    /// `T` gives a contract violation, which goes to a person if the handler returns it.
    ///
    /// ```no_run
    /// # async fn handle(task: muster::Task<String>) -> Result<(), muster::Failure> {
    /// let questions: Vec<String> = task.call("plan", "planner", &task.input).await?;
    /// let reads = questions.iter().map(|question| task.call::<String>("read", "reader", question));
    /// let notes = futures_util::future::try_join_all(reads).await?;
    /// let receipt: String = task.call("charge", "pay", notes.len()).undo("refund").await?;
    /// # Ok(()) }
    /// ```
    pub fn call<T: DeserializeOwned + 'static>(
        &self,
        name: impl AsRef<str>,
        target: impl Into<String>,
        input: impl Serialize,
    ) -> Operation<T, Call> {
        let action = payload_of("input", &input).map(|input| Action::Call { target: target.into(), input, undo: None });
        Operation::new(&self.job, name.as_ref(), action, |performed| {
            // A person may have accepted a recorded wait in place of this call, and that can have timed out.
            let result = performed.result.map(|output| Some(output.unwrap_or_default()));
            Ok(read(Performed { result, ..performed })?.expect("it has an output"))
        })
    }

    /// Sleeps, at no cost and through any restart. The time counts from when the handler first asked for it.
    ///
    /// ```no_run
    /// # async fn handle(task: muster::Task<()>) -> Result<(), muster::Failure> {
    /// task.sleep("cool-off", "48h").await?;
    /// # Ok(()) }
    /// ```
    pub fn sleep(&self, name: impl AsRef<str>, duration: impl IntoDuration) -> Operation<()> {
        let action = duration.into_duration().and_then(milliseconds).map(|duration_ms| Action::Sleep { duration_ms });
        Operation::new(&self.job, name.as_ref(), action, |performed| read::<Value>(performed).map(drop))
    }

    /// Takes the run's next signal of this name, whose payload must fit the schema of `T`. It gives `None` only at its
    /// timeout.
    ///
    /// ```no_run
    /// # async fn handle(task: muster::Task<()>) -> Result<(), muster::Failure> {
    /// let Some(cents) = task.wait_for::<u64>("paid").timeout("2d").await? else {
    ///     return Err(muster::Failure::permanent("nothing was paid"));
    /// };
    /// # Ok(()) }
    /// ```
    pub fn wait_for<T: DeserializeOwned + JsonSchema + 'static>(
        &self,
        name: impl AsRef<str>,
    ) -> Operation<Option<T>, WaitFor> {
        let action = Action::WaitFor { schema: schema_of::<T>(), timeout_ms: None };
        Operation::new(&self.job, name.as_ref(), Ok(action), read)
    }

    /// Asks a person, whose answer must fit the schema of `T`. It gives `None` only at its timeout.
    ///
    /// ```no_run
    /// # async fn handle(task: muster::Task<String>) -> Result<(), muster::Failure> {
    /// let answer = task.ask::<bool>("publish", "Publish this?").show(&task.input).timeout("3d").await?;
    /// # Ok(()) }
    /// ```
    pub fn ask<T: DeserializeOwned + JsonSchema + 'static>(
        &self,
        name: impl AsRef<str>,
        question: impl Into<String>,
    ) -> Operation<Option<T>, Ask> {
        let question = question.into();
        let action = Action::Ask { question, show: Payload::default(), schema: schema_of::<T>(), timeout_ms: None };
        Operation::new(&self.job, name.as_ref(), Ok(action), read)
    }

    /// Starts 1 to 16 operations, gives the result or the failure of the first to end, and cancels the rest. The winner
    /// is recorded, so every replay has the same one. One `first` cannot be inside another.
    ///
    /// ```no_run
    /// # async fn handle(task: muster::Task<String>) -> Result<(), muster::Failure> {
    /// let quote = task.call::<u64>("quote", "supplier", &task.input).map(Some);
    /// let too_late = task.sleep("too-late", "10m").map(|()| None);
    /// let price: Option<u64> = task.first("price", [quote, too_late]).await?;
    /// # Ok(()) }
    /// ```
    pub fn first<T: 'static, K>(
        &self,
        name: impl AsRef<str>,
        operations: impl IntoIterator<Item = Operation<T, K>>,
    ) -> Operation<T> {
        Operation::first(&self.job, name.as_ref(), operations)
    }

    /// Streams a piece of text to the clients that watch the run. The call never waits.
    ///
    /// After a suspension, what the handler has emitted before is not sent again. After a crash or a failed attempt,
    /// watchers drop the task's text, and get that of its finished [checkpoints](Self::once) again.
    pub fn emit(&self, text: impl AsRef<str>) {
        self.job.emit(&current_work(), text.as_ref());
    }

    /// Counts a call to a model that the handler has made with a client of its own, for the run's usage and its token
    /// budget. After a suspension, what the handler has recorded before is not counted again.
    pub fn record_usage(&self, input_tokens: u64, output_tokens: u64, cost: Option<f64>) {
        self.job.record_usage(&current_work(), input_tokens, output_tokens, cost);
    }
}

/// `None` for a type that takes any value.
fn schema_of<T: JsonSchema>() -> Option<Payload> {
    let generator = || SchemaSettings::draft2020_12().for_deserialize().into_generator();
    (T::schema_id() != Value::schema_id()).then(|| Payload::new(generator().into_root_schema_for::<T>().to_value()))
}

fn read<T: DeserializeOwned>(performed: Performed) -> Result<Option<T>, TaskError> {
    let Performed { name, contract, result, .. } = performed;
    let output = result.map_err(|error| match error.class {
        ErrorClass::ContractViolation => error,
        class => TaskError::new(class, &error.code, format!("the operation `{name}` failed: {}", error.message)),
    })?;
    let unreadable =
        |mismatch| unreadable_result(&name, Violation::new(Side::Output, contract.as_ref(), vec![mismatch]));
    output.map(|output| deserialize(&output).map_err(unreadable)).transpose()
}

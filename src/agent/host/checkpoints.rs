//! The methods of `Job` that read and store checkpoints.
//!
//! A checkpoint also holds the text and the usage of its work. A start that skips the work restores both from there.

use futures_util::TryFutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::job::Job;
use super::logs::secrets_of;
use crate::bus::{Checkpoint, Within, retry_forever};
use crate::manifest::env;
use crate::protocol::{Payload, TaskError, Usage, code};
use crate::sync::lock;
use crate::text::Secrets;

tokio::task_local! {
    /// Set while the work of a checkpoint is polled.
    static WITHIN: Within;
}

/// The checkpoints whose work the calling future is a part of. A worker says this itself in each line.
pub(crate) fn current_work() -> Within {
    WITHIN.try_with(Within::clone).unwrap_or_default()
}

fn invalid(name: &str, why: String) -> TaskError {
    TaskError::permanent(code::AGENT, format!("the value of checkpoint `{name}` {why}"))
}

impl Job {
    /// Does `work` unless the task has a checkpoint of this name. Returns the value, and the attempt that made it.
    pub fn once<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, TaskError>>,
    ) -> impl Future<Output = Result<(T, u32), TaskError>> {
        // Each future around the work would hold a copy of it, and a tool call is large enough to overflow the stack.
        let work = Box::pin(work).map_ok(|value| (value, None));
        self.once_with_record(name, work).map_ok(|(value, checkpoint)| (value, checkpoint.attempt))
    }

    /// Like [`Self::once`], for work that also gives the checkpoint's `record`.
    pub async fn once_with_record<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<(T, Option<String>), TaskError>>,
    ) -> Result<(T, Checkpoint), TaskError> {
        let _working = self.activity.operations.other_work();
        let within = current_work();
        let find_or_make = || async {
            if let Some(known) = self.read_checkpoint(name).await? {
                return Ok(known);
            }
            self.activity.text.retract(name);
            let (value, record) = WITHIN.scope(within.and(name), work).await?;
            let value =
                crate::json::to_value(&value).map_err(|error| invalid(name, format!("is not JSON: {error}")))?;
            self.store_checkpoint(name, value, record).await
        };
        let cell = lock(&self.activity.checkpoints).entry(name.to_owned()).or_default().clone();
        let checkpoint = cell.get_or_try_init(find_or_make).await?;
        self.restore(&within, name, checkpoint);
        let value = checkpoint.value.parse().map_err(|error| invalid(name, format!("has another type: {error}")))?;
        Ok((value, checkpoint.clone()))
    }

    /// What must be kept out of a record whose texts a handler has made: the agent's secrets, and the values of the
    /// variables in its `config`.
    #[cfg(feature = "model")]
    pub fn secrets(&self) -> Secrets {
        let Some(mailer) = &self.resources.mailer else { return Secrets::default() };
        let Some(agent) = mailer.project.system.agents.get(mailer.bus.identity()) else { return Secrets::default() };
        let mut secrets = secrets_of(&mailer.project, agent);
        env::values_in(&agent.config.to_string()).iter().for_each(|value| secrets.add_setting(value));
        secrets
    }

    /// The value of a checkpoint, if the task has it.
    #[cfg(feature = "model")]
    pub async fn find_checkpoint(&self, within: &Within, name: &str) -> Result<Option<Payload>, TaskError> {
        let found = self.read_checkpoint(name).await?;
        Ok(found.inspect(|found| self.restore(within, name, found)).map(|found| found.value))
    }

    /// Stores the value of work that a worker has done. Returns whichever value was stored first.
    #[cfg(feature = "cli")]
    pub async fn keep_checkpoint(&self, within: &Within, name: &str, value: Value) -> Result<Payload, TaskError> {
        let winner = self.store_checkpoint(name, value, None).await?;
        self.restore(within, name, &winner);
        Ok(winner.value)
    }

    /// Frees this process's copy of a checkpoint that the handler will not ask for again.
    #[cfg(feature = "model")]
    pub fn release_checkpoint(&self, name: &str) {
        lock(&self.activity.checkpoints).remove(name);
    }

    /// Adds the usage that a checkpoint holds, unless it has been added. That of an earlier attempt belongs to that
    /// attempt's result. The number in the address also counts suspensions, whose results carry usage like any other.
    pub fn add_usage_once(&self, within: &Within, checkpoint: &str, attempt: u32, usage: &Usage) {
        if attempt == self.address.attempt && lock(&self.activity.counted).insert(checkpoint.to_owned()) {
            self.add_usage(within, usage);
        }
    }

    pub(super) fn add_usage(&self, within: &Within, usage: &Usage) {
        lock(&self.activity.usage).add(usage);
        for name in within.names() {
            lock(&self.activity.usage_of_work).entry(name.clone()).or_default().add(usage);
        }
    }

    async fn read_checkpoint(&self, name: &str) -> Result<Option<Checkpoint>, TaskError> {
        let _working = self.activity.operations.other_work();
        let Some(bus) = self.bus() else { return Ok(None) };
        let found = retry_forever("read a checkpoint", || bus.checkpoints().get(&self.address, name)).await;
        found.map_err(|error| invalid(name, format!("cannot be read: {}", error.message())))
    }

    async fn store_checkpoint(
        &self,
        name: &str,
        value: Value,
        record: Option<String>,
    ) -> Result<Checkpoint, TaskError> {
        let _working = self.activity.operations.other_work();
        let text = Some(self.activity.text.text_of(name)).filter(|text| !text.is_empty() && self.address.is_in_run());
        let usage = lock(&self.activity.usage_of_work).get(name).copied();
        if usage.is_some() {
            lock(&self.activity.counted).insert(name.to_owned());
        }
        let text = text.map(|text| Payload::new(text.into()));
        let checkpoint = Checkpoint { attempt: self.address.attempt, value: Payload::new(value), text, usage, record };
        let Some(bus) = self.bus() else { return Ok(checkpoint) };
        bus.limits.admit(&checkpoint.value).map_err(|why| invalid(name, why))?;
        let stored = retry_forever("store a checkpoint", || bus.checkpoints().create(&self.address, name, &checkpoint));
        stored.await.map_err(|error| invalid(name, format!("cannot be kept: {}", error.message())))
    }

    fn restore(&self, within: &Within, name: &str, checkpoint: &Checkpoint) {
        let text = checkpoint.text.as_ref().map(Payload::value);
        self.activity.text.settle(within, name, text.as_ref().and_then(|text| text.as_str()).unwrap_or_default());
        if let Some(usage) = &checkpoint.usage {
            self.add_usage_once(within, name, checkpoint.attempt, usage);
        }
    }
}

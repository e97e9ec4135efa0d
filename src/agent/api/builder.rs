//! The entry point of an agent written in Rust.

use std::sync::Arc;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::reply::{Failure, Reply};
use super::task::Task;
use crate::agent::host::job::{Handler, Handlers};
use crate::agent::host::serve::serve;
use crate::agent::host::startup::{check_types, find_project};
use crate::agent::kinds::rust;
use crate::contract::Migration;
use crate::error::{Error, Result};
use crate::protocol::Message;

/// Starts describing the agent that the manifest calls `name`.
pub fn agent(name: impl Into<String>) -> Agent {
    Agent { name: name.into(), version: None, migrations: Vec::new(), on_message: None }
}

/// An agent that has yet to be given its handler.
///
/// Make one with [`agent()`], set any options, and call [`serve`](Self::serve) last, which runs until the process is
/// told to stop.
#[must_use = "an agent does nothing until it is served"]
pub struct Agent {
    name: String,
    version: Option<String>,
    /// Each has the name of its contract, and the major version that it starts from.
    migrations: Vec<(String, u64, Migration)>,
    on_message: Option<Result<Handler>>,
}

impl Agent {
    /// Names this version of the agent's code. Each result records the version, and a retry of a run repeats the steps
    /// that were done by another version. A `version` in the manifest overrides this one.
    ///
    /// ```no_run
    /// let agent = muster::agent("greeter").version(env!("CARGO_PKG_VERSION"));
    /// ```
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: Some(version.into()), ..self }
    }

    /// Converts payloads of major version `from` of a contract to major version `to`, in place of any migration file
    /// that starts at `from`. The converted payload is checked against the newer contract.
    ///
    /// ```no_run
    /// # use serde_json::{Value, json};
    /// let agent = muster::agent("greeter").migrate("person", 1, 2, |old: Value| {
    ///     let (first, last) = old["name"].as_str().and_then(|name| name.split_once(' ')).ok_or("no last name")?;
    ///     Ok(json!({"first": first, "last": last}))
    /// });
    /// ```
    pub fn migrate<A: DeserializeOwned, B: Serialize>(
        mut self,
        contract: &str,
        from: u64,
        to: u64,
        convert: impl Fn(A) -> Result<B, String> + Send + Sync + 'static,
    ) -> Self {
        let apply = move |old: Value| {
            let old = serde_json::from_value(old).map_err(|error| error.to_string())?;
            let caught = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| convert(old)));
            let new = caught.map_err(|_| "the migration panicked")??;
            crate::json::to_value(&new).map_err(|error| error.to_string())
        };
        self.migrations.push((contract.to_owned(), from, Migration { to, apply: Arc::new(apply) }));
        self
    }

    /// Handles each message that another agent sends. A message that the handler does not [`remember`](Task::remember)
    /// is ignored, unless the manifest's `remember` keeps it. Timeouts and retries work as they do for a task.
    ///
    /// ```no_run
    /// let agent = muster::agent("eve").on_message(|task| async move {
    ///     if task.input.sender == "adam" {
    ///         task.remember().await?;
    ///     }
    ///     Ok(())
    /// });
    /// ```
    pub fn on_message<F>(self, handler: impl Fn(Task<Message>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Failure>>,
    {
        Self { on_message: Some(rust::handler(move |task| handler(task).map_ok(Reply::new))), ..self }
    }

    /// Takes tasks until SIGTERM or Ctrl-C, then finishes those that are running.
    ///
    /// Each task runs on a thread of its own, so the handler may block. The agent refuses to start if its types
    /// disagree with its contract files. Started as `PROGRAM --contract accepts` or `--contract produces`, it
    /// prints the JSON Schema of that type instead.
    pub async fn serve<I, O, F>(self, handler: impl Fn(Task<I>) -> F + Send + Sync + 'static) -> Result<(), Error>
    where
        I: DeserializeOwned + JsonSchema,
        O: Serialize + JsonSchema,
        F: Future<Output = Result<Reply<O>, Failure>>,
    {
        let settings = SchemaSettings::draft2020_12();
        let input = settings.clone().for_deserialize().into_generator().into_root_schema_for::<I>().to_value();
        let output = settings.for_serialize().into_generator().into_root_schema_for::<O>().to_value();
        self.start(input, output, rust::handler(handler)?).await
    }

    /// Boxed, and not generic, so that the host is compiled once with the library and not again in every agent.
    fn start(self, input: Value, output: Value, task: Handler) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.check_and_serve(input, output, task))
    }

    async fn check_and_serve(self, input: Value, output: Value, task: Handler) -> Result<()> {
        let arguments: Vec<String> =
            std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
        match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["--contract", side @ ("accepts" | "produces")] => {
                println!("{:#}", if side == "accepts" { input } else { output });
                return Ok(());
            }
            ["--contract", ..] => {
                return Err(Error::usage("--contract takes one word").help("add `accepts` or `produces`"));
            }
            _ => {}
        }

        let mut project = find_project(None, &self.name)?;
        project.system.agent(&self.name)?;
        for (contract, from, migration) in self.migrations {
            if from >= migration.to || project.system.catalog.newest_of(&contract, migration.to).is_none() {
                let cause =
                    format!("the migration of `{contract}` from {from} to {} leads to no later version", migration.to);
                return Err(Error::usage(cause)
                    .help(format!("check the numbers, or add contracts/{contract}/{}.0.0.json", migration.to)));
            }
            project.system.catalog.add_migration(&contract, from, migration);
        }
        check_types(&project.system, &self.name, input, output)?;
        let handlers = Handlers { task, message: self.on_message.transpose()? };
        serve(Arc::new(project), &self.name, self.version.as_deref(), handlers).await
    }
}

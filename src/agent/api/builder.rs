//! The entry point of an agent written in Rust.

use std::sync::Arc;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::agent::host::job::{Handler, Handlers};
use crate::agent::kinds::rust;
use crate::agent::{Failure, Reply, Task, host};
use crate::contract::{Migration, Schema, diff};
use crate::error::{Error, Result};
use crate::protocol::Message;
use crate::spec::System;
use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;

/// Starts describing the agent that the manifest calls `name`.
pub fn agent(name: impl Into<String>) -> Agent {
    Agent { name: name.into(), version: None, lifts: Vec::new(), on_message: None }
}

/// An agent that has yet to be given its handler.
#[must_use = "an agent does nothing until it is served"]
pub struct Agent {
    name: String,
    version: Option<String>,
    lifts: Vec<(String, u64, Migration)>,
    on_message: Option<Result<Handler>>,
}

impl Agent {
    /// Names this version of the agent's code. Each result records it, and a retry of a run does the work of another
    /// version again. The manifest's `version` takes its place.
    ///
    /// ```no_run
    /// let agent = muster::agent("greeter").version(env!("CARGO_PKG_VERSION"));
    /// ```
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: Some(version.into()), ..self }
    }

    /// Lifts payloads of major version `from` of a contract to major version `to`, in place of any migration file
    /// that starts there. What it returns is checked against the newer contract.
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
        lift: impl Fn(A) -> Result<B, String> + Send + Sync + 'static,
    ) -> Self {
        let apply = move |old: Value| {
            let old = serde_json::from_value(old).map_err(|error| error.to_string())?;
            let lifted = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| lift(old)));
            crate::json::to_value(&lifted.map_err(|_| "the migration panicked")??).map_err(|error| error.to_string())
        };
        self.lifts.push((contract.to_owned(), from, Migration { to, apply: Arc::new(apply) }));
        self
    }

    /// Handles each message that another agent sends. One that the handler does not [`remember`](Task::remember) is
    /// ignored, unless the manifest's `remember` keeps it. Timeouts and retries are as for a task.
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

    /// Takes tasks until SIGTERM or Ctrl-C, then finishes those in hand.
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

        let mut project = crate::agent::find_project(None, &self.name)?;
        project.system.agent(&self.name)?;
        for (contract, from, lift) in self.lifts {
            if from >= lift.to || project.system.catalog.newest_of(&contract, lift.to).is_none() {
                let cause =
                    format!("the migration of `{contract}` from {from} to {} leads to no later version", lift.to);
                return Err(Error::usage(cause)
                    .help(format!("check the numbers, or add contracts/{contract}/{}.0.0.json", lift.to)));
            }
            project.system.catalog.add_migration(&contract, from, lift);
        }
        check_types(&project.system, &self.name, input, output)?;
        let handlers = Handlers { task, message: self.on_message.transpose()? };
        host::serve(Arc::new(project), &self.name, self.version.as_deref(), handlers).await
    }
}

/// Serde fills a field that a payload lacks with a default, and drops one that the type lacks, both in silence.
pub(crate) fn check_types(system: &System, name: &str, input: Value, output: Value) -> Result<()> {
    let ports = system.target(name)?;
    let inputs = ports.accepts.shapes(&system.catalog).map(|contract| (diff::Side::Input, &input, contract));
    for (side, schema, contract) in
        inputs.chain(ports.produces.iter().map(|contract| (diff::Side::Output, &output, contract)))
    {
        let faults =
            diff::disagreements(&Schema::compile(schema.clone()).map_err(Error::usage)?, &contract.schema, side);
        if !faults.is_empty() {
            let (which, flag) =
                if matches!(side, diff::Side::Input) { ("input", "accepts") } else { ("output", "produces") };
            let cause =
                format!("the {which} type of `{name}` disagrees with {}:\n  {}", contract.id, faults.join("\n  "));
            return Err(Error::usage(cause).help(format!(
                "change the type, add a migration, or start this program with `--contract {flag}` and save that as a new version"
            )));
        }
    }
    Ok(())
}

//! Runs a typed Rust handler so that nothing it does can hold up the replica.

use std::sync::Arc;

use futures_util::FutureExt;
use opentelemetry::context::FutureExt as _;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;
use tracing::Instrument;

use crate::agent::host::job::{Handler, Job};
use crate::agent::{Failure, Reply, Task};
use crate::error::{Error, Result};
use crate::json;
use crate::protocol::{Changes, Mismatch, Outcome, Payload, Side, Status, TaskError, Violation, code};

/// Handlers get a runtime apart from the one that renews leases, and each task a thread of its own in it.
struct Workshop(Option<Runtime>);

impl Drop for Workshop {
    /// A stuck handler must not keep the process from exiting.
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub(crate) fn handler<I, O, F>(handle: impl Fn(Task<I>) -> F + Send + Sync + 'static) -> Result<Handler>
where
    I: DeserializeOwned,
    O: Serialize,
    F: Future<Output = Result<Reply<O>, Failure>>,
{
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_name("muster-task")
        .max_blocking_threads(1 << 16)
        .build();
    let runtime =
        runtime.map_err(|error| Error::system(format!("cannot start threads for tasks: {error}")).caused_by(error))?;
    let (threads, workshop, handle) = (runtime.handle().clone(), Workshop(Some(runtime)), Arc::new(handle));
    Ok(Box::new(move |job: Job| {
        let _kept_alive = &workshop;
        let (handle, runtime, span) = (handle.clone(), threads.clone(), tracing::Span::current());
        let thread = threads.spawn_blocking(move || {
            let work = async { encode(handle(decode(job.clone())?).await.map_err(|failure| failure.0)?) };
            runtime.block_on(job.unless_cancelled(work.instrument(span).with_context(job.trace.context())))
        });
        thread.map(|joined| joined.unwrap_or_else(|error| Err(panicked(error))).unwrap_or_else(Outcome::failed)).boxed()
    }))
}

fn decode<I: DeserializeOwned>(job: Job) -> Result<Task<I>, TaskError> {
    if let Some(path) = json::is_misread_by_serde(&job.input.value()) {
        let expected = "no key that serde_json takes for syntax, as it does with `raw_value` or `arbitrary_precision`";
        let mismatch = Mismatch::new(path, expected, "a key that starts with `$serde_json::private::`");
        return Err(Violation::new(Side::Input, job.contract.as_ref(), vec![mismatch]).into());
    }
    let input = serde_path_to_error::deserialize(&*job.input.value()).map_err(|error| {
        let path = match error.path().to_string() {
            root if root == "." => "$".to_owned(),
            path if path.starts_with('[') => format!("${path}"),
            path => format!("$.{path}"),
        };
        // Serde words it as: invalid type: string "x", expected u32; or as: missing field `x`.
        let said = error.inner().to_string();
        let mismatch = match (said.strip_prefix("missing field `"), said.rsplit_once(", expected ")) {
            (Some(field), _) => Mismatch::new(format!("{path}.{}", field.trim_end_matches('`')), "a value", "nothing"),
            (_, Some((came, expected))) => {
                Mismatch::new(path, expected, came.split_once(": ").map_or(came, |(_, came)| came))
            }
            _ => Mismatch::new(path, "a value that the agent's type can hold", said),
        };
        Violation::new(Side::Input, job.contract.as_ref(), vec![mismatch])
    })?;
    Ok(Task { input, job })
}

fn encode<O: Serialize>(reply: Reply<O>) -> Result<Outcome, TaskError> {
    let output = json::to_value(&reply.output)
        .map_err(|error| TaskError::permanent(code::AGENT, format!("the output cannot be written as JSON: {error}")))?;
    let Reply { confidence, sources, caveats, partial, changes, .. } = reply;
    let status = if partial { Status::Partial } else { Status::Complete };
    Ok(Outcome {
        status,
        confidence,
        sources,
        caveats,
        changes: Changes::of(changes),
        ..Outcome::complete(Payload::new(output))
    })
}

/// A panic is a bug, and the same input would most likely meet it again.
pub(crate) fn panicked(error: tokio::task::JoinError) -> TaskError {
    let panic = error.try_into_panic().ok();
    let said = panic
        .as_ref()
        .and_then(|panic| panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied()));
    TaskError::permanent(code::PANIC, format!("the handler panicked: {}", said.unwrap_or("no message")))
}

//! Rust agents: wraps a typed function as a `Handler`. The function runs on threads of its own, so that nothing it does
//! can delay the replica.

use std::cell::Cell;
use std::sync::{Arc, Once};

use futures_util::FutureExt;
use opentelemetry::context::FutureExt as _;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Runtime;
use tracing::Instrument;

use crate::agent::api::reply::{Failure, Reply};
use crate::agent::api::task::Task;
use crate::agent::host::job::{Handler, Job, panic_error};
use crate::error::{Error, Result};
use crate::json;
use crate::protocol::{Changes, Mismatch, Outcome, Payload, Side, Status, TaskError, Violation, code};
use crate::sync::lock;

thread_local! {
    /// The place and the message of the last panic on this thread. Only a panic hook is told the place.
    static LAST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// Adds to the program's panic hook, which still runs.
fn record_panics() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let earlier_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            // A thread that is exiting may have dropped its locals.
            let _ = LAST_PANIC.try_with(|last| last.set(Some(panic.to_string())));
            earlier_hook(panic);
        }));
    });
}

/// Puts the place of a panic into the job's log, if one unwinds the handler's thread.
struct PanicLogger<'a>(&'a Job);

impl Drop for PanicLogger<'_> {
    fn drop(&mut self) {
        if let Some(panic) = LAST_PANIC.take().filter(|_| std::thread::panicking()) {
            lock(&self.0.activity.log).set_traceback(panic);
        }
    }
}

/// The runtime of the handlers, which is separate from the one that renews leases. Each task gets its own thread in it.
struct HandlerRuntime(Option<Runtime>);

impl Drop for HandlerRuntime {
    /// A stuck handler must not keep the process from exiting.
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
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
    record_panics();
    let threads = runtime.handle().clone();
    let owned_runtime = HandlerRuntime(Some(runtime));
    let handle = Arc::new(handle);
    Ok(Box::new(move |job: Job| {
        // This moves the runtime into the closure, so that it lives as long as the handler.
        let _keep_alive = &owned_runtime;
        let handle = handle.clone();
        let runtime = threads.clone();
        let span = tracing::Span::current();
        let thread = threads.spawn_blocking(move || {
            let _panic_logger = PanicLogger(&job);
            let work = async { encode(handle(decode(job.clone())?).await.map_err(|failure| failure.0)?) };
            let work = job.activity.operations.watch(work);
            runtime.block_on(job.unless_cancelled(work.instrument(span).with_context(job.trace.context())))
        });
        thread
            .map(|joined| joined.unwrap_or_else(|error| Err(panic_error(error))).unwrap_or_else(Outcome::failed))
            .boxed()
    }))
}

fn decode<I: DeserializeOwned>(job: Job) -> Result<Task<I>, TaskError> {
    let input = deserialize(&job.input.value())
        .map_err(|mismatch| Violation::new(Side::Input, job.contract.as_ref(), vec![mismatch]))?;
    Ok(Task { input, job })
}

/// Reads a value as a type of the handler.
pub(crate) fn deserialize<T: DeserializeOwned>(value: &Value) -> Result<T, Mismatch> {
    if let Some(path) = json::find_misread_by_serde(value) {
        let expected = "no key that serde_json takes for syntax, as it does with `raw_value` or `arbitrary_precision`";
        return Err(Mismatch::new(path, expected, "a key that starts with `$serde_json::private::`"));
    }
    serde_path_to_error::deserialize(value).map_err(|error| mismatch_of(&error))
}

/// Describes an error of serde in the same form as a violation of a contract.
fn mismatch_of(error: &serde_path_to_error::Error<serde_json::Error>) -> Mismatch {
    let path = match error.path().to_string() {
        root if root == "." => "$".to_owned(),
        path if path.starts_with('[') => format!("${path}"),
        path => format!("$.{path}"),
    };
    // Serde's messages look like: missing field `x`. Or like: invalid type: string "x", expected u32.
    let message = error.inner().to_string();
    if let Some(field) = message.strip_prefix("missing field `") {
        Mismatch::new(format!("{path}.{}", field.trim_end_matches('`')), "a value", "nothing")
    } else if let Some((actual, expected)) = message.rsplit_once(", expected ") {
        Mismatch::new(path, expected, actual.split_once(": ").map_or(actual, |(_, actual)| actual))
    } else {
        Mismatch::new(path, "a value that the agent's type can hold", message)
    }
}

fn encode<O: Serialize>(reply: Reply<O>) -> Result<Outcome, TaskError> {
    let output = json::to_value(&reply.output)
        .map_err(|error| TaskError::permanent(code::AGENT, format!("the output cannot be written as JSON: {error}")))?;
    let Reply { confidence, is_certain, sources, caveats, partial, changes, .. } = reply;
    let status = if partial { Status::Partial } else { Status::Complete };
    Ok(Outcome {
        status,
        confidence,
        is_certain,
        sources,
        caveats,
        changes: Changes::of(changes),
        ..Outcome::complete(Payload::new(output))
    })
}

//! What a worker may ask its host to do for a job.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::history;
use crate::agent::host::job::Job;
use crate::bus::Within;
use crate::mail::Standing;
use crate::protocol::{TaskError, code};

/// The variants are the methods of the protocol. `Checkpoint` reads a checkpoint, and `Keep` stores one.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Talk(Value),
    AwaitReply {
        question: String,
        timeout_seconds: f64,
    },
    Memories {},
    Mark {
        message_id: String,
        status: Standing,
    },
    Remember {},
    Start {
        target: String,
        input: Value,
    },
    Tick {},
    History {
        last: Option<usize>,
    },
    Checkpoint {
        name: String,
        /// Whether the worker will do the checkpoint's work if there is none.
        #[serde(default)]
        begin: bool,
        #[serde(default)]
        within: Vec<String>,
    },
    Keep {
        name: String,
        value: Value,
        #[serde(default)]
        within: Vec<String>,
    },
}

/// The prefix keeps a worker's checkpoints apart from those of the host.
fn own_checkpoint(name: &str) -> String {
    format!("own/{name}")
}

pub(super) fn own_checkpoints(names: Vec<String>) -> Within {
    names.iter().map(|name| own_checkpoint(name)).collect()
}

/// Performs one `call` of a worker, and returns the value for its `answer`.
pub(super) async fn perform(job: &Job, method: &str, params: Option<Value>) -> Result<Value, TaskError> {
    let cannot_call = |why: String| TaskError::permanent(code::AGENT, format!("cannot call `{method}`: {why}"));
    let request = serde_json::from_value(json!({method: params.unwrap_or_else(|| json!({}))}));
    Ok(match request.map_err(|error| cannot_call(error.to_string()))? {
        Request::Talk(talk) => json!(job.talk(&talk, None).await?),
        Request::AwaitReply { question, timeout_seconds } => {
            let timeout =
                Duration::try_from_secs_f64(timeout_seconds).map_err(|error| cannot_call(error.to_string()))?;
            json!(job.await_reply(&question, timeout).await?)
        }
        Request::Memories {} => json!(job.memories(usize::MAX).await?),
        Request::Mark { message_id, status } => json!(job.mark(&message_id, status, None).await?),
        Request::Remember {} => json!(job.remember(None).await?),
        Request::Start { target, input } => json!(job.start(&target, input).await?),
        Request::Tick {} => json!(job.tick().await?),
        Request::History { last } => history::recall(job, last.unwrap_or(usize::MAX)).await?.into(),
        Request::Checkpoint { name, begin, within } => {
            let name = own_checkpoint(&name);
            let found = job.find_checkpoint(&own_checkpoints(within), &name).await?;
            if begin && found.is_none() {
                job.activity.text.retract(&name);
            }
            json!(found.map(|value| json!({"value": value.value()})))
        }
        Request::Keep { name, value, within } => {
            json!({"value": job.keep_checkpoint(&own_checkpoints(within), &own_checkpoint(&name), value).await?.value()})
        }
    })
}

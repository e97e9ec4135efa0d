//! What a worker may ask its host to do for a job.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::agent::host::job::Job;
use crate::bus::retry_forever;
use crate::mail::Standing;
use crate::protocol::{TaskError, code};

/// The variants are the methods of the protocol. `Checkpoint` reads a checkpoint, and `Keep` stores one.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Talk(Value),
    AwaitReply { question: String, timeout_seconds: f64 },
    Memories {},
    Mark { message_id: String, status: Standing },
    Remember {},
    Start { target: String, input: Value },
    Tick {},
    Checkpoint { name: String },
    Keep { name: String, value: Value },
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
        Request::Checkpoint { name } => {
            let Some(bus) = job.bus() else { return Ok(Value::Null) };
            let name = format!("own/{name}");
            let found = retry_forever("read a checkpoint", || bus.checkpoints().get(&job.address, &name)).await;
            json!(
                found
                    .map_err(|error| cannot_call(error.to_string()))?
                    .map(|checkpoint| json!({"value": checkpoint.value.value()}))
            )
        }
        Request::Keep { name, value } => {
            json!({"value": job.once(&format!("own/{name}"), async { Ok(value) }).await?.0})
        }
    })
}

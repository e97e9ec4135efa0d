//! The tools that a model agent may call: Muster's own, and those of its MCP servers.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::agent::host::job::Job;
use crate::chat::{Tool, ToolCall, match_name, quoted};
use crate::mail::Standing;
use crate::model::{ToolOutput, Toolbox};
use crate::protocol::{State, TaskError, code};
use crate::spec::{MARK_MEMORY, REMEMBER, TALK, UPDATE_STATE};

/// The longest that a model may wait for a reply.
const LONGEST_WAIT: f64 = 3600.0;

pub(crate) struct Kit<'a> {
    pub toolbox: &'a Toolbox,
    /// The names of those of Muster's own tools that it has.
    pub own: Vec<&'a str>,
    pub audience: &'a [String],
}

/// The arguments of `update_state`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Update {
    pub state: State,
    pub changes: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Mark {
    message_id: String,
    status: Standing,
}

impl Kit<'_> {
    pub async fn tools(&self) -> Result<Vec<Tool>, TaskError> {
        let mut tools = self.toolbox.tools().await.map_err(|error| error.into_fault(code::TOOL))?;
        tools.retain(|tool| !self.own.contains(&tool.name.as_str()));
        Ok(tools.into_iter().chain(self.own.iter().map(|name| self.describe(name))).collect())
    }

    fn describe(&self, name: &str) -> Tool {
        let of = |kind: &str, description: &str| json!({"type": kind, "description": description});
        let one_of = |choices: Value| json!({"type": "string", "enum": choices});
        let (description, properties, required) = match name {
            UPDATE_STATE => (
                "Changes keys of a shared state, once your task is done.",
                json!({
                    "state": one_of(json!([State::Session, State::Team, State::Workflow])),
                    "changes": of("object", "The keys to set; null removes one"),
                }),
                json!(["state", "changes"]),
            ),
            TALK => (
                "Sends a short message to another agent. Success means that it is queued, not that it is read or believed.",
                json!({
                    "to": one_of(json!(self.audience)),
                    "kind": one_of(json!(["inform", "question", "reply"])),
                    "content": {"type": "string"},
                    "reply_to": of("string", "For a reply: the id of the message that it answers"),
                    "after_ticks": of("integer", "Holds it back for this many ticks"),
                    "after_seconds": of("number", "Holds it back for this long"),
                    "wait_seconds": of("number", "For a question: how long to wait for the reply"),
                }),
                json!(["to", "kind", "content"]),
            ),
            MARK_MEMORY => (
                "Records that you have checked one of your memories yourself.",
                json!({"message_id": {"type": "string"}, "status": one_of(json!([Standing::Verified, Standing::Refuted]))}),
                json!(["message_id", "status"]),
            ),
            _ => ("Keeps the message that you have received as an unverified memory.", json!({}), json!([])),
        };
        let parameters =
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
        Tool { name: name.to_owned(), description: description.to_owned(), parameters }
    }

    /// The change that a call asks for, if it is a sound `update_state`.
    pub fn update(&self, call: &ToolCall) -> Option<Update> {
        let arguments =
            call.arguments.as_ref().ok().filter(|_| call.name == UPDATE_STATE && self.own.contains(&UPDATE_STATE))?;
        Update::deserialize(arguments).ok()
    }

    /// What the model can put right comes back as an output with `is_error`.
    pub async fn call(&self, job: &Job, call: &ToolCall) -> Result<ToolOutput, TaskError> {
        let said = match &call.arguments {
            Err(why) => Err(why.clone()),
            Ok(arguments) if self.own.contains(&call.name.as_str()) => {
                own_call(job, call, arguments.clone(), self.audience).await
            }
            Ok(arguments) => {
                return self
                    .toolbox
                    .call(&call.name, arguments.clone())
                    .await
                    .map_err(|error| error.into_fault(code::TOOL));
            }
        };
        Ok(said.map_or_else(|why| ToolOutput::error(&why), |content| ToolOutput { content, is_error: false }))
    }
}

async fn own_call(job: &Job, call: &ToolCall, mut arguments: Value, audience: &[String]) -> Result<String, String> {
    let (id, words) = (Some(call.id.as_str()), |fault: TaskError| fault.message);
    match call.name.as_str() {
        TALK => {
            let wait = arguments.as_object_mut().and_then(|fields| fields.shift_remove("wait_seconds")?.as_f64());
            if let Some(Value::String(to)) = arguments.get_mut("to")
                && let Some(name) = match_name(to, audience.iter().map(String::as_str))
            {
                name.clone_into(to);
            }
            let message = job.talk(&arguments, id).await.map_err(words)?;
            let queued = format!("Queued as {}, for tick {}.", message.id, message.deliver_tick);
            let Some(wait) = wait.filter(|wait| *wait > 0.0) else { return Ok(queued) };
            Ok(
                match job
                    .await_reply(&message.id, Duration::from_secs_f64(wait.min(LONGEST_WAIT)))
                    .await
                    .map_err(words)?
                {
                    Some(reply) => format!("{queued} {}", quoted("message", "The reply", &reply)),
                    None => format!("{queued} No reply came in time."),
                },
            )
        }
        MARK_MEMORY => {
            let Mark { message_id, status } = serde_json::from_value(arguments).map_err(|error| error.to_string())?;
            job.mark(&message_id, status, id).await.map(|_| format!("It is {status}.")).map_err(words)
        }
        REMEMBER => job.remember(id).await.map(|_| "Kept.".to_owned()).map_err(words),
        _ => Update::deserialize(&arguments).map(|_| "Noted.".to_owned()).map_err(|error| error.to_string()),
    }
}

//! The methods of `Job` with which any kind of handler sends messages and uses its memories.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::job::{Job, SentMessage};
use crate::bus::retry_forever;
use crate::contract::Lane;
use crate::error::Error;
use crate::mail::{Mailer, Memory, Occasion, SendContext, Standing, Talk};
use crate::pause::Pause;
use crate::protocol::{Address, Body, LEADER, Message, Payload, TaskBody, TaskError, code, id_of, owner_of};
use crate::run::{dry_run, request_digest};
use crate::sync::lock;
use crate::text::clip;

fn agent_error(error: Error) -> TaskError {
    TaskError::permanent(code::AGENT, error.to_string())
}

impl Job {
    /// Describes this job as the cause of a message or of an event. `tool_call` is the id of a model's tool call.
    pub fn send_context(&self, tool_call: Option<&str>) -> SendContext<'_> {
        let cause = Occasion {
            run_id: self.address.is_in_run().then(|| self.address.run.clone()),
            task_id: Some(self.address.task.clone()),
            tool_call_id: tool_call.map(|id| clip(id, 200)),
            message_id: self.origin.as_ref().map(|origin| origin.message_id.clone()),
            trace_id: Some(self.trace.trace_id()),
        };
        let teammates = self.shared().team.as_ref().map_or(&[][..], |team| &team.members);
        SendContext { cause, origin: self.origin.as_ref(), trace: Some(self.trace), teammates }
    }

    fn mailer(&self) -> Result<&Mailer, TaskError> {
        self.resources
            .mailer
            .as_deref()
            .ok_or_else(|| TaskError::permanent(code::AGENT, "this needs a broker, and a unit test has none"))
    }

    /// In a unit test and in a replay, no message is sent, and so no reply comes.
    fn mailer_that_sends(&self) -> Option<&Mailer> {
        self.resources.mailer.as_deref().filter(|_| self.replay.is_none())
    }

    /// Sends a message. Its id is derived from the task and from the message itself, so another attempt at the task
    /// does not send it twice.
    pub async fn talk(&self, talk: &Value, tool_call: Option<&str>) -> Result<Message, TaskError> {
        let key = json!([
            talk["to"],
            talk["kind"].as_str().unwrap_or("inform"),
            talk["content"],
            talk["reply_to"],
            tool_call
        ]);
        // A handler may send the same message more than once on purpose, and each copy needs an id of its own.
        let repeat = {
            let mut sent = lock(&self.activity.sent_messages);
            sent.push(SentMessage { key: key.clone(), talk: talk.clone() });
            sent.iter().filter(|earlier| earlier.key == key).count()
        };
        let Some(mailer) = self.mailer_that_sends() else {
            let talk = Talk::deserialize(talk).map_err(|error| TaskError::permanent(code::AGENT, error.to_string()))?;
            let sender = self.bus().map_or("test", |bus| bus.identity());
            return Ok(talk.draft(&id_of(sender, &(key, repeat)), sender, 0));
        };
        let id = id_of(mailer.bus.identity(), &(&self.address.task, key, repeat));
        mailer.talk(&id, talk, &self.send_context(tool_call)).await.map_err(agent_error)?.map_err(|(code, why)| {
            let message = format!("the message was refused: {why}");
            match code {
                "rate_limit" | "inbox_full" => TaskError::retryable(code, message),
                _ => TaskError::permanent(code, message),
            }
        })
    }

    /// Returns `None` if no reply comes in time. The task's own timeout is paused during the wait.
    pub async fn await_reply(&self, question: &str, timeout: Duration) -> Result<Option<Message>, TaskError> {
        let Some(mailer) = self.mailer_that_sends() else { return Ok(None) };
        if owner_of(question) != Some(mailer.bus.identity()) {
            return Err(TaskError::permanent(
                code::AGENT,
                "a reply can be awaited only to one of the agent's own messages",
            ));
        }
        let _pause = Pause::new(&self.activity.waiting);
        match tokio::time::timeout(timeout, mailer.await_reply(question)).await {
            Ok(reply) => reply.map(Some).map_err(agent_error),
            Err(_) => Ok(None),
        }
    }

    pub async fn memories(&self, limit: usize) -> Result<Vec<Memory>, TaskError> {
        let Some(mailer) = &self.resources.mailer else { return Ok(Vec::new()) };
        mailer.memories(limit).await.map_err(agent_error)
    }

    /// The memories that are shown unasked to `exec` and `model` agents, up to `messages.recall` of them. Returns
    /// `None` if no agent may talk to this one.
    pub async fn recall(&self) -> Result<Option<Vec<Memory>>, TaskError> {
        match self.resources.mailer.as_ref().filter(|_| self.resources.is_listener) {
            Some(mailer) => self.memories(mailer.project.system.messages.recall).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn mark(&self, id: &str, status: Standing, tool_call: Option<&str>) -> Result<Memory, TaskError> {
        if self.replay.is_some() {
            let memory = self.memories(usize::MAX).await?.into_iter().find(|memory| memory.message_id == id);
            let unknown = || TaskError::permanent(code::AGENT, format!("there is no memory `{}`", clip(id, 200)));
            return Ok(Memory { status, ..memory.ok_or_else(unknown)? });
        }
        self.mailer()?.mark(id, status, &self.send_context(tool_call).cause).await.map_err(agent_error)
    }

    pub async fn tick(&self) -> Result<u64, TaskError> {
        let Some(mailer) = &self.resources.mailer else { return Ok(0) };
        mailer.tick().await.map_err(agent_error)
    }

    /// The message that this job handles. In a task, it returns an error that names `action`.
    fn message(&self, action: &str) -> Result<Message, TaskError> {
        let message = self.input.parse().ok().filter(|_| !self.address.is_in_run());
        message.ok_or_else(|| TaskError::permanent(code::AGENT, format!("`{action}` is for the handler of a message")))
    }

    pub async fn remember(&self, tool_call: Option<&str>) -> Result<Memory, TaskError> {
        self.mailer()?
            .remember(&self.message("remember")?, &self.send_context(tool_call).cause)
            .await
            .map_err(agent_error)
    }

    /// Starts a run from the handler of a message. The same message, target and input give the same run.
    pub async fn start(&self, target: &str, input: Value) -> Result<String, TaskError> {
        let mailer = self.mailer()?;
        let message = self.message("start")?;
        let input = Payload::new(input);
        let system = &mailer.project.system;
        let name = mailer.bus.identity();
        if !system.agent(name).map_err(agent_error)?.message_policy.may_start.iter().any(|allowed| allowed == target) {
            return Err(TaskError::permanent(
                code::REFUSED,
                format!("`{name}` may not start `{target}`; that takes an entry in its `may_start`"),
            ));
        }
        let contract = dry_run(system, target, &input).map_err(|error| {
            TaskError::permanent(&error.code, format!("cannot start `{target}`: {}", error.message))
        })?;
        let run = id_of(name, &(&message.id, request_digest(target, &input)));
        let task = TaskBody {
            input,
            contract,
            target: Some(target.to_owned()),
            origin: self.origin.clone(),
            ..TaskBody::default()
        };
        let lane = Lane::runs(0);
        let address = Address::of_run(&run, &run);
        let trace = self.trace.to_string();
        let send = || {
            mailer.bus.inboxes().send(
                LEADER,
                &lane,
                &address,
                Body::Task(Box::new(task.clone())),
                Some(&trace),
                Some(&run),
            )
        };
        retry_forever("start a run", send).await.map_err(agent_error)?;
        mailer.record_consequence("started", &run, &self.send_context(None)).await.map_err(agent_error)?;
        Ok(run)
    }
}

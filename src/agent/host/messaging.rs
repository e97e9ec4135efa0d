//! What any kind of handler can do with messages and memory.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::job::Job;
use crate::bus::retry_forever;
use crate::contract::Lane;
use crate::error::Error;
use crate::mail::{Mailer, Memory, Occasion, SendContext, Standing, Talk};
use crate::pause::Pause;
use crate::protocol::{Address, Body, LEADER, Message, Payload, TaskBody, TaskError, code, id_of, owner_of};
use crate::sync::lock;

fn fault(error: Error) -> TaskError {
    TaskError::permanent(code::AGENT, error.to_string())
}

impl Job {
    pub fn speaker(&self, tool_call: Option<&str>) -> SendContext<'_> {
        let cause = Occasion {
            run_id: self.address.is_in_run().then(|| self.address.run.clone()),
            task_id: Some(self.address.task.clone()),
            tool_call_id: tool_call.map(|id| crate::text::clip(id, 200)),
            message_id: self.origin.as_ref().map(|origin| origin.message_id.clone()),
            trace_id: Some(self.trace.trace_id()),
        };
        let fellows = self.shared().team.as_ref().map_or(&[][..], |team| &team.members);
        SendContext { cause, origin: self.origin.as_ref(), trace: Some(self.trace), fellows }
    }

    fn post(&self) -> Result<&Mailer, TaskError> {
        self.setting
            .post
            .as_deref()
            .ok_or_else(|| TaskError::permanent(code::AGENT, "this needs a broker, and a unit test has none"))
    }

    /// The id of a message follows from the task and from what is said, so another attempt says nothing twice.
    pub async fn talk(&self, talk: &Value, tool_call: Option<&str>) -> Result<Message, TaskError> {
        let words = json!([
            talk["to"],
            talk["kind"].as_str().unwrap_or("inform"),
            talk["content"],
            talk["reply_to"],
            tool_call
        ]);
        let repeat = {
            let mut said = lock(&self.tally.said);
            said.push((words.clone(), talk.clone()));
            said.iter().filter(|(earlier, _)| *earlier == words).count()
        };
        let Some(post) = &self.setting.post else {
            let talk = Talk::deserialize(talk).map_err(|error| TaskError::permanent(code::AGENT, error.to_string()))?;
            return Ok(talk.draft(&id_of("test", &(words, repeat)), "test", 0));
        };
        let id = id_of(post.bus.identity(), &(&self.address.task, words, repeat));
        post.talk(&id, talk, &self.speaker(tool_call)).await.map_err(fault)?.map_err(|(code, why)| {
            let refusal =
                if matches!(code, "rate_limit" | "inbox_full") { TaskError::retryable } else { TaskError::permanent };
            refusal(code, format!("the message was refused: {why}"))
        })
    }

    /// The task's own timeout stands still meanwhile.
    pub async fn await_reply(&self, question: &str, patience: Duration) -> Result<Option<Message>, TaskError> {
        let Some(post) = &self.setting.post else { return Ok(None) };
        if owner_of(question) != Some(post.bus.identity()) {
            return Err(TaskError::permanent(
                code::AGENT,
                "a reply can be awaited only to one of the agent's own messages",
            ));
        }
        let _pause = Pause::new(&self.tally.waiting);
        tokio::time::timeout(patience, post.await_reply(question)).await.ok().transpose().map_err(fault)
    }

    pub async fn memories(&self, most: usize) -> Result<Vec<Memory>, TaskError> {
        let Some(post) = &self.setting.post else { return Ok(Vec::new()) };
        post.memories(most).await.map_err(fault)
    }

    /// As many memories as an agent that cannot ask for them is shown. `None` if nobody may talk to it.
    pub async fn recall(&self) -> Result<Option<Vec<Memory>>, TaskError> {
        match self.setting.post.as_ref().filter(|_| self.setting.listens) {
            Some(post) => self.memories(post.project.system.messages.recall).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn mark(&self, id: &str, status: Standing, tool_call: Option<&str>) -> Result<Memory, TaskError> {
        self.post()?.mark(id, status, &self.speaker(tool_call).cause).await.map_err(fault)
    }

    pub async fn tick(&self) -> Result<u64, TaskError> {
        let Some(post) = &self.setting.post else { return Ok(0) };
        post.tick().await.map_err(fault)
    }

    /// The message that this job is the handling of.
    fn message(&self, action: &str) -> Result<Message, TaskError> {
        let message = self.input.parse().ok().filter(|_| !self.address.is_in_run());
        message.ok_or_else(|| TaskError::permanent(code::AGENT, format!("`{action}` is for the handler of a message")))
    }

    pub async fn remember(&self, tool_call: Option<&str>) -> Result<Memory, TaskError> {
        self.post()?.remember(&self.message("remember")?, &self.speaker(tool_call).cause).await.map_err(fault)
    }

    /// Starts a run because of a message. The same target and input give the same run.
    pub async fn start(&self, target: &str, input: Value) -> Result<String, TaskError> {
        let (post, message, input) = (self.post()?, self.message("start")?, Payload::new(input));
        let (system, name) = (&post.project.system, post.bus.identity());
        if !system.agent(name).map_err(fault)?.message_policy.may_start.iter().any(|allowed| allowed == target) {
            return Err(TaskError::permanent(
                code::REFUSED,
                format!("`{name}` may not start `{target}`; that takes an entry in its `may_start`"),
            ));
        }
        let contract = crate::run::dry_run(system, target, &input).map_err(|fault| {
            TaskError::permanent(&fault.code, format!("cannot start `{target}`: {}", fault.message))
        })?;
        let run = id_of(name, &(&message.id, crate::run::request_digest(target, &input)));
        let task = TaskBody {
            input,
            contract,
            target: Some(target.to_owned()),
            origin: self.origin.clone(),
            ..TaskBody::default()
        };
        let (lane, address, trace) = (Lane::runs(0), Address::of_run(&run, &run), self.trace.to_string());
        let send = || {
            post.bus.inboxes().send(
                LEADER,
                &lane,
                &address,
                Body::Task(Box::new(task.clone())),
                Some(&trace),
                Some(&run),
            )
        };
        retry_forever("start a run", send).await.map_err(fault)?;
        post.record_consequence("started", &run, &self.speaker(None)).await.map_err(fault)?;
        Ok(run)
    }
}

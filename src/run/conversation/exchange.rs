//! A run as one turn of its session: the request, what people were asked on the way, and the answer. The HTTP API gives
//! these types as JSON, so you may add fields, but never change one.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::protocol::{Answer, LEADER, Payload, Ruling, Status, Timestamp, Usage};
use crate::run::{Run, RunStatus, Waiting};

/// A run's request and its answer, without its results. A value that is too long is cut short to a string.
#[derive(Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "Exchange")]
pub(crate) struct RunExchange {
    pub run_id: String,
    pub target: String,
    pub status: RunStatus,
    #[schemars(with = "Timestamp")]
    pub created_at: String,
    #[schemars(with = "Option<Timestamp>")]
    pub finished_at: Option<String>,
    pub input: Value,
    /// Null until it is complete or partial.
    pub output: Value,
    /// Why it has failed or was cancelled.
    pub error: Option<String>,
    pub caveats: Vec<String>,
    pub usage: Option<Usage>,
    /// The first 50 waits that were answered or have timed out, those of nested runs too, oldest first.
    pub settled: Vec<SettledWait>,
    /// The first 50 open waits.
    pub waiting: Vec<Waiting>,
    pub waiting_total: usize,
    /// The first 20 teams and tasks in it that have called a model, or may still do so.
    pub conversations: Vec<ConversationPlace>,
    /// Whether `settled` or `conversations` may lack entries, because the run has too many, or too many nested runs.
    pub is_abridged: bool,
}

/// An approval, a question or an escalation that has been settled.
#[derive(Debug, Serialize, JsonSchema)]
pub(crate) struct SettledWait {
    pub id: String,
    /// `approval`, `escalation` or `question`.
    pub kind: &'static str,
    /// In words. For a question, it is the question.
    pub reason: String,
    #[schemars(with = "Timestamp")]
    pub since: String,
    /// What the person was shown.
    pub payload: Value,
    /// `approve`, `reject`, `retry`, `supply`, `fail`, `answer` or `timeout`.
    pub ruling: &'static str,
    pub by: Option<String>,
    /// The reason that the person gave.
    pub comment: Option<String>,
    /// The answer to a question, or the payload that the person has put in place of the one shown.
    pub answer: Value,
}

/// Where a conversation is.
#[derive(Debug, Serialize, JsonSchema)]
pub(crate) struct ConversationPlace {
    pub run_id: String,
    /// Null for the conversation of a team.
    pub task_id: Option<String>,
    pub agent: String,
}

/// A [`SettledWait`] whose payloads have yet to be loaded.
pub(crate) struct Settled {
    pub wait: SettledWait,
    pub since: Timestamp,
    pub payload: Payload,
    pub answer: Option<Payload>,
}

impl Run {
    /// The exchange without its payloads, its waits and its conversations.
    pub fn exchange_outline(&self) -> RunExchange {
        let outcome = self.finished.as_ref().map(|finished| &finished.outcome);
        RunExchange {
            run_id: self.start.run_id.clone(),
            target: self.start.target.clone(),
            status: self.status(),
            created_at: self.start.created_at.to_string(),
            finished_at: self.finished.as_ref().map(|finished| finished.at.to_string()),
            error: outcome.and_then(|outcome| outcome.task_error()).map(|error| error.message),
            caveats: outcome.map(|outcome| outcome.caveats.clone()).unwrap_or_default(),
            usage: self.usage.if_any(),
            ..RunExchange::default()
        }
    }

    pub fn final_output(&self) -> Option<&Payload> {
        let outcome = &self.finished.as_ref()?.outcome;
        (outcome.status != Status::Failed).then_some(&outcome.output)
    }

    pub fn settled_waits(&self) -> impl Iterator<Item = Settled> {
        let settled = self.waits.iter().enumerate().filter(|(_, state)| state.answer.is_some() || state.timed_out);
        settled.map(|(number, state)| {
            let answer = state.answer.as_ref();
            let wait = SettledWait {
                id: format!("{}:{number}", self.start.run_id),
                kind: state.wait.kind.group(),
                reason: state.wait.reason.clone(),
                since: state.asked_at.to_string(),
                payload: Value::Null,
                ruling: answer.map_or("timeout", ruling_of),
                by: answer.map(|answer| answer.by.clone()),
                comment: answer.and_then(|answer| answer.reason.clone()),
                answer: Value::Null,
            };
            let answer = answer.and_then(|answer| answer.payload.clone());
            Settled { wait, since: state.asked_at, payload: state.wait.subject.output.clone(), answer }
        })
    }

    /// The run's team, and then its tasks that have called a model or are still open.
    pub fn conversation_places(&self) -> impl Iterator<Item = ConversationPlace> {
        let with_usage = self.attempts.iter().filter(|attempt| attempt.outcome.metadata.usage.is_some());
        let mut tasks: BTreeSet<usize> =
            with_usage.filter_map(|attempt| self.task_numbers.get(&attempt.task_id).copied()).collect();
        let has_used_a_model = |task: &usize| self.tasks[*task].earlier_usage.calls > 0;
        tasks.extend((0..self.tasks.len()).filter(has_used_a_model).chain(self.open_tasks.iter().copied()));
        let assignments = tasks.into_iter().map(|task| &self.tasks[task].assignment);
        let of_agents = assignments.filter(|task| task.agent != LEADER && !self.plan.is_nested(&task.agent));
        let team = self.team().map(|_| (None, &self.start.target));
        let places = team.into_iter().chain(of_agents.map(|task| (Some(task.task_id.clone()), &task.agent)));
        places.map(|(task_id, agent)| ConversationPlace {
            run_id: self.start.run_id.clone(),
            task_id,
            agent: agent.clone(),
        })
    }
}

fn ruling_of(answer: &Answer) -> &'static str {
    match answer.ruling {
        Ruling::Approve => "approve",
        Ruling::Reject => "reject",
        Ruling::Retry => "retry",
        Ruling::Supply => "supply",
        Ruling::Fail => "fail",
        Ruling::Answer => "answer",
    }
}

//! What a run's log says about its models' conversations.
//!
//! `view` has a conversation as users see it, which the client puts together from the log and from checkpoints. This
//! file gives it the log's part: the task, and the step that each tool call became. `exchange` has a run as one turn of
//! its session. A team's own turns are read in `team/reading.rs`.

pub(crate) mod exchange;
pub(crate) mod view;

use super::state::operations::Origin;
use super::state::task::TaskState;
pub(crate) use super::team::reading::TeamAnswer;
use super::{Run, WaitKind};
use crate::chat::history;
use crate::protocol::{Action, Address, Answer, LEADER, Outcome, Payload, Transcript, Usage};

/// A task whose conversation is asked for.
pub(crate) struct TaskFacts<'a> {
    pub address: Address,
    pub agent: &'a str,
    pub input: &'a Payload,
    pub is_nested: bool,
    pub is_open: bool,
    /// Whether watchers may see the text that it streams.
    pub shows_text: bool,
    /// Why its latest attempt has failed, if it has.
    pub error: Option<String>,
    pub usage: Usage,
}

/// The step that a tool call or an operation has become.
pub(crate) struct StepFacts<'a> {
    pub id: &'a str,
    pub status: &'static str,
    pub task_id: Option<&'a str>,
    pub is_nested: bool,
    pub outcome: Option<&'a Outcome>,
}

/// A person's say on a tool call.
pub(crate) struct ApprovalFacts<'a> {
    pub wait_id: String,
    pub is_open: bool,
    /// The arguments that the person was shown.
    pub arguments: &'a Payload,
    pub answer: Option<&'a Answer>,
}

/// An operation that a task's handler has asked for.
pub(crate) struct OperationFacts<'a> {
    pub name: &'a str,
    pub action: &'a Action,
    pub step: usize,
}

impl Run {
    pub fn task_facts(&self, task_id: &str) -> Option<TaskFacts<'_>> {
        let number = *self.task_numbers.get(task_id)?;
        let task = &self.tasks[number];
        let agent = self.agent_of(number);
        let is_closed = matches!(task.state, TaskState::Closed);
        let attempts = || self.attempts.iter().filter(|attempt| attempt.task_id == task_id);
        let mut usage = Usage::default();
        attempts().flat_map(|attempt| &attempt.outcome.metadata.usage).for_each(|more| usage.add(more));
        let has_ended_attempt = is_closed || matches!(task.state, TaskState::Backoff { .. });
        if !has_ended_attempt {
            usage.add(&task.earlier_usage);
        }
        let latest = attempts().next_back().filter(|_| has_ended_attempt);
        Some(TaskFacts {
            address: self.address(number),
            agent,
            input: &task.assignment.handoff.payload,
            is_nested: self.plan.is_nested(agent),
            is_open: !is_closed && self.finished.is_none(),
            shows_text: self.step_that_streams(task_id, agent).is_some(),
            error: latest.and_then(|attempt| attempt.outcome.task_error()).map(|error| error.message),
            usage,
        })
    }

    /// What the calls to the team's own model have used.
    pub fn usage_of_leader(&self) -> Usage {
        let mut usage = Usage::default();
        let attempts = self.attempts.iter().filter(|attempt| attempt.agent == LEADER);
        attempts.flat_map(|attempt| &attempt.outcome.metadata.usage).for_each(|more| usage.add(more));
        usage
    }

    /// The last turns of an agent in the session, as they were when the root run began.
    pub fn earlier_turns(&self, agent: &str, count: usize) -> Vec<&Transcript> {
        history::latest(&self.shared.history, agent, count)
    }

    pub fn operations_of_task(&self, task_id: &str) -> Vec<OperationFacts<'_>> {
        let number = self.task_numbers.get(task_id);
        let mut found = Vec::new();
        for (&step, operation) in &self.operations.by_step {
            if matches!(&operation.origin, Origin::Handler { task, .. } if Some(task) == number) {
                found.push(OperationFacts { name: &operation.name, action: &operation.action, step });
            }
        }
        found
    }

    /// For a step that has no items.
    pub fn step_facts(&self, step: usize) -> StepFacts<'_> {
        let unit = &self.steps[step].units()[0];
        let assignment = unit.task.map(|task| &self.tasks[task].assignment);
        StepFacts {
            id: &self.workflow.steps[step].id,
            status: self.step_report(step).status,
            task_id: assignment.map(|assignment| assignment.task_id.as_str()),
            is_nested: assignment.is_some_and(|assignment| self.plan.is_nested(&assignment.agent)),
            outcome: unit.outcome(),
        }
    }

    /// The approval of a tool call that this step has asked for, if it has.
    pub fn approval_at(&self, step: usize) -> Option<ApprovalFacts<'_>> {
        let number = self.waits.iter().rposition(|state| {
            state.wait.kind == WaitKind::ApproveCall && state.wait.at.is_some_and(|at| at.step == step)
        })?;
        let state = &self.waits[number];
        Some(ApprovalFacts {
            wait_id: format!("{}:{number}", self.start.run_id),
            is_open: self.is_open(number),
            arguments: &state.wait.subject.output,
            answer: state.answer.as_ref(),
        })
    }
}

//! The record of each attempt and each pause that has ended, from which the report's results and the spans are made.

use super::task::{InFlight, TaskState};
use crate::protocol::{Outcome, Timestamp};
use crate::run::Run;
use crate::run::event::UnitId;

/// An attempt that has its result, or a pause that has ended.
#[derive(Debug)]
pub(crate) struct Attempt {
    pub(in crate::run) at: UnitId,
    pub step: String,
    /// The step's `kind` in a report.
    pub kind: &'static str,
    pub agent: String,
    pub task_id: String,
    /// Counted from 1. A result that was reused from an earlier run has the number 0.
    pub number: u32,
    /// Identifies its span within the run. `parent_span` is the same of the attempt whose handler asked for it.
    pub span_key: String,
    pub parent_span: Option<String>,
    pub resumptions: u32,
    pub began_at: Timestamp,
    /// When its last TASK was sent. That is later than `began_at` after a suspension.
    pub sent_at: Timestamp,
    pub queued_at: Option<Timestamp>,
    pub starts: Vec<(String, Timestamp)>,
    pub ended_at: Timestamp,
    pub message_id: String,
    pub outcome: Outcome,
}

impl Run {
    /// The record of a unit's result, as for one that had no task.
    pub(super) fn new_attempt(&self, now: Timestamp, at: UnitId, outcome: Outcome) -> Attempt {
        let step = &self.workflow.steps[at.step];
        Attempt {
            at,
            step: step.id.clone(),
            kind: self.kind_of(at.step),
            agent: step.agent.clone(),
            task_id: String::new(),
            number: 0,
            span_key: String::new(),
            parent_span: self.operation(at.step).and_then(|operation| operation.parent_span.clone()),
            resumptions: 0,
            began_at: now,
            sent_at: now,
            queued_at: None,
            starts: Vec::new(),
            ended_at: now,
            message_id: String::new(),
            outcome,
        }
    }

    /// Closes a task, and adds its latest attempt to the run's results.
    pub(super) fn close_task(&mut self, now: Timestamp, number: usize, mut outcome: Outcome, message_id: &str) {
        let task = &mut self.tasks[number];
        let InFlight { sent_at, queued_at, starts, .. } = match std::mem::replace(&mut task.state, TaskState::Closed) {
            TaskState::InFlight(attempt) => attempt,
            _ => {
                // No TASK is out, so the span of the one that would have been sent next stands for the end.
                task.attempt += 1;
                task.resumptions += 1;
                InFlight { sent_at: now, ..InFlight::default() }
            }
        };
        let task = &self.tasks[number];
        if let Some(mut usage) = task.earlier_usage.if_any() {
            usage.add(&outcome.metadata.usage.unwrap_or_default());
            outcome.metadata.usage = Some(usage);
        }
        self.attempts.push(Attempt {
            agent: task.assignment.agent.clone(),
            task_id: task.assignment.task_id.clone(),
            number: task.visible_attempt(),
            span_key: self.span_key(number),
            resumptions: task.resumptions,
            began_at: task.began_at,
            sent_at,
            queued_at,
            starts,
            message_id: message_id.to_owned(),
            ..self.new_attempt(now, task.assignment.at, outcome)
        });
        self.open_tasks.remove(&number);
        self.blocked_tasks.remove(&number);
        self.suspended_children.remove(&number);
        self.due_handlers.remove(&number);
    }
}

//! Effects: the I/O that a run's state calls for, and the data that the leader needs to carry it out.

use serde_json::Value;

use super::Run;
use super::event::{Assignment, UnitId};
use super::state::prelude::Prelude;
use super::state::task::Stop;
use crate::contract::Lane;
use crate::protocol::{Address, Cancel, LEADER, Payload, Priority, TaskBody, TaskContext};
use crate::spec::HumanDuration;

/// Work that the leader should be doing for a run. Each is named by a verb and a noun.
///
/// Effects are not logged: [`Run::effects`] derives them from the state. The owner starts an effect when it appears in
/// that list, and stops it when it disappears. The effect reports back with an [`Input`](super::Input). Every effect is
/// safe to repeat, so a new owner starts all of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Effect {
    /// Make sure that the attempt is in its inbox, and report its result.
    SendTask { task: usize, attempt: u32 },
    /// Write a CANCEL into the attempt's result slot. If a result got there first, report that result.
    CancelAttempt { task: usize, attempt: u32 },
    /// Ask the task's nested run to stop. Unlike a cancel, this leaves its result slot free for the end of its undo.
    StopNestedRun { task: usize },
    /// Store a message about a signal in the leader's inbox, for another run.
    SendSignal { message: usize },
    /// Call the team's model, unless the attempt already has a result, and report the result.
    CallModel { task: usize, attempt: u32 },
    /// Take a ticket in the queue of a key.
    QueueForKey { request: usize },
    /// Report whether the request's ticket is at the front of its queue.
    CheckKey { request: usize },
    /// Remove the request's ticket, and tell the run whose turn has come.
    LeaveKey { request: usize },
    /// Read the session, at the end of a prelude.
    ReadSession,
    /// Add the run's changes to its session.
    SaveSession,
    /// Tell a person about a wait.
    NotifyPerson { wait: usize },
}

impl Effect {
    /// Whether this is work that `leader.concurrency` limits. A run needs no permit to end, or to notify a person.
    pub fn needs_permit(&self) -> bool {
        matches!(self, Self::SendTask { .. } | Self::CallModel { .. })
    }
}

/// What the leader needs to send an attempt to its inbox, or to find it there.
#[derive(Debug, Clone)]
pub(crate) struct Dispatch {
    pub task: usize,
    /// The identity that gives the result: the agent, or the leader for a nested run or a call to a team's model.
    pub to: String,
    /// The normal lane. The leader chooses among its twins.
    pub lane: Lane,
    pub priority: Priority,
    pub address: Address,
    pub body: TaskBody,
    /// The sequence number of the TASK in the inbox stream, if the attempt is known to have been queued.
    pub message: Option<u64>,
}

impl Run {
    /// Lists everything that should be in progress now.
    pub fn effects(&self) -> Vec<Effect> {
        let attempts = self.open_tasks.iter().filter_map(|&task| self.effect_of_task(task));
        let notifications = self.unnotified_waits.iter().map(|&wait| Effect::NotifyPerson { wait });
        let session = self.concluded.is_some().then_some(Effect::SaveSession);
        let signals = self.signals.outbox.keys().map(|&message| Effect::SendSignal { message });
        let prelude = (self.prelude == Prelude::ReadingSession).then_some(Effect::ReadSession);
        attempts.chain(notifications).chain(signals).chain(self.keys.effects()).chain(prelude).chain(session).collect()
    }

    /// Returns `None` for a task that is between attempts.
    fn effect_of_task(&self, task: usize) -> Option<Effect> {
        let in_flight = self.tasks[task].in_flight()?;
        let attempt = self.tasks[task].attempt;
        let must_stop = self.tasks[task].stop == Some(Stop::Wanted);
        Some(if must_stop && self.tasks[task].assignment.may_undo {
            Effect::StopNestedRun { task }
        } else if in_flight.overdue || must_stop {
            Effect::CancelAttempt { task, attempt }
        } else if self.agent_of(task) == LEADER {
            Effect::CallModel { task, attempt }
        } else {
            Effect::SendTask { task, attempt }
        })
    }

    /// Builds the task's current attempt, with the whole body of its TASK.
    pub fn dispatch(&self, task: usize) -> Dispatch {
        let Assignment { at, agent, handoff, may_undo, .. } = &self.tasks[task].assignment;
        let mut body = TaskBody {
            input: handoff.payload.clone(),
            contract: handoff.contract.clone(),
            producer: Some(handoff.producer.clone()),
            step: Some(self.workflow.steps[at.step].id.clone()),
            tokens_left: self.tokens_left(),
            origin: self.start.origin.clone(),
            ..TaskBody::default()
        };
        if let Some(policy) = self.plan.agents.get(agent) {
            body.timeout_ms = Some(policy.timeout.0.as_millis().try_into().unwrap_or(u64::MAX));
            body.resumption = self.tasks[task].resumption().map(Box::new);
            body.shared = match body.resumption {
                Some(_) => self.shared_as_of(agent, self.tasks[task].changes_seen),
                None => self.shared_for_agent(agent),
            };
            body.context = Some(self.task_context(*at));
        } else if self.plan.is_nested(agent) {
            body.shared = self.shared_for_nested_run();
            body.target = Some(agent.clone());
            body.labels = self.start.labels.clone();
            body.priority = self.start.priority;
            body.plan = Some(self.plan_payload.clone());
            body.may_undo = *may_undo;
            body.shared_keys = self.keys_over(*at);
            body.depth = Some(self.depth() + 1);
            body.place = self.place_in_root().map(|own| self.place_of_task(task, &own));
            body.retry = match self.operation(at.step) {
                Some(operation) => self.reuse.operation_retry(&operation.reuse_key),
                None => self.reuse.nested_retry(*at, handoff, agent),
            };
        }
        if let Some(replay) = &self.start.replay {
            self.mark_as_replay(*at, replay, &mut body);
        }
        Dispatch { body, ..self.dispatch_for_cancel(task) }
    }

    fn task_context(&self, at: UnitId) -> TaskContext {
        let unit = self.unit(at);
        let summary = |&step: &usize| (self.workflow.steps[step].id.clone(), self.steps[step].summary());
        let upstream = || Payload::new(Value::Object(self.graph.ancestors[at.step].iter().map(summary).collect()));
        TaskContext {
            request: self.start.input.clone(),
            steps: self.steps[at.step].upstream.get_or_init(upstream).clone(),
            revision: unit.revision.is_some().then(|| Payload::new(unit.revision_view())),
        }
    }

    /// Like [`Run::dispatch`], with only as much of the body as a cancel needs. No payload has to be loaded for it.
    pub fn dispatch_for_cancel(&self, task: usize) -> Dispatch {
        let Assignment { agent, lane, .. } = &self.tasks[task].assignment;
        Dispatch {
            task,
            to: self.result_sender(task).to_owned(),
            lane: lane.clone(),
            priority: self.start.priority,
            address: self.address(task),
            body: TaskBody { target: self.plan.is_nested(agent).then(|| agent.clone()), ..TaskBody::default() },
            message: self.tasks[task].in_flight().and_then(|attempt| attempt.message),
        }
    }

    /// The body of the CANCEL that an [`Effect::CancelAttempt`] or an [`Effect::StopNestedRun`] writes.
    pub fn cancellation(&self, task: usize) -> Cancel {
        if self.tasks[task].stop.is_some() {
            let reason = match &self.ending {
                Some(ending) if self.was_stopped(self.tasks[task].assignment.at.step) => &ending.error.message,
                _ => "nothing waits for it any more",
            };
            return Cancel { reason: reason.to_owned(), timed_out: false };
        }
        let timeout = HumanDuration(self.timeout(task).unwrap_or_default());
        Cancel { reason: format!("no result within {timeout}"), timed_out: true }
    }

    /// The changes that an [`Effect::SaveSession`] adds to the session.
    pub fn session_changes(&self) -> Option<&Payload> {
        self.concluded.as_ref()?.changes.as_ref()
    }
}

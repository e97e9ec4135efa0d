//! A run as the fold of its log.

pub(super) mod footprint;
pub(super) mod step;
pub(super) mod task;
pub(super) mod waits;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::OnceLock;
use std::time::Duration;

use super::RunStatus;
use super::decide::parking::Parking;
use super::decide::reuse::Reuse;
use super::event::{At, Event, ParkedFor, Start, Wait};
use super::team::Lead;
use crate::protocol::{Answer, Changes, Outcome, Payload, Ruling, Shared, TaskError, Timestamp, Usage};
use crate::spec::{Graph, OnError, Plan, Workflow};
use footprint::Footprint;
use step::{Phase, Revision, StepState, Unit};
use task::{Flight, Task, TaskState};

#[derive(Debug)]
pub(crate) struct Run {
    pub start: Start,
    pub(super) plan: Plan,
    pub(super) workflow: Workflow,
    pub(super) graph: Graph,
    pub(super) steps: Vec<StepState>,
    pub(super) reuse: Reuse,
    pub(super) lead: Option<Box<Lead>>,

    pub(super) shared: Shared,
    /// All that accepted results have changed.
    pub(super) changes: Changes,
    /// `shared` for agents and for nested runs, made once for all the tasks between two changes.
    pub(super) snapshots: [OnceLock<Option<Payload>>; 2],
    pub usage: Usage,

    pub(super) tasks: Vec<Task>,
    pub(super) task_numbers: HashMap<String, usize>,
    /// Tasks that are in flight or resting, but for the blocked ones.
    pub(super) open_tasks: BTreeSet<usize>,
    /// Tasks whose nested runs wait for a person. They cost nothing until a wake-up names one.
    pub(super) blocked_tasks: BTreeSet<usize>,
    pub(super) waits: Vec<Question>,
    pub(super) unannounced: BTreeSet<usize>,

    /// The context: it only grows.
    pub attempts: Vec<Attempt>,
    pub(super) decisions: Vec<(Timestamp, Option<At>, String)>,
    pub(super) errors: Vec<(Timestamp, Option<At>, TaskError)>,

    /// The last claim, as replica and inbox message, and the messages of all claims.
    owner: Option<(String, u64)>,
    claimed_under: HashSet<u64>,
    pub(super) parking: Parking,
    pub(super) footprint: Footprint,
    /// Whether a reader has stepped over an event that it does not know.
    pub(super) has_gaps: bool,
    /// A failure that is not tolerated, until the run is ending because of it.
    pub(super) fatal: Option<(At, TaskError)>,
    pub(super) ending: Option<(RunStatus, TaskError)>,
    pub(super) concluded: Option<Outcome>,
    pub finished: Option<Finished>,
}

#[derive(Debug)]
pub(super) struct Question {
    pub wait: Wait,
    pub asked_at: Timestamp,
    pub answer: Option<Answer>,
}

/// An attempt that has its result. One that was copied from an earlier run has the number 0.
#[derive(Debug)]
pub(crate) struct Attempt {
    pub(super) at: At,
    pub step: String,
    pub agent: String,
    pub task_id: String,
    pub number: u32,
    pub sent_at: Timestamp,
    pub queued_at: Option<Timestamp>,
    pub starts: Vec<(String, Timestamp)>,
    pub ended_at: Timestamp,
    pub message_id: String,
    pub outcome: Outcome,
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub status: RunStatus,
    pub outcome: Outcome,
    pub at: Timestamp,
}

impl Run {
    pub fn new(start: Start) -> Result<Self, String> {
        let plan: Plan =
            start.plan.parse().map_err(|error| format!("its definition is from a later release: {error}"))?;
        Self::with_plan(start, plan)
    }

    pub(super) fn with_plan(start: Start, plan: Plan) -> Result<Self, String> {
        let workflow = plan.workflow(&start.target);
        let graph = Graph::of(&workflow).map_err(|problem| problem.error.message().to_owned())?;
        Ok(Self {
            steps: workflow.steps.iter().map(|_| StepState::of(vec![Unit::default()], None)).collect(),
            reuse: Reuse::read(start.reused.as_ref())?,
            lead: plan.teams.get(&start.target).cloned().map(Lead::new).map(Box::new),
            shared: super::decide::shared_state::begin(&start, &plan)?,
            changes: Changes::default(),
            snapshots: Default::default(),
            usage: Usage::default(),
            tasks: Vec::with_capacity(workflow.steps.len()),
            footprint: Footprint::of(&start),
            start,
            plan,
            workflow,
            graph,
            task_numbers: HashMap::new(),
            open_tasks: BTreeSet::new(),
            waits: Vec::new(),
            unannounced: BTreeSet::new(),
            attempts: Vec::new(),
            decisions: Vec::new(),
            errors: Vec::new(),
            blocked_tasks: BTreeSet::new(),
            owner: None,
            claimed_under: HashSet::new(),
            parking: Parking::default(),
            has_gaps: false,
            fatal: None,
            ending: None,
            concluded: None,
            finished: None,
        })
    }

    /// Folds in the next event of a log, which may be its first.
    pub fn fold(run: &mut Option<Self>, now: Timestamp, event: &Event) -> Result<(), String> {
        match (run.as_mut(), event) {
            (Some(run), event) => run.apply(now, event),
            (None, Event::Started(start)) => Self::new((**start).clone()).map(|started| *run = Some(started)),
            (None, _) => Err("it does not begin with the start of a run".to_owned()),
        }
    }

    /// The one place where the state changes. Refuses an event that cannot follow the ones before it.
    pub(super) fn apply(&mut self, now: Timestamp, event: &Event) -> Result<(), String> {
        if self.finished.is_some() {
            return Err("an event follows the end of the run".to_owned());
        }
        self.footprint.add(event);
        match event {
            Event::Started(_) => return Err("the run starts twice".to_owned()),
            Event::Claimed { replica, message, unblocks } => self.claim(now, replica, *message, unblocks.as_deref())?,
            Event::Parked { reason } => self.parking.park(*reason),
            Event::Decided { at, text } => {
                at.map(|at| self.step(at.step)).transpose()?;
                self.decisions.push((now, *at, text.clone()));
            }
            Event::Expanded { step, items, count } => {
                let count = count.unwrap_or_else(|| items.value().as_array().map_or(0, Vec::len));
                let state = self.step(*step)?;
                *state = state.expanded(items.clone(), count);
            }
            Event::Assigned(assignment) => {
                let number = self.tasks.len();
                self.set(assignment.at, Phase::Working)?.task = Some(number);
                let mut task =
                    Task { assignment: (**assignment).clone(), attempt: 0, excused: 0, state: TaskState::Closed };
                task.take_off(now);
                self.task_numbers.insert(assignment.task_id.clone(), number);
                self.open_tasks.insert(number);
                self.tasks.push(task);
            }
            Event::Queued { task, message, again } => {
                let flight = self.flight(*task)?;
                if *again {
                    (flight.started_at, flight.ack) = (None, None);
                }
                flight.message = Some(*message);
                flight.queued_at.get_or_insert(now);
            }
            Event::Acked { task, replica, extensions } => {
                let flight = self.flight(*task)?;
                if flight.starts.iter().all(|(known, _)| known != replica) {
                    flight.starts.push((replica.clone(), now));
                }
                flight.ack = Some((replica.clone(), *extensions));
                (flight.started_at, flight.stalled) = (Some(now), None);
            }
            Event::Stalled { task, reason } => {
                let flight = self.flight(*task)?;
                (flight.stalled, flight.stalled_at) = (reason.clone(), now);
            }
            Event::Blocked { task } => self.block(*task, true)?,
            Event::Overdue { task } => self.flight(*task)?.overdue = true,
            Event::Returned { task, outcome, message_id } => self.take_result(now, *task, outcome, message_id)?,
            Event::Postponed { task: number, until, lane } => {
                let task =
                    self.tasks.get_mut(*number).filter(|task| task.flight().is_none()).ok_or("no task to postpone")?;
                task.state = TaskState::Backoff { until: *until };
                if let Some(lane) = lane {
                    task.assignment.lane = lane.clone();
                    task.excused += 1;
                }
                let at = task.assignment.at;
                self.open_tasks.insert(*number);
                self.set(at, Phase::Working)?;
            }
            Event::Attempted { task } => match self.tasks.get_mut(*task) {
                Some(task) if matches!(task.state, TaskState::Backoff { .. }) => task.take_off(now),
                _ => return Err(format!("task {task} is not due for another attempt")),
            },
            Event::Asked(wait) => {
                wait.at.map(|at| self.set(at, Phase::Asking)).transpose()?;
                self.unannounced.insert(self.waits.len());
                self.waits.push(Question { wait: (**wait).clone(), asked_at: now, answer: None });
            }
            Event::Notified { wait } => drop(self.unannounced.remove(wait)),
            Event::Answered(answer) => self.take_answer(answer)?,
            Event::Reopened { at, doubted, input } => {
                let returned = self.returned(*at).filter(|_| *doubted);
                let unit = self.set(*at, Phase::New)?;
                unit.doubted.extend(returned);
                unit.approved &= !doubted;
                unit.supplied = input.clone().or(unit.supplied.take());
            }
            Event::Revised { at, feedback } => self.revise(*at, feedback)?,
            Event::Accepted { at } => self.settle(now, *at, Some(self.returned(*at).ok_or("no result to accept")?))?,
            Event::Settled { at, outcome } => self.settle(now, *at, outcome.as_deref().cloned())?,
            Event::Consulting {} => self.consult()?,
            Event::Directed { at, turn } => self.direct(*at, turn)?,
            Event::Concluded { outcome } => self.concluded = Some((**outcome).clone()),
            Event::Ending { status, fault } => {
                // A step's failure is among the errors already.
                if self.fatal.take().is_none() {
                    self.errors.push((now, None, fault.clone()));
                }
                self.ending = Some((*status, fault.clone()));
                self.open_tasks.retain(|task| self.tasks[*task].flight().is_some());
                self.open_tasks.append(&mut self.blocked_tasks);
                self.unannounced.clear();
            }
            Event::Finished { status, outcome } => {
                self.finished = Some(Finished { status: *status, outcome: (**outcome).clone(), at: now });
            }
        }
        Ok(())
    }

    fn claim(&mut self, now: Timestamp, replica: &str, message: u64, unblocks: Option<&[usize]>) -> Result<(), String> {
        self.owner = Some((replica.to_owned(), message));
        self.claimed_under.insert(message);
        self.parking.claim(now);
        for task in unblocks.map_or_else(|| self.blocked_tasks.iter().copied().collect(), <[usize]>::to_vec) {
            self.flight(task)?.stalled = None;
            self.block(task, false)?;
        }
        Ok(())
    }

    fn block(&mut self, task: usize, blocked: bool) -> Result<(), String> {
        self.flight(task)?;
        // A run that is ending must still stop it.
        if blocked && self.ending.is_none() {
            self.open_tasks.remove(&task);
            self.blocked_tasks.insert(task);
        } else {
            self.blocked_tasks.remove(&task);
            self.open_tasks.insert(task);
        }
        self.set(self.tasks[task].assignment.at, if blocked { Phase::Blocked } else { Phase::Working }).map(drop)
    }

    fn take_result(
        &mut self,
        now: Timestamp,
        number: usize,
        outcome: &Outcome,
        message_id: &str,
    ) -> Result<(), String> {
        let Flight { sent_at, queued_at, starts, .. } = std::mem::take(self.flight(number)?);
        let task = &mut self.tasks[number];
        task.state = TaskState::Closed;
        let at = task.assignment.at;
        self.attempts.push(Attempt {
            at,
            step: self.workflow.steps[at.step].id.clone(),
            agent: task.assignment.agent.clone(),
            task_id: task.assignment.task_id.clone(),
            number: task.attempt,
            sent_at,
            queued_at,
            starts,
            ended_at: now,
            message_id: message_id.to_owned(),
            outcome: outcome.clone(),
        });
        self.usage.add(&outcome.metadata.usage.unwrap_or_default());
        self.open_tasks.remove(&number);
        self.blocked_tasks.remove(&number);
        self.set(at, Phase::Returned(Box::new(outcome.clone()))).map(drop)
    }

    fn take_answer(&mut self, answer: &Answer) -> Result<(), String> {
        let number = answer.wait as usize;
        let question =
            self.waits.get_mut(number).filter(|question| question.answer.is_none()).ok_or("no such open wait")?;
        question.answer = Some(answer.clone());
        let approves_input = question.wait.kind == super::WaitKind::ApproveInput && answer.ruling == Ruling::Approve;
        self.unannounced.remove(&number);
        if let Some(at) = question.wait.at {
            self.set(at, Phase::Answered(number))?.approved |= approves_input;
        }
        Ok(())
    }

    fn revise(&mut self, at: At, feedback: &Payload) -> Result<(), String> {
        let last = self.returned(at).map(|outcome| outcome.output).unwrap_or_default();
        let unit = self.set(at, Phase::New)?;
        let round = unit.rounds + 1;
        let again = |previous| Unit {
            revision: Some(Revision { round, feedback: feedback.clone(), previous, item: None }),
            ..Unit::default()
        };
        *unit = Unit { rounds: round, ..again(last) };
        for &step in self.graph.loops[at.step].iter().filter(|step| **step != at.step) {
            self.steps[step] = StepState::of(vec![again(self.steps[step].output())], None);
            self.reuse.forget(step);
        }
        let end = &mut self.steps[at.step];
        if at.item.is_none() {
            (end.scope, end.upstream) = Default::default();
        }
        Ok(())
    }

    fn settle(&mut self, now: Timestamp, at: At, outcome: Option<Outcome>) -> Result<(), String> {
        let fault = outcome.as_ref().and_then(Outcome::fault);
        let ran = self.set(at, Phase::Done(outcome.clone().map(Box::new)))?.task.is_some();
        if let Some(changes) = outcome.as_ref().and_then(|outcome| outcome.changes.as_ref()).filter(|_| fault.is_none())
        {
            self.take_changes(now, at, changes);
        }
        let step = &self.workflow.steps[at.step];
        if let Some((mut outcome, copy)) = outcome.zip(self.reuse.take(at)).filter(|_| !ran && fault.is_none()) {
            // The earlier run paid for it.
            outcome.metadata.usage = None;
            let (step, agent, task_id, message_id) = (step.id.clone(), copy.agent, String::new(), String::new());
            self.attempts.push(Attempt {
                at,
                step,
                agent,
                task_id,
                number: 0,
                sent_at: now,
                queued_at: None,
                starts: Vec::new(),
                ended_at: now,
                message_id,
                outcome,
            });
        }
        if let Some(fault) = fault {
            let within_bound = step.max_failures.is_none_or(|most| self.steps[at.step].failures <= most);
            if step.on_error != Some(OnError::Continue) || !within_bound {
                self.fatal.get_or_insert((at, fault.clone()));
            }
            self.errors.push((now, Some(at), fault));
        }
        Ok(())
    }

    fn step(&mut self, step: usize) -> Result<&mut StepState, String> {
        self.steps.get_mut(step).ok_or_else(|| format!("there is no step {step}"))
    }

    pub(super) fn set(&mut self, at: At, phase: Phase) -> Result<&mut Unit, String> {
        self.step(at.step)?.set(at.item.unwrap_or(0), phase).map_err(|why| format!("step {}: {why}", at.step))
    }

    fn flight(&mut self, task: usize) -> Result<&mut Flight, String> {
        match self.tasks.get_mut(task).map(|task| &mut task.state) {
            Some(TaskState::InFlight(flight)) => Ok(flight),
            _ => Err(format!("task {task} is not in flight")),
        }
    }

    /// The result that is being judged, by the run's logic or by a person.
    fn returned(&self, at: At) -> Option<Outcome> {
        match &self.steps.get(at.step)?.units().get(at.item.unwrap_or(0))?.phase {
            Phase::Returned(outcome) => Some((**outcome).clone()),
            Phase::Answered(wait) => {
                let wait = &self.waits[*wait].wait;
                (wait.kind != super::WaitKind::ApproveInput).then(|| wait.subject.clone())
            }
            _ => None,
        }
    }

    pub(super) fn unit(&self, at: At) -> &Unit {
        &self.steps[at.step].units()[at.item.unwrap_or(0)]
    }

    pub(super) fn at(&self, step: usize, index: usize) -> At {
        At { step, item: self.steps[step].items.as_ref().map(|_| index) }
    }

    pub fn depth(&self) -> u32 {
        self.start.parent.as_ref().map_or(0, |parent| parent.depth)
    }

    pub fn status(&self) -> RunStatus {
        match &self.finished {
            Some(finished) => finished.status,
            None if self.parked_for() == Some(ParkedFor::Person) => RunStatus::Waiting,
            None => RunStatus::Running,
        }
    }

    /// What kind of wait it is, and since when it has been open.
    pub fn wait_began(&self, wait: u32) -> Option<(super::WaitKind, Timestamp)> {
        self.waits.get(wait as usize).map(|question| (question.wait.kind, question.asked_at))
    }

    /// Whether it, or a run inside it, may have asked a person for something.
    pub fn needed_a_person(&self) -> bool {
        !self.waits.is_empty() || self.plan.workflows.len() + self.plan.teams.len() > 1
    }

    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    /// The owner, as replica and inbox message.
    pub fn owner(&self) -> Option<(&str, u64)> {
        self.owner.as_ref().map(|(replica, message)| (replica.as_str(), *message))
    }

    pub fn was_claimed_under(&self, message: u64) -> bool {
        self.claimed_under.contains(&message)
    }

    pub fn has_deadline(&self) -> bool {
        self.workflow.deadline.is_some()
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.workflow.deadline.filter(|_| self.concluded.is_none()).map(|deadline| self.start.created_at + deadline.0)
    }

    /// When [`Run::decide`] must next be called, even with no input.
    pub fn next_alarm(&self, grace: Duration) -> Option<Timestamp> {
        let alarms = self.open_tasks.iter().filter_map(|task| self.alarm(*task, grace));
        alarms.chain(self.deadline()).min().filter(|_| self.ending.is_none() && self.finished.is_none())
    }
}

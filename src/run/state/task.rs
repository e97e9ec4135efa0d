//! The life of a task, and the effects that follow from it.

use std::time::Duration;

use serde_json::Value;

use crate::contract::Lane;
use crate::protocol::{Address, Cancel, LEADER, Payload, Place, TaskBody, TaskContext, Timestamp, digest};
use crate::run::Run;
use crate::run::event::Assignment;
use crate::spec::HumanDuration;

#[derive(Debug)]
pub(crate) struct Task {
    pub assignment: Assignment,
    pub attempt: u32,
    /// Attempts that do not count against `max_attempts`.
    pub excused: u32,
    pub state: TaskState,
}

/// `assigned` → Flying → `returned` → Closed → `postponed` → Resting → `attempted` → Flying …
#[derive(Debug)]
pub(crate) enum TaskState {
    InFlight(Flight),
    Backoff { until: Timestamp },
    Closed,
}

#[derive(Debug, Default)]
pub(crate) struct Flight {
    pub sent_at: Timestamp,
    /// Where the TASK is in the inbox stream.
    pub message: Option<u64>,
    pub queued_at: Option<Timestamp>,
    /// Each replica that has started it, and when.
    pub starts: Vec<(String, Timestamp)>,
    pub started_at: Option<Timestamp>,
    /// The replica that started it last, and how often it has extended its time.
    pub ack: Option<(String, u32)>,
    pub stalled: Option<String>,
    pub stalled_at: Timestamp,
    pub overdue: bool,
}

impl Task {
    pub fn flight(&self) -> Option<&Flight> {
        match &self.state {
            TaskState::InFlight(flight) => Some(flight),
            TaskState::Backoff { .. } | TaskState::Closed => None,
        }
    }

    pub fn take_off(&mut self, now: Timestamp) {
        self.attempt += 1;
        self.state = TaskState::InFlight(Flight { sent_at: now, ..Flight::default() });
    }

    /// Half a second, doubling up to a minute, give or take half. The jitter comes from the task's id.
    pub fn backoff(&self) -> Duration {
        let hash = digest(format!("{}.{}", self.assignment.task_id, self.attempt).as_bytes());
        let jitter = 0.5 + f64::from(u16::from_str_radix(&hash[..4], 16).unwrap_or(0)) / 65_536.0;
        let doublings = (self.attempt - self.excused).saturating_sub(1).min(7);
        (Duration::from_millis(500) * 2_u32.pow(doublings)).min(Duration::from_secs(60)).mul_f64(jitter)
    }
}

/// Something that should be going on outside. Each is safe to repeat, so a new owner simply does them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Effect {
    /// See that the attempt is in its inbox, and report its result.
    Dispatch { task: usize, attempt: u32 },
    /// Win the attempt's result slot, or report the result that did.
    Abort { task: usize, attempt: u32 },
    /// Ask the team's model, unless the attempt has a result, and report that.
    CallModel { task: usize, attempt: u32 },
    /// Add the run's changes to its session.
    SaveSession,
    /// Tell a person about a wait.
    Notify { wait: usize },
}

impl Effect {
    /// Whether it is work that `leader.concurrency` bounds. A run may always end, and tell a person.
    pub fn needs_room(&self) -> bool {
        matches!(self, Self::Dispatch { .. } | Self::CallModel { .. })
    }
}

/// An attempt, as the bus needs it.
#[derive(Debug, Clone)]
pub(crate) struct Dispatch {
    pub task: usize,
    /// The identity that answers: the agent, or the leader for a nested run.
    pub to: String,
    pub lane: Lane,
    pub address: Address,
    pub body: TaskBody,
    pub message: Option<u64>,
}

impl Run {
    pub fn effects(&self) -> Vec<Effect> {
        let flying = self.open_tasks.iter().filter_map(|&task| {
            let (attempt, flight) = (self.tasks[task].attempt, self.tasks[task].flight()?);
            let abort = flight.overdue || self.ending.is_some();
            Some(match self.tasks[task].assignment.agent.as_str() {
                _ if abort => Effect::Abort { task, attempt },
                LEADER => Effect::CallModel { task, attempt },
                _ => Effect::Dispatch { task, attempt },
            })
        });
        let notices = self.unannounced.iter().map(|&wait| Effect::Notify { wait });
        flying.chain(notices).chain(self.concluded.as_ref().map(|_| Effect::SaveSession)).collect()
    }

    pub fn address(&self, task: usize) -> Address {
        Address {
            root: self.start.root_id.clone(),
            run: self.start.run_id.clone(),
            task: self.tasks[task].assignment.task_id.clone(),
            attempt: self.tasks[task].attempt,
            session: self.start.session.clone(),
        }
    }

    pub fn dispatch(&self, task: usize) -> Dispatch {
        let Assignment { at, agent, handoff, .. } = &self.tasks[task].assignment;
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
            let unit = self.unit(*at);
            let summary = |&step: &usize| (self.workflow.steps[step].id.clone(), self.steps[step].summary());
            let upstream = || Payload::new(Value::Object(self.graph.ancestors[at.step].iter().map(summary).collect()));
            body.timeout_ms = Some(policy.timeout.0.as_millis().try_into().unwrap_or(u64::MAX));
            body.shared = self.shared_with(false);
            body.context = Some(TaskContext {
                request: self.start.input.clone(),
                steps: self.steps[at.step].upstream.get_or_init(upstream).clone(),
                revision: unit.revision.as_ref().map(|_| Payload::new(unit.revision_view())),
            });
        } else if agent != LEADER {
            body.shared = self.shared_with(true);
            body.target = Some(agent.clone());
            body.plan = Some(self.start.plan.clone());
            body.depth = Some(self.depth() + 1);
            body.place = self.place_in_root().map(|own| self.place_of_task(task, &own));
            body.retry = self.reuse.nested(*at, handoff, agent);
        }
        Dispatch { body, ..self.whereabouts(task) }
    }

    /// Where an attempt is, with no more of its body than a cancel needs. It reads no payload.
    pub fn whereabouts(&self, task: usize) -> Dispatch {
        let Assignment { agent, lane, .. } = &self.tasks[task].assignment;
        Dispatch {
            task,
            to: self.answerer(task).to_owned(),
            lane: lane.clone(),
            address: self.address(task),
            body: TaskBody { target: self.plan.is_nested(agent).then(|| agent.clone()), ..TaskBody::default() },
            message: self.tasks[task].flight().and_then(|flight| flight.message),
        }
    }

    /// `None` for a nested run that a leader of the first release began.
    pub fn place_in_root(&self) -> Option<Place> {
        self.start.parent.as_ref().map_or(Some(Place::default()), |parent| parent.place.clone())
    }

    /// The place of a task's nested run, given that of this run.
    pub fn place_of_task(&self, task: usize, own: &Place) -> Place {
        Place {
            step: if own.step.is_empty() {
                self.step_of(task).to_owned()
            } else {
                format!("{}/{}", own.step, self.step_of(task))
            },
            item: own.item.or(self.tasks[task].assignment.at.item),
            deadline: own.deadline.into_iter().chain(self.deadline()).min(),
        }
    }

    /// The only identity whose result counts for a task.
    pub fn answerer(&self, task: usize) -> &str {
        let agent = &self.tasks[task].assignment.agent;
        if self.plan.is_nested(agent) { LEADER } else { agent }
    }

    /// The task that a frame is about, if that attempt is still in flight.
    pub fn in_flight(&self, address: &Address) -> Option<usize> {
        self.task_numbers.get(&address.task).copied().filter(|task| self.is_flying(*task, address.attempt))
    }

    pub(crate) fn is_flying(&self, task: usize, attempt: u32) -> bool {
        self.tasks.get(task).is_some_and(|task| task.attempt == attempt && task.flight().is_some())
    }

    pub fn agent_of(&self, task: usize) -> &str {
        &self.tasks[task].assignment.agent
    }

    pub fn step_of(&self, task: usize) -> &str {
        &self.workflow.steps[self.tasks[task].assignment.at.step].id
    }

    /// What an [`Effect::Abort`] tells the agent.
    pub fn cancellation(&self, task: usize) -> Cancel {
        match (&self.ending, self.timeout(task)) {
            (Some((_, fault)), _) => Cancel { reason: fault.message.clone(), timed_out: false },
            (None, timeout) => Cancel {
                reason: format!("no result within {}", HumanDuration(timeout.unwrap_or_default())),
                timed_out: true,
            },
        }
    }

    fn timeout(&self, task: usize) -> Option<Duration> {
        self.plan.agents.get(&self.tasks[task].assignment.agent).map(|policy| policy.timeout.0)
    }

    /// When the task next needs a decision without any input. A replica enforces the timeout itself, so the leader
    /// steps in only a `grace` later.
    pub(crate) fn alarm(&self, task: usize, grace: Duration) -> Option<Timestamp> {
        match &self.tasks[task].state {
            TaskState::Backoff { until } => Some(*until),
            TaskState::InFlight(flight) if !flight.overdue => Some(flight.started_at? + self.timeout(task)? + grace),
            TaskState::InFlight(_) | TaskState::Closed => None,
        }
    }
}

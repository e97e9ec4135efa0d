//! The state of a run, which is the result of applying its log's events in order.
//!
//! This file has [`Run`] itself, and `apply` has what each event does to it. A run is made of steps (`step`), which
//! create tasks (`task`, `attempt`) and waits (`waits`). A step that only waits has a pause (`pauses`), which may take
//! a signal (`signals`). A task's handler may ask for more steps (`operations`), and learns their results from its
//! `journal`. `undo` has what the run owes if it fails. A run or a task may have to wait for its turn at a key
//! (`keys`), and a run for its time (`prelude`). `footprint` estimates the memory that all of this takes.

mod apply;
pub(super) mod attempt;
pub(super) mod footprint;
mod journal;
pub(super) mod keys;
pub(super) mod operations;
mod pauses;
pub(super) mod prelude;
mod signals;
pub(super) mod step;
pub(super) mod task;
pub(super) mod undo;
pub(super) mod waits;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use super::RunStatus;
use super::decide::parking::Parking;
use super::decide::reuse::Reuse;
use super::decide::shared_state::{SharedCache, initial_shared};
use super::event::{ParkedFor, Start, UnitId};
use super::replay::Playback;
use super::team::TeamState;
use crate::protocol::{Action, Changes, Outcome, Payload, Place, Shared, TaskError, Timestamp, Usage};
use crate::spec::{Graph, Plan, Workflow};
use attempt::Attempt;
use footprint::Footprint;
use keys::Keys;
use operations::Operations;
use pauses::Pauses;
use prelude::Prelude;
use signals::Signals;
use step::{StepState, Unit};
use task::Task;
use undo::UndoState;
use waits::WaitState;

/// One execution of a workflow, a team or an agent.
///
/// A `Run` is built from its log: [`Run::fold`] creates it from the `Started` event, and applies each later one. A
/// reader stops there, and asks for a [report](Run::report_with). An owner goes on, and repeats these calls:
///
/// 1. [`Run::decide`], with the inputs that have arrived, of which the first is its claim. The events that come back
///    have already been applied.
/// 2. It appends those events to the log.
/// 3. [`Run::effects`], to start and stop work. This must follow the append, or a crash could lose the decision behind
///    work that has begun.
/// 4. It waits for more inputs, or until [`Run::next_alarm`].
///
/// The loop ends when [`Run::is_active`] is false, because the run has finished or parked. The next claim resumes a
/// parked run. `decide` can continue from any prefix of a log, so recovery after a crash is these same calls.
#[derive(Debug)]
pub(crate) struct Run {
    pub start: Start,
    pub(super) plan: Plan,
    /// `plan` as nested runs are sent it.
    pub(super) plan_payload: Payload,
    /// The steps' definitions. `workflow.steps`, `graph` and `steps` have the same indexes, and a team, an
    /// operation or an undo adds to all three.
    pub(super) workflow: Workflow,
    pub(super) graph: Graph,
    pub(super) steps: Vec<StepState>,
    /// The steps of the workflow or the team, as opposed to those in `operations`.
    pub(super) own_steps: Vec<usize>,
    pub(super) operations: Operations,
    pub(super) prelude: Prelude,
    pub(super) keys: Keys,
    pub(super) pauses: Pauses,
    pub(super) signals: Signals,
    pub(super) undo: UndoState,
    pub(super) reuse: Reuse,
    /// Set only in a run that replays a recorded task.
    pub(super) playback: Option<Box<Playback>>,
    /// Set only in a team's run.
    pub(super) team_state: Option<Box<TeamState>>,

    pub(super) shared: Shared,
    /// Everything that accepted results have changed in `shared`.
    pub(super) changes: Changes,
    /// The same changes, as each result made them.
    pub(super) change_history: Vec<Payload>,
    pub(super) shared_cache: SharedCache,
    pub usage: Usage,

    /// A task's number is its index here.
    pub(super) tasks: Vec<Task>,
    /// The number of each task, by its id.
    pub(super) task_numbers: HashMap<String, usize>,
    /// The tasks that are in flight or between attempts, except the blocked and the suspended ones.
    pub(super) open_tasks: BTreeSet<usize>,
    /// The tasks whose nested runs are parked. The leader does no work for one until a wake-up names it.
    pub(super) blocked_tasks: BTreeSet<usize>,
    /// Those of `blocked_tasks` whose nested runs wait for no person.
    pub(super) suspended_children: BTreeSet<usize>,
    /// The tasks whose handlers are suspended, and have something to go on with.
    pub(super) due_handlers: BTreeSet<usize>,
    /// A wait's number is its index here.
    pub(super) waits: Vec<WaitState>,
    pub(super) open_wait_numbers: BTreeSet<usize>,
    /// The waits that have closed since the last call to [`Run::take_closed_waits`].
    closed_waits: Vec<usize>,
    /// The open waits that no person has been told about yet.
    pub(super) unnotified_waits: BTreeSet<usize>,

    // These three lists are the history that a report shows. They only grow.
    pub attempts: Vec<Attempt>,
    pub(super) decisions: Vec<DecisionRecord>,
    pub(super) errors: Vec<ErrorRecord>,
    #[cfg(feature = "cli")]
    pub(super) history: super::view::history::History,

    /// The replica and the inbox message of the last claim.
    owner: Option<(String, u64)>,
    /// The inbox messages of all claims so far.
    claimed_under: HashSet<u64>,
    pub(super) parking: Parking,
    footprint: Footprint,
    /// Whether a reader has skipped a part of the log that this release does not understand.
    pub(super) has_gaps: bool,

    /// The first failure of a step that the workflow does not tolerate. It is cleared when the run starts to end.
    pub(super) fatal_error: Option<Box<(UnitId, TaskError)>>,
    /// Set when the run has failed or been cancelled. It finishes once its attempts have stopped, and its
    /// work is undone.
    pub(super) ending: Option<Ending>,
    /// Set when the run has its outcome, but must save its changes to its session before it finishes.
    // The outcomes are boxed, because a leader holds thousands of runs that have none yet.
    pub(super) concluded: Option<Box<Outcome>>,
    pub finished: Option<Box<Finished>>,
}

#[derive(Debug)]
pub(super) struct DecisionRecord {
    pub time: Timestamp,
    pub at: Option<UnitId>,
    pub text: String,
}

#[derive(Debug)]
pub(super) struct ErrorRecord {
    pub time: Timestamp,
    pub at: Option<UnitId>,
    pub error: TaskError,
}

#[derive(Debug, Clone)]
pub(super) struct Ending {
    pub status: RunStatus,
    pub error: TaskError,
    pub at: Timestamp,
    /// The steps from this index on belong to the undo.
    pub first_undo_step: usize,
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
        let graph = Graph::of(&workflow).map_err(|invalid| invalid.error.message().to_owned())?;
        Ok(Self {
            steps: workflow.steps.iter().map(|_| StepState::single(Unit::default())).collect(),
            own_steps: (0..workflow.steps.len()).collect(),
            operations: Operations::default(),
            prelude: if start.has_prelude { Prelude::Waiting } else { Prelude::Over },
            keys: Keys::default(),
            pauses: Pauses::default(),
            signals: Signals::default(),
            undo: UndoState::default(),
            plan_payload: start.plan.clone(),
            change_history: Vec::new(),
            reuse: Reuse::read(start.reused.as_ref())?,
            playback: Playback::of(&start)?,
            team_state: plan.teams.get(&start.target).cloned().map(TeamState::new).map(Box::new),
            shared: initial_shared(&start, &plan)?,
            changes: Changes::default(),
            shared_cache: SharedCache::default(),
            usage: Usage::default(),
            tasks: Vec::with_capacity(workflow.steps.len()),
            footprint: Footprint::of(&start),
            start,
            plan,
            workflow,
            graph,
            task_numbers: HashMap::new(),
            open_tasks: BTreeSet::new(),
            blocked_tasks: BTreeSet::new(),
            suspended_children: BTreeSet::new(),
            due_handlers: BTreeSet::new(),
            waits: Vec::new(),
            open_wait_numbers: BTreeSet::new(),
            closed_waits: Vec::new(),
            unnotified_waits: BTreeSet::new(),
            attempts: Vec::new(),
            decisions: Vec::new(),
            errors: Vec::new(),
            #[cfg(feature = "cli")]
            history: Default::default(),
            owner: None,
            claimed_under: HashSet::new(),
            parking: Parking::default(),
            has_gaps: false,
            fatal_error: None,
            ending: None,
            concluded: None,
            finished: None,
        })
    }

    pub(super) fn unit(&self, at: UnitId) -> &Unit {
        &self.steps[at.step].units()[at.index()]
    }

    /// The id of a step's unit. It has an item only if the step has been expanded into items.
    pub(super) fn unit_id(&self, step: usize, index: usize) -> UnitId {
        UnitId { step, item: self.steps[step].items.is_some().then_some(index) }
    }

    /// The step's id and the item's index, which is how reports name a unit.
    pub(super) fn step_and_item(&self, at: Option<UnitId>) -> (Option<String>, Option<usize>) {
        match at {
            Some(at) => (Some(self.workflow.steps[at.step].id.clone()), at.item),
            None => (None, None),
        }
    }

    /// Like [`Self::step_and_item`], as seen from a run around this one. `place` is the place of this run in that one.
    /// An operation has the item for which its handler works.
    pub(super) fn place_of_unit(&self, at: Option<UnitId>, place: &Place) -> (Option<String>, Option<usize>) {
        let (own_step, item) = self.step_and_item(at);
        let step = match own_step {
            _ if place.step.is_empty() => own_step,
            Some(own_step) => Some(format!("{}/{own_step}", place.step)),
            None => Some(place.step.clone()),
        };
        (step, place.item.or(item).or_else(|| self.operation(at?.step)?.root.item))
    }

    /// The `kind` of a step in a report.
    pub(super) fn kind_of(&self, index: usize) -> &'static str {
        let step = &self.workflow.steps[index];
        match self.operation(index).map(|operation| &operation.action) {
            _ if self.is_undo(index) => "undo",
            None if step.sleep.is_some() => "sleep",
            None if step.wait_for.is_some() => "wait_for",
            None if step.ask.is_some() => "ask",
            Some(Action::Call { .. }) | None => "agent",
            Some(action) => action.kind(),
        }
    }

    /// How many runs enclose this one.
    pub fn depth(&self) -> u32 {
        self.start.parent.as_ref().map_or(0, |parent| parent.depth)
    }

    pub fn status(&self) -> RunStatus {
        match &self.finished {
            Some(finished) => finished.status,
            None if self.is_in_prelude() => RunStatus::Pending,
            None if self.parked_for() == Some(ParkedFor::Person) => RunStatus::Waiting,
            None => RunStatus::Running,
        }
    }

    /// Whether the run has failed or been cancelled. It may still be stopping its attempts, or undoing its work.
    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// Whether a run that is ending may yet wait for something, in its own undo or in that of a nested run.
    pub(super) fn may_still_wait(&self) -> bool {
        let mut tasks = self.open_tasks.union(&self.blocked_tasks);
        self.is_undoing() || tasks.any(|task| self.tasks[*task].assignment.may_undo)
    }

    /// The replica and the inbox message of the last claim.
    pub fn owner(&self) -> Option<(&str, u64)> {
        self.owner.as_ref().map(|(replica, message)| (replica.as_str(), *message))
    }

    /// The inbox message of the last claim.
    pub fn owning_message(&self) -> Option<u64> {
        self.owner().map(|(_, message)| message)
    }

    pub fn was_claimed_under(&self, message: u64) -> bool {
        self.claimed_under.contains(&message)
    }

    pub fn has_deadline(&self) -> bool {
        self.workflow.deadline.is_some()
    }

    /// When the run fails for lack of time. A run that only has its session left to save, or its work to undo, has no
    /// deadline any more.
    pub fn deadline(&self) -> Option<Timestamp> {
        if self.concluded.is_some() || self.ending.is_some() {
            return None;
        }
        let counted_from = self.start.created_at.max(self.start.start_at.unwrap_or_default());
        self.workflow.deadline.map(|deadline| counted_from + deadline.0)
    }

    /// When [`Run::decide`] must next be called, even with no input. `grace` is added to the timeouts of tasks.
    pub fn next_alarm(&self, grace: Duration) -> Option<Timestamp> {
        if self.finished.is_some() {
            return None;
        }
        // The decision that stopped the run's last attempt may have had no payloads, which an undo needs.
        if self.has_stopped() && self.is_undoing() {
            return self.ending.as_ref().map(|ending| ending.at);
        }
        let timers = self.open_tasks.iter().filter_map(|task| self.task_timer(*task, grace));
        timers.chain(self.next_timer()).chain(self.deadline()).min()
    }
}

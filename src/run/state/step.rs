//! The state of one step, and of each item in it.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use indexmap::IndexSet;
use serde_json::{Value, json};

use crate::protocol::{Outcome, Payload, Status};
use crate::spec::template::Scope;

/// The part of a step that gets a task and an outcome. A step has one unit, until `for_each` gives it one for each
/// item.
#[derive(Debug, Clone, Default)]
pub(crate) struct Unit {
    pub phase: Phase,
    /// The number of the unit's latest task.
    pub task: Option<usize>,
    /// The earlier results that the step's gate refused.
    pub low_confidence_results: Vec<Outcome>,
    pub input_approved: bool,
    /// The input that a team chose, or that a person has put in its place.
    pub team_input: Option<Payload>,
    /// An input that a person corrected.
    pub supplied_input: Option<Payload>,
    /// How many revisions the loop that ends at this unit has made.
    pub rounds: u32,
    pub revision: Option<Revision>,
    /// The numbers of the unit's latest wait and latest pause, which may have closed.
    pub wait: Option<usize>,
    pub pause: Option<usize>,
    /// The JSON Schema of that pause. A team sets it when it adds a question.
    pub schema: Option<Payload>,
    /// Whether that pause has reached its timeout.
    pub timed_out: bool,
}

/// Where a unit is in its life. The usual order is `New`, `Working`, `Returned`, `Done`. A wait puts `Asking` and
/// `Answered` before or after the task, and a revision or a low confidence leads back to `New`. A step
/// that calls nobody has `Paused` in place of `Working`.
#[derive(Debug, Clone, Default)]
pub(crate) enum Phase {
    #[default]
    New,
    /// Its task is in flight, or waits for its next attempt.
    Working,
    /// Its task is a nested run that waits for a person.
    Blocked,
    /// It waits for a time, a signal or a key: itself, through its suspended handler, or through its nested run.
    Paused,
    /// A result has come back, and nothing is decided about it yet.
    Returned(Box<Outcome>),
    /// The unit has an open wait.
    Asking,
    /// The wait with this number has its answer, and nothing is decided about it yet.
    Answered(usize),
    /// `None` if it was skipped.
    Done(Option<Box<Outcome>>),
}

/// What a unit is told when a revise loop runs it again.
#[derive(Debug, Clone)]
pub(crate) struct Revision {
    pub round: u32,
    pub feedback: Payload,
    pub previous: Payload,
    /// Set if `previous` is the output of a whole list, and only this item of it is meant.
    pub item: Option<usize>,
}

impl Unit {
    /// Whether the gate's `fallback` applies, which it does once the gate has refused a result.
    pub fn uses_fallback(&self) -> bool {
        !self.low_confidence_results.is_empty()
    }

    /// What templates and tasks see as `revision`.
    pub fn revision_view(&self) -> Value {
        match &self.revision {
            Some(Revision { round, feedback, previous, item }) => {
                let all = previous.value();
                json!({"round": round, "feedback": feedback.value(), "previous": item.map_or(&*all, |item| &all[item])})
            }
            None => json!({"round": 0, "feedback": null, "previous": null}),
        }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.phase {
            Phase::Done(outcome) => outcome.as_deref(),
            _ => None,
        }
    }
}

/// The units of one step. [`Self::set_phase`] keeps the sets and counts up to date, so that no decision has to look at
/// every item.
#[derive(Debug, Default)]
pub(crate) struct StepState {
    /// The list of a `for_each`, once the step has been expanded.
    pub items: Option<Payload>,
    units: Vec<Unit>,
    /// The units in the phase `New`.
    pub unstarted: BTreeSet<usize>,
    /// The units in the phase `Returned` or `Answered`.
    pub undecided: BTreeSet<usize>,
    pub working: usize,
    pub paused: usize,
    pub done: usize,
    pub failures: u32,
    /// The outcome of the whole step. It is `None` until every unit is done, and for a step that was skipped.
    outcome: Option<Outcome>,
    /// What the step's templates see of earlier steps. It is cached, because it is the same for every item.
    pub scope: OnceLock<Scope>,
    /// What the step's tasks see of earlier steps, cached for the same reason.
    pub upstream: OnceLock<Payload>,
}

impl StepState {
    pub fn single(unit: Unit) -> Self {
        Self::new(vec![unit], None)
    }

    fn new(units: Vec<Unit>, items: Option<Payload>) -> Self {
        let mut step = Self { unstarted: (0..units.len()).collect(), units, items, ..Self::default() };
        step.set_outcome_if_done();
        step
    }

    /// Returns the state that replaces this one when `for_each` has produced `count` items.
    pub fn expanded(&self, items: Payload, count: usize) -> Self {
        let revision = self.units.first().and_then(|unit| unit.revision.as_ref());
        let unit = |index: usize| Unit {
            revision: revision.map(|all| Revision { item: Some(index), ..all.clone() }),
            ..Unit::default()
        };
        Self::new((0..count).map(unit).collect(), Some(items))
    }

    pub fn units(&self) -> &[Unit] {
        &self.units
    }

    /// Moves a unit to a phase, and returns the unit for further changes.
    pub fn set_phase(&mut self, index: usize, phase: Phase) -> Result<&mut Unit, String> {
        match self.units.get(index).map(|unit| &unit.phase) {
            None => return Err(format!("there is no item {index}")),
            Some(Phase::Done(_)) => return Err("it is already done".to_owned()),
            Some(Phase::New) => {
                self.unstarted.remove(&index);
            }
            Some(Phase::Returned(_) | Phase::Answered(_)) => {
                self.undecided.remove(&index);
            }
            Some(Phase::Working) => self.working -= 1,
            Some(Phase::Paused) => self.paused -= 1,
            Some(Phase::Asking | Phase::Blocked) => {}
        }
        match &phase {
            Phase::New => {
                self.unstarted.insert(index);
            }
            Phase::Returned(_) | Phase::Answered(_) => {
                self.undecided.insert(index);
            }
            Phase::Working => self.working += 1,
            Phase::Paused => self.paused += 1,
            Phase::Asking | Phase::Blocked => {}
            Phase::Done(outcome) => {
                self.done += 1;
                if outcome.as_ref().is_some_and(|outcome| outcome.status == Status::Failed) {
                    self.failures += 1;
                }
            }
        }
        self.units[index].phase = phase;
        self.set_outcome_if_done();
        Ok(&mut self.units[index])
    }

    fn set_outcome_if_done(&mut self) {
        if !self.is_done() {
            return;
        }
        self.outcome = match self.items {
            None => self.units[0].outcome().cloned(),
            Some(_) => {
                let output = |unit: &Unit| unit.outcome().map(|outcome| outcome.output.clone()).unwrap_or_default();
                let outputs = Payload::list(self.units.iter().map(output).collect());
                Some(combine(outputs, self.units.iter().filter_map(Unit::outcome)))
            }
        };
    }

    pub fn is_done(&self) -> bool {
        self.done == self.units.len()
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    pub fn output(&self) -> Payload {
        self.outcome().map(|outcome| outcome.output.clone()).unwrap_or_default()
    }

    /// The status, confidence and sources of a step that is done.
    pub fn summary(&self) -> Value {
        match self.outcome() {
            Some(done) => json!({"status": done.status, "confidence": done.confidence, "sources": done.sources}),
            None => json!({"status": "skipped", "confidence": null, "sources": []}),
        }
    }

    /// What templates see of a step that is done.
    pub fn view(&self) -> Value {
        let describe_error = |(index, unit): (usize, &Unit)| {
            let error = unit.outcome()?.task_error()?;
            Some(json!({"item": self.items.is_some().then_some(index), "code": error.code, "message": error.message}))
        };
        let mut view = self.summary();
        view["output"] = self.output().to_value();
        view["errors"] = self.units.iter().enumerate().filter_map(describe_error).collect();
        view
    }
}

/// Combines several outcomes into one with this output. It is `partial` unless all are complete, and it has the lowest
/// confidence of those that did not fail, and the sources and caveats of all.
pub(crate) fn combine<'a>(output: Payload, parts: impl Iterator<Item = &'a Outcome>) -> Outcome {
    let mut whole = Outcome::complete(output);
    let mut sources = IndexSet::new();
    let mut caveats = IndexSet::new();
    for part in parts {
        if part.status != Status::Complete {
            whole.status = Status::Partial;
        }
        if part.status != Status::Failed {
            whole.confidence = whole.confidence.min(part.confidence);
            whole.is_certain |= part.is_certain;
        }
        sources.extend(&part.sources);
        caveats.extend(&part.caveats);
    }
    Outcome {
        sources: sources.into_iter().cloned().collect(),
        caveats: caveats.into_iter().cloned().collect(),
        ..whole
    }
}

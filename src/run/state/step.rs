//! The state of one step, and of each item in it.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use indexmap::IndexSet;
use serde_json::{Value, json};

use crate::protocol::{Outcome, Payload, Status};
use crate::spec::template::Scope;

/// A step has one unit, until `for_each` gives it one for each item.
#[derive(Debug, Clone, Default)]
pub(crate) struct Unit {
    pub phase: Phase,
    /// Its latest task.
    pub task: Option<usize>,
    /// Results that the gate sent back.
    pub doubted: Vec<Outcome>,
    pub approved: bool,
    /// The input that a team chose.
    pub given: Option<Payload>,
    /// An input that a person corrected.
    pub supplied: Option<Payload>,
    /// How often the loop that ends here has gone round.
    pub rounds: u32,
    pub revision: Option<Revision>,
}

#[derive(Debug, Clone, Default)]
pub(crate) enum Phase {
    #[default]
    New,
    /// Its task is in flight, or waits for its next attempt.
    Working,
    /// Its task is a nested run that waits for a person.
    Blocked,
    /// A result has come back, and nothing is decided about it yet.
    Returned(Box<Outcome>),
    Asking,
    /// This wait has its answer, and nothing is decided about it yet.
    Answered(usize),
    /// `None` if it was skipped.
    Done(Option<Box<Outcome>>),
}

#[derive(Debug, Clone)]
pub(crate) struct Revision {
    pub round: u32,
    pub feedback: Payload,
    pub previous: Payload,
    /// Set if `previous` is the output of a whole list, and only this item of it is meant.
    pub item: Option<usize>,
}

impl Unit {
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

/// The sets and counts follow the units' phases, so that no decision has to look at every item.
#[derive(Debug, Default)]
pub(crate) struct StepState {
    pub items: Option<Payload>,
    units: Vec<Unit>,
    /// Units that can start when there is room.
    pub fresh: BTreeSet<usize>,
    /// Units that wait for a decision.
    pub due: BTreeSet<usize>,
    pub working: usize,
    pub done: usize,
    pub failures: u32,
    /// Set once every unit is done. The inner `None` is a skipped step.
    pub result: Option<Option<Outcome>>,
    /// What the step's templates and tasks see of earlier steps. Made once, since every item shares it.
    pub scope: OnceLock<Scope>,
    pub upstream: OnceLock<Payload>,
}

impl StepState {
    pub fn of(units: Vec<Unit>, items: Option<Payload>) -> Self {
        let mut step = Self { fresh: (0..units.len()).collect(), units, items, ..Self::default() };
        step.close_if_done();
        step
    }

    pub fn expanded(&self, items: Payload, count: usize) -> Self {
        let revision = self.units.first().and_then(|unit| unit.revision.as_ref());
        let unit = |index: usize| Unit {
            revision: revision.map(|all| Revision { item: Some(index), ..all.clone() }),
            ..Unit::default()
        };
        Self::of((0..count).map(unit).collect(), Some(items))
    }

    pub fn units(&self) -> &[Unit] {
        &self.units
    }

    /// Moves a unit to a phase, and hands it out for whatever else changes with that.
    pub fn set(&mut self, index: usize, phase: Phase) -> Result<&mut Unit, String> {
        match self.units.get(index).map(|unit| &unit.phase) {
            None => return Err(format!("there is no item {index}")),
            Some(Phase::Done(_)) => return Err("it is already done".to_owned()),
            Some(Phase::New) => drop(self.fresh.remove(&index)),
            Some(Phase::Returned(_) | Phase::Answered(_)) => drop(self.due.remove(&index)),
            Some(Phase::Working) => self.working -= 1,
            Some(Phase::Asking | Phase::Blocked) => {}
        }
        match &phase {
            Phase::New => drop(self.fresh.insert(index)),
            Phase::Returned(_) | Phase::Answered(_) => drop(self.due.insert(index)),
            Phase::Working => self.working += 1,
            Phase::Asking | Phase::Blocked => {}
            Phase::Done(outcome) => {
                self.done += 1;
                self.failures += u32::from(outcome.as_ref().is_some_and(|outcome| outcome.status == Status::Failed));
            }
        }
        self.units[index].phase = phase;
        self.close_if_done();
        Ok(&mut self.units[index])
    }

    fn close_if_done(&mut self) {
        if self.done < self.units.len() {
            return;
        }
        self.result = Some(match self.items {
            None => self.units[0].outcome().cloned(),
            Some(_) => {
                let output = |unit: &Unit| unit.outcome().map(|outcome| outcome.output.clone()).unwrap_or_default();
                let outputs = Payload::list(self.units.iter().map(output).collect());
                Some(combine(outputs, self.units.iter().filter_map(Unit::outcome)))
            }
        });
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.result.as_ref()?.as_ref()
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
        let fault = |(index, unit): (usize, &Unit)| {
            let fault = unit.outcome()?.fault()?;
            Some(json!({"item": self.items.as_ref().map(|_| index), "code": fault.code, "message": fault.message}))
        };
        let mut view = self.summary();
        view["output"] = self.output().to_value();
        view["errors"] = self.units.iter().enumerate().filter_map(fault).collect();
        view
    }
}

/// One outcome for many: the lowest confidence of those that succeeded, and `partial` unless all are complete.
pub(crate) fn combine<'a>(output: Payload, parts: impl Iterator<Item = &'a Outcome>) -> Outcome {
    let mut whole = Outcome::complete(output);
    let (mut sources, mut caveats) = (IndexSet::new(), IndexSet::new());
    for part in parts {
        if part.status != Status::Complete {
            whole.status = Status::Partial;
        }
        if part.status != Status::Failed {
            whole.confidence = whole.confidence.min(part.confidence);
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

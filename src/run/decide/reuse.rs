//! The results that `muster runs retry` carries over from an earlier run.
//!
//! `reuse_plan` picks them from the earlier run, and the new run's first event stores copies, so the earlier run
//! may expire. The new run reads them as [`Reuse`], and looks there before it gives a unit a task.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::protocol::{Outcome, Payload, Retry};
use crate::run::event::{Handoff, UnitId};
use crate::run::request_digest;

/// What a run may still reuse. It is empty unless the run is a retry.
#[derive(Debug, Default)]
pub(crate) struct Reuse {
    pub run_id: String,
    copies: HashMap<UnitId, ReusedUnit>,
    operations: BTreeMap<String, ReusedOperation>,
    notes: BTreeMap<usize, String>,
    is_undone: bool,
}

/// The stored format of [`Reuse`].
#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub run_id: String,
    pub copies: Vec<ReusedUnit>,
    /// For each step, a line for the report on how the versions of its agents affect its reuse.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<usize, String>,
    /// By the key that an operation has in every run.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub operations: BTreeMap<String, ReusedOperation>,
    /// Whether work of the earlier run, or of a run around it, was undone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_undone: bool,
}

/// What is kept of one operation of the earlier run. Its fields are as in [`ReusedUnit`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ReusedOperation {
    pub agent: String,
    pub outcome: Option<Outcome>,
    pub task_id: Option<String>,
}

/// What is kept of one unit of the earlier run.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ReusedUnit {
    pub at: UnitId,
    pub agent: String,
    /// The digest of the unit's request. If it is set, the unit is reused only for the very same request. That is
    /// needed when an earlier step runs again, and for a nested run that is retried.
    pub request: Option<String>,
    /// `None` for a nested run that must run again.
    pub outcome: Option<Outcome>,
    /// The id of such a nested run, so that the new nested run can reuse what it finished.
    pub task_id: Option<String>,
}

impl Reuse {
    pub fn read(stored: Option<&Payload>) -> Result<Self, String> {
        let Some(stored) = stored else { return Ok(Self::default()) };
        let Stored { run_id, copies, notes, operations, is_undone } =
            stored.parse().map_err(|error| format!("what it reuses is unreadable: {error}"))?;
        Ok(Self {
            run_id,
            copies: copies.into_iter().map(|reused| (reused.at, reused)).collect(),
            operations,
            notes,
            is_undone,
        })
    }

    fn matching(&self, at: UnitId, handoff: &Handoff, agent: &str) -> Option<&ReusedUnit> {
        let reused = self.copies.get(&at)?;
        let fits = reused.request.as_ref().is_none_or(|request| *request == request_digest(agent, &handoff.payload));
        fits.then_some(reused)
    }

    pub fn outcome(&self, at: UnitId, handoff: &Handoff, agent: &str) -> Option<Outcome> {
        self.matching(at, handoff, agent)?.outcome.clone()
    }

    /// The earlier nested run that a new nested run for this unit is a retry of.
    pub fn nested_retry(&self, at: UnitId, handoff: &Handoff, agent: &str) -> Option<Retry> {
        let reused = self.matching(at, handoff, agent).filter(|reused| reused.agent == agent)?;
        Some(Retry { run_id: reused.task_id.clone()?, from: None, undone: self.is_undone })
    }

    /// The outcome of a step that only waits. It is kept only if everything before the step is reused too.
    pub fn outcome_of_wait(&self, at: UnitId) -> Option<Outcome> {
        self.copies.get(&at)?.outcome.clone()
    }

    pub fn operation_outcome(&self, key: &str) -> Option<&Outcome> {
        self.operations.get(key)?.outcome.as_ref()
    }

    /// Like [`Self::nested_retry`], for a call.
    pub fn operation_retry(&self, key: &str) -> Option<Retry> {
        Some(Retry { run_id: self.operations.get(key)?.task_id.clone()?, from: None, undone: self.is_undone })
    }

    /// Like [`Self::take`], for an operation.
    pub fn take_operation(&mut self, key: &str) -> Option<String> {
        self.operations.remove(key).map(|reused| reused.agent)
    }

    pub fn note(&self, step: usize) -> Option<&String> {
        self.notes.get(&step)
    }

    /// Drops what is kept of a unit that is done, and returns the agent that did its work in the earlier run.
    pub fn take(&mut self, at: UnitId) -> Option<String> {
        self.copies.remove(&at).map(|reused| reused.agent)
    }

    /// Drops what is kept of a step, because a revision needs new work from it.
    pub fn forget(&mut self, step: usize) {
        self.copies.retain(|at, _| at.step != step);
        self.notes.remove(&step);
    }
}

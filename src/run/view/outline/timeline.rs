//! The rows of a run's waterfall. They form a tree, and a page has the rows directly below one of them.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::Window;
use super::bars::Bar;
use crate::run::Run;
use crate::run::event::UnitId;

/// Some of the rows below a run, a step or an item.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub(crate) struct TimelinePage {
    /// A run has its steps and undos, a `for_each` its items, and a handler its operations.
    rows: Vec<TimelineRow>,
    total: usize,
    /// What the run as a whole has waited for. It is empty below a step.
    bars: Vec<Bar>,
}

#[derive(Debug, Serialize, JsonSchema)]
struct TimelineRow {
    step: String,
    item: Option<usize>,
    /// As for a step.
    kind: &'static str,
    agent: String,
    status: &'static str,
    /// Oldest first.
    bars: Vec<Bar>,
    /// How many rows are directly below it.
    rows: usize,
    /// The run that does its work, which has a timeline of its own.
    nested_run_id: Option<String>,
}

impl Run {
    /// The unit or the step that a caller names. It is `None` if the step has no such item.
    pub fn find_unit(&self, step: usize, item: Option<usize>) -> Option<UnitId> {
        item.is_none_or(|item| self.has_item(step, item)).then_some(UnitId { step, item })
    }

    /// The rows below `parent`, or those of the run itself.
    pub fn timeline_page(&self, parent: Option<UnitId>, window: Window) -> TimelinePage {
        let mut steps_below = HashMap::<Option<UnitId>, Vec<usize>>::new();
        for step in 0..self.steps.len() {
            steps_below.entry(self.parent_step(step)).or_default().push(step);
        }
        let count_below = |at: Option<UnitId>| {
            let steps = steps_below.get(&at).map_or(0, Vec::len);
            at.and_then(|at| self.item_count(at)).unwrap_or(steps)
        };
        let row = |index: usize| {
            let at = match parent {
                Some(list) if self.item_count(list).is_some() => UnitId { item: Some(index), ..list },
                _ => UnitId::of(steps_below[&parent][index]),
            };
            self.timeline_row(at, count_below(Some(at)))
        };
        let total = count_below(parent);
        let bars = if parent.is_none() { self.bars(None) } else { Vec::new() };
        TimelinePage { rows: window.within(total).map(row).collect(), total, bars }
    }

    /// How many items there are, if `at` names a whole `for_each` step that has its list.
    pub(super) fn item_count(&self, at: UnitId) -> Option<usize> {
        let state = &self.steps[at.step];
        (at.item.is_none() && state.items.is_some()).then_some(state.units().len())
    }

    fn timeline_row(&self, at: UnitId, rows: usize) -> TimelineRow {
        let step = &self.workflow.steps[at.step];
        TimelineRow {
            step: step.id.clone(),
            item: at.item,
            kind: self.kind_of(at.step),
            agent: step.agent.clone(),
            status: self.status_at(at),
            bars: self.bars(Some(at)),
            rows,
            nested_run_id: if self.item_count(at).is_none() { self.nested_run_of(at) } else { None },
        }
    }
}

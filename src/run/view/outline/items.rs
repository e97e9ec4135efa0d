//! The items of a `for_each`, a page at a time.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::{Window, millis_between};
use crate::protocol::Status;
use crate::run::Run;
use crate::run::event::UnitId;
use crate::run::state::step::Phase;
use crate::run::view::history::Mark;
use crate::text::clip;

/// Every status that a step or an item can have.
pub(crate) const STATUSES: [&str; 10] =
    ["pending", "queued", "running", "waiting", "suspended", "complete", "partial", "failed", "skipped", "cancelled"];

/// Some of the items of a `for_each`.
#[derive(Debug, Serialize, JsonSchema)]
pub(crate) struct ItemPage {
    /// Those that have failed, then those that wait for a person, then the others. Each group is in the list's order.
    items: Vec<Item>,
    /// How many items have the `status` that was asked for.
    total: usize,
    /// How many items have each status.
    counts: BTreeMap<&'static str, usize>,
}

#[derive(Debug, Serialize, JsonSchema)]
struct Item {
    /// From 0.
    item: usize,
    /// As for a step.
    status: &'static str,
    /// How many results it has had.
    attempts: usize,
    /// From its first start to its end, once it is done.
    duration_ms: Option<u64>,
    /// The beginning of the message, if it has failed.
    error: Option<String>,
}

impl Run {
    /// A step that has no list, or none yet, has no items.
    pub fn item_page(&self, step: usize, status: Option<&str>, window: Window) -> ItemPage {
        let state = &self.steps[step];
        let count = if state.items.is_some() { state.units().len() } else { 0 };
        let mut counts = BTreeMap::new();
        let mut matching = Vec::new();
        for item in 0..count {
            let own = self.item_status(step, item);
            *counts.entry(own).or_default() += 1;
            if status.is_none_or(|status| status == own) {
                matching.push((item, own));
            }
        }
        matching.sort_by_key(|(_, status)| (*status != "failed", *status != "waiting"));
        let items =
            matching[window.within(matching.len())].iter().map(|&(item, status)| self.item_summary(step, item, status));
        ItemPage { items: items.collect(), total: matching.len(), counts }
    }

    fn item_summary(&self, step: usize, item: usize, status: &'static str) -> Item {
        let at = UnitId { step, item: Some(item) };
        let outcome = self.unit(at).outcome();
        let marks = self.history.of(Some(at));
        let extent = marks.first().zip(marks.last()).filter(|_| outcome.is_some());
        Item {
            item,
            status,
            attempts: marks.iter().filter(|(_, mark)| matches!(mark, Mark::Ended { .. })).count(),
            duration_ms: extent.map(|((first, _), (last, _))| millis_between(*first, *last)),
            error: outcome.and_then(|outcome| outcome.task_error()).map(|error| clip(&error.message, 200)),
        }
    }

    /// The status of an item, or of a whole step if `at` names no item.
    pub(super) fn status_at(&self, at: UnitId) -> &'static str {
        match at.item {
            Some(item) => self.item_status(at.step, item),
            None => self.step_report(at.step).status,
        }
    }

    fn item_status(&self, step: usize, item: usize) -> &'static str {
        let unit = &self.steps[step].units()[item];
        match &unit.phase {
            Phase::Done(None) => "skipped",
            Phase::Done(Some(outcome)) => match outcome.status {
                Status::Complete => "complete",
                Status::Partial => "partial",
                Status::Failed => "failed",
            },
            _ if self.was_stopped(step) => "cancelled",
            Phase::New => "pending",
            Phase::Asking | Phase::Blocked => "waiting",
            Phase::Paused => "suspended",
            Phase::Working => match unit.task.and_then(|task| self.tasks[task].in_flight()) {
                Some(attempt) if attempt.started_at.is_none() => "queued",
                _ => "running",
            },
            Phase::Returned(_) | Phase::Answered(_) => "running",
        }
    }
}

//! What another result of one task would have done to the rest of its recorded run: which gates and conditions would go
//! the other way, and which consumers would refuse their input.
//!
//! Both results are tried in the same way, with today's definitions of the run's steps and today's contracts.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::record::RecordedTask;
use super::trial::{Delivery, Trial, Verdict};
use crate::protocol::{Mismatch, Outcome, Payload};
use crate::run::Run;
use crate::spec::System;
use crate::text::clip;

#[derive(Debug, Default)]
pub(crate) struct Impact {
    pub breaks: Vec<Break>,
    pub flips: Vec<Flip>,
}

/// A consumer that would refuse what it is given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Break {
    /// The consumer's step. It is null for the output of the workflow itself.
    pub step: Option<String>,
    /// The agent, workflow or team whose contract is broken.
    pub consumer: String,
    /// In words.
    pub message: String,
    /// The first places at which the payload breaks the contract.
    pub mismatches: Vec<Mismatch>,
}

/// A gate or a condition that would go the other way.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Flip {
    /// The step that has it, or the tool that the rule is for.
    pub step: String,
    /// `gate`, `when`, `approve_when`, `revise.while`, or `approve` for a model agent's rule.
    pub key: String,
    /// As in the manifest.
    pub condition: String,
    /// `true` or `false`, or for a gate `passes`, `caveat` or `refused`. A condition that cannot be worked out has
    /// `error`, and one for each item has a count.
    pub before: String,
    /// The same, for the new result.
    pub after: String,
}

impl Run {
    /// `after` must be a success. A task that a handler or a team has asked for has no gates and no consumers that
    /// Muster knows of.
    pub fn impact(&self, system: &System, task: &RecordedTask, after: &Outcome) -> Impact {
        let before = &task.ended.outcome;
        let at = task.ended.at;
        if self.operation(at.step).is_some() || !self.plan.workflows.contains_key(&self.start.target) {
            return Impact::default();
        }
        // Trying an item takes time in proportion to its whole list.
        let is_same = |a: &Outcome, b: &Outcome| {
            (a.status, a.confidence, &a.contract, &a.changes) == (b.status, b.confidence, &b.contract, &b.changes)
                && *a.output.value() == *b.output.value()
        };
        if at.item.is_some() && is_same(before, after) {
            return Impact::default();
        }
        let has_failed = before.task_error().is_some();
        let [before, after] = Trial::of_both(self, system, task, [before, after]);
        // A failure has met no gate and no condition.
        Impact { flips: if has_failed { Vec::new() } else { flips(&before, &after) }, breaks: breaks(&before, &after) }
    }
}

fn flips(before: &Trial<'_>, after: &Trial<'_>) -> Vec<Flip> {
    let describe = |outcomes: &[&str]| match outcomes {
        [only] => (*only).to_owned(),
        all => format!("true for {} of {} items", all.iter().filter(|outcome| **outcome == "true").count(), all.len()),
    };
    let flip = |new: &Verdict| {
        let old = before.verdicts.iter().find(|old| old.step == new.step && old.key == new.key)?;
        // A list that has only grown or shrunk is a changed field, and no condition has gone the other way.
        let is_uniform = |outcome: &&str| old.outcomes.iter().chain(&new.outcomes).all(|other| other == outcome);
        (old.outcomes != new.outcomes && !old.outcomes.iter().chain(&new.outcomes).any(is_uniform)).then(|| Flip {
            step: new.step.clone(),
            key: new.key.to_owned(),
            condition: clip(&new.condition, 300),
            before: describe(&old.outcomes),
            after: describe(&new.outcomes),
        })
    };
    after.verdicts.iter().filter_map(flip).collect()
}

/// The first payload that each consumer would refuse, of those that the new result has a part in.
fn breaks(before: &Trial<'_>, after: &Trial<'_>) -> Vec<Break> {
    let key = |delivery: &Delivery| {
        let payload = delivery.payload.as_ref().map(Value::to_string).map_err(String::clone);
        (delivery.step.clone(), delivery.contract.clone(), payload)
    };
    let earlier: HashSet<_> = before.deliveries.iter().map(key).collect();
    let mut found: Vec<Break> = Vec::new();
    for delivery in after.deliveries.iter().filter(|delivery| delivery.is_direct || !earlier.contains(&key(delivery))) {
        if found.iter().any(|known| known.step == delivery.step) {
            continue;
        }
        let (message, mut mismatches) = match &delivery.payload {
            Err(why) => (why.clone(), Vec::new()),
            Ok(value) => match after.admit(delivery, &Payload::new(value.clone())) {
                Ok(()) => continue,
                Err(error) => {
                    (error.message, error.violation.map(|violation| violation.mismatches).unwrap_or_default())
                }
            },
        };
        mismatches.truncate(5);
        let message = clip(&message, 500);
        found.push(Break { step: delivery.step.clone(), consumer: delivery.consumer.clone(), message, mismatches });
    }
    found
}

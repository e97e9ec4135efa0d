//! [`Schedule`]: a target that is run at set times. `timing` says which times those are.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::template::{Scope, names_in_value};
use super::{DefinitionError, Limits, System, Timing, check_name};
use crate::error::{Error, Result, UsageKind};
use crate::protocol::{Timestamp, digest};
use crate::text::suggest;

/// The label that names the schedule of a run.
pub(crate) const SCHEDULE_LABEL: &str = "schedule";

/// The one variable of a schedule's `input`.
const SCHEDULED_AT: &str = "scheduled_at";

/// A checked `[schedules.NAME]` table.
#[derive(Debug, Clone)]
pub(crate) struct Schedule {
    pub target: String,
    pub timing: Timing,
    /// A template, with `${VAR}` left in place.
    pub input: Value,
    pub overlap: Overlap,
    /// How late a time may still run.
    pub catch_up: Duration,
}

/// What becomes of a time that comes while the schedule's previous run is unfinished.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Overlap {
    /// It does not run.
    #[default]
    Skip,
    /// It runs beside the previous one.
    Allow,
    /// It runs after the previous one.
    Queue,
}

impl Schedule {
    pub(super) fn check(&self, name: &str, system: &System) -> Result<(), DefinitionError> {
        check_name("a schedule", name)?;
        if !system.interfaces.contains_key(&self.target) {
            let cause = format!("the target `{}` is not an agent, a workflow or a team", self.target);
            return Err(DefinitionError::new(&["target"], cause, suggest(&self.target, system.interfaces.keys())));
        }
        let names = names_in_value(&self.input)
            .map_err(|cause| DefinitionError::new(&["input"], cause, "templates are written in Jinja"))?;
        match names.iter().find(|name| name.keys() != [SCHEDULED_AT]) {
            Some(name) => {
                let cause = format!("`input` reads `{name}`, which is not there");
                Err(DefinitionError::new(&["input"], cause, "here it can read only `scheduled_at`, which is a string"))
            }
            None => Ok(()),
        }
    }

    /// Builds the input for one time. `template` is [`Self::input`] with its `${VAR}` expanded.
    pub fn render(&self, template: &Value, time: Timestamp, limits: &Limits) -> Result<Value> {
        let scope = Scope::default().with(SCHEDULED_AT, &self.timing.format(time).into());
        scope.render(template, limits).map_err(|error| {
            Error::usage_of(UsageKind::InvalidInput, format!("cannot build the schedule's input: {error}"))
                .help("correct its `input` in the manifest")
        })
    }

    /// Differs between two schedules if any of their keys does.
    pub fn digest(&self) -> String {
        let keys = json!([self.target, self.timing.to_string(), self.input, self.overlap, self.catch_up]);
        digest(keys.to_string().as_bytes())
    }
}

impl System {
    pub fn schedule(&self, name: &str) -> Result<&Schedule> {
        self.schedules.get(name).ok_or_else(|| {
            Error::not_found(format!("the manifest has no schedule `{name}`"))
                .help(suggest(name, self.schedules.keys()))
        })
    }
}

//! The `[schedules]` tables.

use serde::Deserialize;
use serde_json::{Value, json};

use super::env;
use super::project::Project;
use crate::error::{Error, Result, UsageKind};
use crate::protocol::{ContractId, Payload, Timestamp};
use crate::run::dry_run;
use crate::spec::{self, DefinitionError, HumanDuration, Overlap, Timing};

const DEFAULT_CATCH_UP: HumanDuration = HumanDuration::secs(3600);

/// A `[schedules.NAME]` table as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Schedule {
    target: String,
    cron: Option<String>,
    every: Option<HumanDuration>,
    timezone: Option<String>,
    input: Option<Value>,
    #[serde(default)]
    overlap: Overlap,
    catch_up: Option<HumanDuration>,
}

impl Schedule {
    pub fn into_spec(self) -> Result<spec::Schedule, DefinitionError> {
        Ok(spec::Schedule {
            target: self.target,
            timing: Timing::new(self.cron.as_deref(), self.every, self.timezone.as_deref())?,
            input: self.input.unwrap_or_else(|| json!({})),
            overlap: self.overlap,
            catch_up: self.catch_up.unwrap_or(DEFAULT_CATCH_UP).0,
        })
    }
}

impl Project {
    /// Builds a schedule's input for one time, with this process's variables, and checks that the target can start
    /// with it. Returns its contract version too. An error is of the kind [`UsageKind::InvalidInput`], unless it is
    /// about a variable that is not set.
    pub fn scheduled_input(&self, schedule: &spec::Schedule, time: Timestamp) -> Result<(Payload, Option<ContractId>)> {
        let template = env::expand_template(&schedule.input)?;
        let input = Payload::new(schedule.render(&template, time, &self.system.limits)?);
        let contract = dry_run(&self.system, &schedule.target, &input).map_err(|error| {
            let cause = format!("`{}` cannot run on the schedule's input: {}", schedule.target, error.message);
            Error::usage_of(UsageKind::InvalidInput, cause).help("correct its `input` in the manifest")
        })?;
        Ok((input, contract))
    }
}

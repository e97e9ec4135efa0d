//! The input of a schedule's run.

use super::env;
use super::project::Project;
use crate::error::{Error, Result, UsageKind};
use crate::protocol::{ContractId, Payload, Timestamp};
use crate::run::dry_run;
use crate::spec::Schedule;

impl Project {
    /// Builds a schedule's input for one time, with this process's variables, and checks that the target can start
    /// with it. Returns its contract version too. An error is of the kind [`UsageKind::InvalidInput`], unless it is
    /// about a variable that is not set.
    pub fn scheduled_input(&self, schedule: &Schedule, time: Timestamp) -> Result<(Payload, Option<ContractId>)> {
        let template = env::expand_template(&schedule.input)?;
        let input = Payload::new(schedule.render(&template, time, &self.system.limits)?);
        let contract = dry_run(&self.system, &schedule.target, &input).map_err(|error| {
            let cause = format!("`{}` cannot run on the schedule's input: {}", schedule.target, error.message);
            Error::usage_of(UsageKind::InvalidInput, cause).help("correct its `input` in the manifest")
        })?;
        Ok((input, contract))
    }
}

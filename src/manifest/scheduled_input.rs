//! The input of a schedule's run.

use super::env;
use super::project::Project;
use crate::error::{Error, Result, UsageKind};
use crate::protocol::{ContractId, Payload, Timestamp};
use crate::run::dry_run;
use crate::spec::{KeySource, SCHEDULE_LABEL};

impl Project {
    /// Builds a schedule's input for one time, with this process's variables, and checks that the target can start
    /// with it. Returns its contract version too. An error is of the kind [`UsageKind::InvalidInput`], unless it is
    /// about a variable that is not set.
    pub fn scheduled_input(&self, name: &str, time: Timestamp) -> Result<(Payload, Option<ContractId>)> {
        let schedule = self.system.schedule(name)?;
        let template = env::expand_template(&schedule.input)?;
        let input = Payload::new(schedule.render(&template, time, &self.system.limits)?);
        let contract = dry_run(&self.system, &schedule.target, &input).map_err(|error| {
            let cause = format!("`{}` cannot run on the schedule's input: {}", schedule.target, error.message);
            Error::usage_of(UsageKind::InvalidInput, cause).help("correct its `input` in the manifest")
        })?;
        let labels = [(SCHEDULE_LABEL.to_owned(), name.to_owned())].into();
        let source = KeySource { input: &input, contract: contract.as_ref(), session: None, labels: &labels };
        self.system.key_of(&schedule.target, &source).map_err(|error| {
            let cause = error.message.rsplit_once("; ").map_or(error.message.as_str(), |(cause, _)| cause);
            Error::usage_of(UsageKind::InvalidInput, cause).help(
                "a schedule's run has only its `input` and the label `schedule`, so the key must read one of those",
            )
        })?;
        Ok((input, contract))
    }
}

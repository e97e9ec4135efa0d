//! The `[schedules]` tables.

use serde::Deserialize;
use serde_json::{Value, json};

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

//! The `[schedules]` tables.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::spec::{self, DefinitionError, HumanDuration, Overlap, Timing};

const DEFAULT_CATCH_UP: HumanDuration = HumanDuration::secs(3600);

/// A `[schedules.NAME]` table as it is written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Schedule {
    /// The agent, workflow or team to run.
    target: String,
    /// A cron expression, such as `"0 8 * * mon-fri"`. A schedule has either this or `every`.
    cron: Option<String>,
    /// An interval in whole seconds, such as `"10m"`.
    every: Option<HumanDuration>,
    /// The IANA name of the zone for `cron`. The default is `"UTC"`.
    timezone: Option<String>,
    /// The run's input. Its strings are templates, which can read `scheduled_at`.
    input: Option<Value>,
    /// What becomes of a time that comes while the previous run is unfinished.
    #[serde(default)]
    overlap: Overlap,
    /// How late a missed time still runs. The default is `"1h"`.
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

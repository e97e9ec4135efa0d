//! Reads the kinds of value that OpenTelemetry's variables have.
//!
//! A value that Muster cannot use is refused by name in one of two ways. If spans would be lost or sampled wrongly
//! without it, its reader returns an error, which stops the process. Otherwise it gets a warning and the default
//! applies, since a cluster may set the variable for every pod, with other programs in mind.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::error::Error;

/// What OpenTelemetry suggests in place of no time limit.
const FOREVER: Duration = Duration::from_millis(i32::MAX as u64);

/// A variable that is set. It has no `Debug`, because its value may be secret.
pub(super) struct Variable {
    pub name: String,
    pub value: String,
}

impl Variable {
    pub fn read(name: &str) -> Option<Self> {
        let value = std::env::var(name).ok()?.trim().to_owned();
        (!value.is_empty()).then(|| Self { name: name.to_owned(), value })
    }

    /// Reads an option of the OTLP exporter, such as `TIMEOUT`. The variable for traces overrides the general one.
    pub fn otlp(option: &str) -> Option<Self> {
        Self::read(&format!("OTEL_EXPORTER_OTLP_TRACES_{option}"))
            .or_else(|| Self::read(&format!("OTEL_EXPORTER_OTLP_{option}")))
    }

    /// The value of an enumeration, in which case does not matter.
    pub fn word(&self) -> String {
        self.value.to_lowercase()
    }

    /// The items of a list with commas, without the empty ones.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    /// Builds the error that stops the process.
    pub fn refuse(&self, problem: &str, remedy: &str) -> Error {
        Error::usage(format!("{}: {problem}", self.name)).help(remedy)
    }
}

/// The warnings about values that are ignored. They are logged later, because the log is set up after the traces.
#[derive(Default)]
pub(super) struct Warnings(Vec<String>);

impl Warnings {
    pub fn add(&mut self, variable: &Variable, problem: &str, remedy: &str) {
        self.0.push(format!("{}: {problem}; {remedy}", variable.name));
    }

    /// Warns that the whole value is ignored. It quotes the value, so it is not for a secret.
    pub fn ignore(&mut self, variable: &Variable, remedy: &str) {
        self.add(variable, &format!("{:?} is ignored", variable.value), remedy);
    }

    pub fn flag(&mut self, variable: Option<Variable>) -> bool {
        let Some(variable) = variable else { return false };
        let word = variable.word();
        if word != "true" && word != "false" {
            self.ignore(&variable, "use `true` or `false`");
        }
        word == "true"
    }

    pub fn number(&mut self, variable: Option<Variable>, range: RangeInclusive<u32>) -> Option<u32> {
        let variable = variable?;
        let number = variable.value.parse().ok().filter(|number| range.contains(number));
        if number.is_none() {
            self.ignore(&variable, &format!("use a whole number from {} to {}", range.start(), range.end()));
        }
        number
    }

    pub fn duration(&mut self, variable: Option<Variable>) -> Option<Duration> {
        let variable = variable?;
        let millis = variable.value.parse::<u64>().ok();
        if millis.is_none() {
            self.ignore(&variable, "use a whole number of milliseconds, such as 5000");
        }
        millis.map(|millis| Duration::from_millis(millis).min(FOREVER))
    }

    /// Like [`Self::duration`], but 0 means no limit.
    pub fn timeout(&mut self, variable: Option<Variable>) -> Option<Duration> {
        self.duration(variable).map(|timeout| if timeout.is_zero() { FOREVER } else { timeout })
    }

    pub fn log(self) {
        for warning in self.0 {
            tracing::warn!("{warning}");
        }
    }
}

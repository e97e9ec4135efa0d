//! Decides when `muster dev` looks for edits, and when it acts on one.

use std::time::Duration;

use super::types::ProgramSet;

const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// A project that takes long to read is read less often, so that reading takes one part in this many of the time.
const IDLE_FACTOR: u32 = 20;
/// How long an edit must stay as it is. An editor may save in several steps, or save several files.
const SETTLE_TIME: Duration = Duration::from_millis(250);

/// The programs that the project asks for, or why it cannot be read.
pub(super) type Reading = Result<ProgramSet, String>;

/// The supervisor gives each reading of the project to `settled`, and then waits for `pause` before the next.
pub(super) struct Reloader {
    last: Option<Reading>,
    reported_error: Option<String>,
    pub pause: Duration,
}

impl Reloader {
    pub(super) fn new() -> Self {
        Self { last: None, reported_error: None, pause: INTERVAL }
    }

    /// Returns the reading if it equals the one before. An error is returned only once.
    pub(super) fn settled(&mut self, reading: Reading, took: Duration) -> Option<Reading> {
        if self.last.as_ref() != Some(&reading) {
            self.last = Some(reading);
            self.pause = SETTLE_TIME;
            return None;
        }
        self.pause = (took * IDLE_FACTOR).clamp(INTERVAL, LONGEST_INTERVAL);
        let error = reading.as_ref().err().cloned();
        let is_repeated = error.is_some() && error == self.reported_error;
        self.reported_error = error;
        (!is_repeated).then_some(reading)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_that_passes_is_ignored_and_an_error_is_given_once() {
        let good = |text: &str| Ok(ProgramSet { fingerprint: text.into(), ..ProgramSet::default() });
        let bad = || Err("no manifest".to_owned());
        let mut reloader = Reloader::new();
        let readings = [bad(), good("half"), good("whole"), good("whole"), bad(), bad(), bad()];
        let settled = readings.map(|reading| reloader.settled(reading, Duration::ZERO));
        assert_eq!(settled, [None, None, None, Some(good("whole")), None, Some(bad()), None]);
    }
}

//! [`Timing`]: the times of a schedule, from a cron expression or an interval.

use std::fmt;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;

use super::{DefinitionError, HumanDuration};
use crate::protocol::Timestamp;
use crate::text::{clip, suggest};

/// The times of a cron expression can only be counted one by one, so counting stops here.
const MAX_COUNTED: u64 = 2000;

const CRON_REMEDY: &str = "write the minute, hour, day of the month, month and day of the week, as in \"0 2 * * *\"";
const INTERVAL_REMEDY: &str = "for an interval, replace `cron` with a key such as `every = \"90m\"`";

/// The fields of a cron expression: the name, the values, and the longest step.
const FIELDS: [(&str, &str, u64); 6] = [
    ("second", "0 to 59", 60),
    ("minute", "0 to 59", 60),
    ("hour", "0 to 23", 24),
    ("day of the month", "1 to 31", 31),
    ("month", "1 to 12 or `jan` to `dec`", 12),
    ("day of the week", "0 to 7 or `mon` to `sun`", 7),
];

/// A series of times, each of them a whole second.
#[derive(Debug, Clone)]
pub(crate) struct Timing {
    rule: Rule,
    zone: TimeZone,
}

#[derive(Debug, Clone)]
enum Rule {
    Cron {
        written: String,
        parsed: Box<Cron>,
    },
    /// The multiples of this many seconds since 1970, so that every process finds the same times.
    Every(u64),
}

/// Consecutive times of a schedule.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Times {
    pub first: Timestamp,
    pub last: Timestamp,
    /// `None` if they are too many to count.
    pub count: Option<u64>,
}

impl Times {
    pub fn only(time: Timestamp) -> Self {
        Self { first: time, last: time, count: Some(1) }
    }
}

impl Timing {
    /// Checks the keys `cron`, `every` and `timezone`.
    pub fn new(cron: Option<&str>, every: Option<HumanDuration>, zone: Option<&str>) -> Result<Self, DefinitionError> {
        let rule = match (cron, every) {
            (Some(cron), None) => parse_cron(cron)?,
            (None, Some(every)) if every.0.is_zero() || every.0.subsec_nanos() > 0 => {
                let cause = format!("`every` is {every}, and must be a whole number of seconds from 1");
                return Err(DefinitionError::new(&["every"], cause, "write a duration such as \"10m\""));
            }
            (None, Some(every)) => Rule::Every(every.0.as_secs()),
            (Some(_), Some(_)) => {
                return Err(DefinitionError::new(&["every"], "the schedule has both `cron` and `every`", "remove one"));
            }
            (None, None) => {
                let remedy = "add `cron = \"0 2 * * *\"` or `every = \"10m\"`";
                return Err(DefinitionError::new(&[], "the schedule does not say when it runs", remedy));
            }
        };
        let timing = Self { rule, zone: zone.map_or(Ok(TimeZone::UTC), find_zone)? };
        if timing.after(Timestamp::default()).is_none() {
            let cause = format!("`{}` names a day that no year has", cron.unwrap_or_default());
            return Err(DefinitionError::new(&["cron"], cause, "for the last day of a month, write `L` as its day"));
        }
        Ok(timing)
    }

    pub fn cron(&self) -> Option<&str> {
        match &self.rule {
            Rule::Cron { written, .. } => Some(written),
            Rule::Every(_) => None,
        }
    }

    pub fn every(&self) -> Option<HumanDuration> {
        match self.rule {
            Rule::Cron { .. } => None,
            Rule::Every(seconds) => Some(HumanDuration::secs(seconds)),
        }
    }

    pub fn zone(&self) -> &str {
        self.zone.iana_name().unwrap_or("UTC")
    }

    /// The first time that is later than `time`.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let next = match &self.rule {
            Rule::Cron { parsed, .. } => from_local(&parsed.find_next_occurrence(&self.local(time)?, false).ok()?),
            Rule::Every(seconds) => at_second((second_of(time) / seconds + 1) * seconds),
        };
        Some(next).filter(|next| *next > time)
    }

    /// All the times that are later than `time`.
    pub fn all_after(&self, time: Timestamp) -> impl Iterator<Item = Timestamp> {
        std::iter::successors(self.after(time), |time| self.after(*time))
    }

    /// The times from `first`, which is one of them, up to and including `end`. It takes little work however many
    /// they are.
    pub fn between(&self, first: Timestamp, end: Timestamp) -> Times {
        let parsed = match &self.rule {
            Rule::Every(seconds) => {
                let further = end.since(first).as_secs() / seconds;
                return Times { first, last: first + Duration::from_secs(further * seconds), count: Some(further + 1) };
            }
            Rule::Cron { parsed, .. } => parsed,
        };
        let mut last = first;
        for count in 1..=MAX_COUNTED {
            match self.after(last).filter(|next| *next <= end) {
                Some(next) => last = next,
                None => return Times { first, last, count: Some(count) },
            }
        }
        let latest = self.local(end).and_then(|end| parsed.find_previous_occurrence(&end, true).ok());
        Times { first, last: latest.map_or(last, |latest| from_local(&latest).max(last)), count: None }
    }

    /// Writes a time as RFC 3339, with the date and the offset that it has in the schedule's zone.
    pub fn format(&self, time: Timestamp) -> String {
        match self.local(time) {
            Some(local) if self.zone() == "UTC" => local.timestamp().to_string(),
            Some(local) => local.timestamp().display_with_offset(local.offset()).to_string(),
            None => time.to_string(),
        }
    }

    /// Drops the fraction of a second. `None` only near the year 10000.
    fn local(&self, time: Timestamp) -> Option<ZonedDateTime> {
        let time = jiff::Timestamp::from_second(second_of(time).try_into().ok()?).ok()?;
        Some(time.to_zoned_datetime(self.zone.clone()))
    }
}

/// Two timings with the same text have the same times.
impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rule {
            Rule::Cron { written, .. } => write!(f, "{written} ({})", self.zone()),
            Rule::Every(seconds) => write!(f, "every {}", HumanDuration::secs(*seconds)),
        }
    }
}

/// An expression that names hours follows the clock on the wall: a time that comes twice counts once, and one that is
/// missing moves to the end of the gap. An expression for all 24 hours keeps its pace through both changes instead, as
/// in Unix cron, since it would otherwise stand still for an hour.
fn parse_cron(text: &str) -> Result<Rule, DefinitionError> {
    let written = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let invalid = |why: String, remedy: &str| {
        let cause = format!("`{}` is not a cron expression: {why}", clip(&written, 200));
        DefinitionError::new(&["cron"], cause, remedy)
    };
    let fields: Vec<&str> = text.split_whitespace().collect();
    if written.starts_with("@every") {
        return Err(invalid("`@every` is not known".to_owned(), INTERVAL_REMEDY));
    }
    if !written.starts_with('@') {
        if !(5..=6).contains(&fields.len()) {
            let why = format!("it needs 5 fields, or 6 with the second first, and has {}", fields.len());
            return Err(invalid(why, CRON_REMEDY));
        }
        for (position, field) in (FIELDS.len() - fields.len()..).zip(&fields) {
            check_field(position, field).map_err(|(why, remedy)| invalid(why, &remedy))?;
        }
    }
    let parse = |rule| cron_parser(rule).parse(&written).map_err(|error| invalid(error.to_string(), CRON_REMEDY));
    let mut parsed = parse(FixedTimeRule::All)?;
    if (0..24).all(|hour| parsed.pattern.hour_match(hour) == Ok(true)) {
        parsed = parse(FixedTimeRule::SingleValue)?;
    }
    Ok(Rule::Cron { written, parsed: Box::new(parsed) })
}

fn cron_parser(rule: FixedTimeRule) -> CronParser {
    CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).fixed_time_rule(rule).build()
}

/// Tries one field alone, because the parser's errors do not say which field is wrong. `position` is its place in
/// [`FIELDS`]. An error has the cause and the remedy.
fn check_field(position: usize, field: &str) -> Result<(), (String, String)> {
    let (name, values, longest_step) = FIELDS[position];
    let shown = clip(field, 60);
    let mut steps = field.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u64>().ok());
    // Cron starts to count anew in each hour, day and so on, so such a step would come more often than it says.
    if steps.any(|step| step > longest_step) {
        return Err((format!("the step in its {name}, `{shown}`, is over {longest_step}"), INTERVAL_REMEDY.to_owned()));
    }
    let mut alone = ["*"; FIELDS.len()];
    alone[position] = field;
    cron_parser(FixedTimeRule::All).parse(&alone.join(" ")).map(drop).map_err(|_| {
        let remedy = format!("use {values}, and write a range that wraps around as two, as in `22-23,0-2`");
        (format!("its {name} cannot be `{shown}`"), remedy)
    })
}

fn find_zone(name: &str) -> Result<TimeZone, DefinitionError> {
    TimeZone::get(name).ok().filter(|zone| zone.iana_name().is_some()).ok_or_else(|| {
        let known: Vec<String> = jiff::tz::db().available().map(|zone| zone.to_string()).collect();
        let typed = name.trim().replace(' ', "_").to_lowercase();
        let city = typed.rsplit('/').next().unwrap_or_default();
        let same_city = known.iter().find(|zone| zone.to_lowercase().rsplit('/').next() == Some(city));
        let misspelt = || known.iter().filter(|zone| strsim::damerau_levenshtein(&zone.to_lowercase(), &typed) <= 2);
        let remedy = match same_city {
            Some(zone) => suggest(zone, [zone]),
            None if typed.contains('/') && misspelt().next().is_some() => suggest(name, misspelt()),
            None => "write a name from the IANA database, such as \"Europe/Berlin\" or \"America/New_York\"".to_owned(),
        };
        DefinitionError::new(&["timezone"], format!("`{}` is not a time zone", clip(name, 100)), remedy)
    })
}

fn second_of(time: Timestamp) -> u64 {
    time.since(Timestamp::default()).as_secs()
}

fn at_second(second: u64) -> Timestamp {
    Timestamp::default() + Duration::from_secs(second)
}

fn from_local(time: &ZonedDateTime) -> Timestamp {
    at_second(time.timestamp().as_second().try_into().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Timestamp {
        at_second(text.parse::<jiff::Timestamp>().unwrap().as_second() as u64)
    }

    fn berlin(cron: &str) -> Timing {
        Timing::new(Some(cron), None, Some("Europe/Berlin")).unwrap()
    }

    #[track_caller]
    fn assert_next(timing: &Timing, after: &str, expected: &[&str]) {
        let found: Vec<String> =
            timing.all_after(at(after)).take(expected.len()).map(|time| timing.format(time)).collect();
        assert_eq!(found, expected, "{timing}");
    }

    #[test]
    fn a_time_that_comes_twice_runs_once() {
        let nightly = berlin("30 2 * * *");
        assert_next(&nightly, "2026-10-24T12:00:00Z", &["2026-10-25T02:30:00+02:00", "2026-10-26T02:30:00+01:00"]);
        // A leader that starts during the second pass must not find the time again.
        assert_next(&nightly, "2026-10-25T02:10:00+01:00", &["2026-10-26T02:30:00+01:00"]);
        let expected = ["2026-10-25T02:00:00+02:00", "2026-10-25T02:30:00+02:00", "2026-10-25T03:00:00+01:00"];
        assert_next(&berlin("*/30 2-3 * * *"), "2026-10-24T12:00:00Z", &expected);
    }

    #[test]
    fn a_time_that_is_missing_runs_right_after() {
        let expected = ["2026-03-29T03:00:00+02:00", "2026-03-30T02:30:00+02:00"];
        assert_next(&berlin("30 2 * * *"), "2026-03-28T12:00:00Z", &expected);
        let expected = ["2026-03-29T03:00:00+02:00", "2026-03-29T03:30:00+02:00"];
        assert_next(&berlin("*/30 2-3 * * *"), "2026-03-28T12:00:00Z", &expected);
        let midnight = Timing::new(Some("@daily"), None, Some("america/santiago")).unwrap();
        assert_next(&midnight, "2026-09-05T12:00:00Z", &["2026-09-06T01:00:00-03:00", "2026-09-07T00:00:00-03:00"]);
    }

    #[test]
    fn an_expression_for_every_hour_keeps_its_pace_through_both_changes() {
        for (cron, seconds) in [("0 * * * *", 3600), ("*/20 * * * *", 1200), ("15 0-23 * * *", 3600)] {
            for start in ["2026-03-28T23:00:00Z", "2026-10-24T23:00:00Z"] {
                let times: Vec<Timestamp> = berlin(cron).all_after(at(start)).take(12).collect();
                assert!(times.windows(2).all(|pair| pair[1].since(pair[0]).as_secs() == seconds), "{cron} {times:?}");
            }
        }
    }

    #[test]
    fn times_are_whole_seconds_whenever_they_are_asked_for() {
        let asked = at("2026-01-01T10:09:59Z") + Duration::from_millis(999);
        let every = Timing::new(None, Some(HumanDuration::secs(600)), None).unwrap();
        for timing in [every, Timing::new(Some("0 */10 * * * *"), None, None).unwrap()] {
            assert_eq!(timing.after(asked), Some(at("2026-01-01T10:10:00Z")));
            assert_next(&timing, "2026-01-01T10:10:00Z", &["2026-01-01T10:20:00Z"]);
            let times = timing.between(at("2026-01-01T10:10:00Z"), at("2026-01-01T11:05:00Z"));
            assert_eq!((times.last, times.count), (at("2026-01-01T11:00:00Z"), Some(6)));
        }
    }

    #[test]
    fn the_expressions_of_the_guide_mean_what_it_says() {
        for (cron, expected) in [
            ("*/15 9-17 * * mon-fri", ["2027-01-01T17:45:00Z", "2027-01-04T09:00:00Z"]),
            ("0 6 L * *", ["2027-01-31T06:00:00Z", "2027-02-28T06:00:00Z"]),
            ("0 8 * * mon#1", ["2027-01-04T08:00:00Z", "2027-02-01T08:00:00Z"]),
            ("0 0 5 * sun", ["2027-01-03T00:00:00Z", "2027-01-05T00:00:00Z"]),
            ("@weekly", ["2027-01-03T00:00:00Z", "2027-01-10T00:00:00Z"]),
        ] {
            assert_next(&Timing::new(Some(cron), None, None).unwrap(), "2027-01-01T17:40:00Z", &expected);
        }
    }

    #[test]
    fn years_of_seconds_are_not_counted_one_by_one() {
        let times = berlin("*/2 * * * * *").between(at("2020-01-01T00:00:00Z"), at("2026-01-01T00:00:03Z"));
        assert_eq!((times.last, times.count), (at("2026-01-01T00:00:02Z"), None));
    }
}

//! Labels, times and reasons, as people write them on a command line or in an HTTP request.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result};
use crate::protocol::Labels;
use crate::spec::HumanDuration;
use crate::text::clip;

/// Reads labels that are each written as `KEY=VALUE`. A value may hold `=`.
pub(crate) fn parse_labels(texts: &[String]) -> Result<Labels> {
    let mut labels = Labels::new();
    for text in texts {
        let Some((name, value)) = text.split_once('=') else {
            return Err(Error::usage(format!("the label {:?} has no value", clip(text, 80))).help("write KEY=VALUE"));
        };
        if labels.insert(name.to_owned(), value.to_owned()).is_some_and(|earlier| earlier != value) {
            return Err(Error::usage(format!("the label {:?} is given two values", clip(name, 80)))
                .help("give one; a run has one value for each label"));
        }
    }
    Ok(labels)
}

/// Reads an RFC 3339 time. One without an offset is refused, because its zone would be a guess.
pub(crate) fn parse_time(text: &str) -> Result<SystemTime, String> {
    let time = text.parse::<jiff::Timestamp>().map_err(|_| {
        format!("{:?} is not a time such as 2027-03-01T02:00:00Z or 2027-03-01T02:00+01:00", clip(text, 80))
    })?;
    Ok(UNIX_EPOCH + Duration::from_micros(time.as_microsecond().try_into().unwrap_or(0)))
}

/// Reads a time, or a duration that counts back from now.
pub(crate) fn parse_since(text: &str) -> Result<SystemTime, String> {
    let ago = |duration: Duration| SystemTime::now().checked_sub(duration).unwrap_or(UNIX_EPOCH);
    match HumanDuration::parse(text) {
        Ok(duration) => Ok(ago(duration.0)),
        Err(_) => parse_time(text).map_err(|why| format!("{why}, nor a duration such as 90m or 1d")),
    }
}

/// What the log says of a cancel for which a person may have given a reason.
pub(crate) fn cancel_reason(given: Option<String>) -> String {
    given.map_or_else(|| "cancelled".to_owned(), |reason| format!("cancelled: {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_offset() {
        assert_eq!(parse_time("1970-01-01T02:00+01:00"), Ok(UNIX_EPOCH + Duration::from_secs(3600)));
        for bad in ["2027-03-01T02:00:00", "2027-03-01", "02:00", "2027-02-30T00:00Z"] {
            assert!(parse_since(bad).unwrap_err().contains(bad));
        }
    }

    #[test]
    fn a_label_has_one_value() {
        let parse = |texts: &[&str]| parse_labels(&texts.iter().map(|text| (*text).to_owned()).collect::<Vec<_>>());
        assert_eq!(parse(&["a=b=c", "a=b=c"]).unwrap()["a"], "b=c");
        assert!(parse(&["a=1", "a=2"]).unwrap_err().message().contains("two values"));
        assert!(parse(&["a"]).unwrap_err().message().contains("no value"));
    }
}

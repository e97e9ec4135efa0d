//! The options that `muster run` and `muster batch` give to their runs.

use std::time::SystemTime;

use clap::Args;

use crate::client::Request;
use crate::client::arguments::{parse_labels, parse_time};
use crate::error::{Error, Result};
use crate::protocol::{Labels, Priority, check_labels};
use crate::spec::HumanDuration;

#[derive(Args)]
pub(crate) struct RunOptionArgs {
    /// How urgent it is: high, normal or low
    #[arg(long, default_value = "normal", value_parser = parse_priority)]
    priority: Priority,
    /// A label to find it by; repeat this for more labels
    #[arg(long = "label", value_name = "KEY=VALUE")]
    labels: Vec<String>,
    /// Start only after this long, such as 48h
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse, conflicts_with = "at")]
    after: Option<HumanDuration>,
    /// Start only at this time, such as 2027-03-01T02:00+01:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<SystemTime>,
}

fn parse_priority(text: &str) -> Result<Priority, String> {
    serde_json::from_value(text.into()).map_err(|_| "use high, normal or low".to_owned())
}

pub(crate) struct RunOptions {
    priority: Priority,
    labels: Labels,
    start: Option<SystemTime>,
}

impl RunOptionArgs {
    /// A delay counts from this call, so that it is not added again for each line of a batch.
    pub fn check(&self) -> Result<RunOptions> {
        let labels = parse_labels(&self.labels)?;
        check_labels(&labels).map_err(|why| Error::usage(why).help("correct the labels"))?;
        let start = self.at.or(self.after.map(|delay| SystemTime::now() + delay.0));
        Ok(RunOptions { priority: self.priority, labels, start })
    }
}

impl RunOptions {
    pub fn add_to(&self, mut request: Request) -> Request {
        for (name, value) in &self.labels {
            request = request.label(name, value);
        }
        if let Some(time) = self.start {
            request = request.at(time);
        }
        request.priority(self.priority)
    }
}

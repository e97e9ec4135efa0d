//! The options that choose runs, for `muster runs list`, `cancel` and `retry`.

use std::time::SystemTime;

use clap::Args;

use crate::cli::output::note;
use crate::client::RunFilter;
use crate::client::arguments::{parse_labels, parse_since};
use crate::error::Result;
use crate::run::RunStatus;
use crate::spec::System;

#[derive(Args)]
#[group(id = "filters")]
pub(crate) struct FilterArgs {
    /// Only pending, running, waiting, complete, partial, failed or cancelled runs
    #[arg(long, value_parser = parse_status)]
    status: Option<RunStatus>,
    /// Only runs of this agent, workflow or team
    #[arg(long)]
    target: Option<String>,
    /// Only runs of this session
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only runs with this label; repeat this for runs that have several
    #[arg(long = "label", value_name = "KEY=VALUE")]
    labels: Vec<String>,
    /// Only runs that were submitted within this long, such as 1d, or since this time
    #[arg(long, value_name = "DURATION|TIME", value_parser = parse_since)]
    since: Option<SystemTime>,
    /// Only runs that were submitted more than this long ago, or before this time
    #[arg(long, value_name = "DURATION|TIME", value_parser = parse_since)]
    until: Option<SystemTime>,
}

fn parse_status(text: &str) -> Result<RunStatus, String> {
    serde_json::from_value(text.into()).map_err(|error| error.to_string())
}

impl FilterArgs {
    pub fn into_filter(self, system: &System) -> Result<RunFilter> {
        let Self { status, target, session, labels, since, until } = self;
        // This is no error, because the runs of a target outlast its removal from the manifest.
        if let Some(Err(unknown)) = target.as_ref().map(|target| system.target(target)) {
            note(format_args!("{}; {}", unknown.message(), unknown.remedy().unwrap_or_default()));
        }
        Ok(RunFilter {
            status,
            target,
            session,
            labels: parse_labels(&labels)?,
            since: since.map(Into::into),
            until: until.map(Into::into),
            ..RunFilter::new()
        })
    }
}

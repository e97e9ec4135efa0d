//! `muster contracts usage`: shows which versions are in use.

use std::collections::BTreeMap;

use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, print_json, print_table};
use crate::cli::system::Connection;
use crate::client::usage::{Tally, Usage};
use crate::error::Result;
use crate::spec::HumanDuration;

pub(crate) async fn usage(globals: &Globals, since: HumanDuration) -> Result<Exit> {
    Connection::with(globals.project()?, async |connection| {
        let usage = connection.client.usage(since.0).await?;
        let who = |tallies: &BTreeMap<String, Tally>| {
            tallies.iter().map(|(name, tally)| format!("{name} ({})", tally.count)).collect::<Vec<_>>().join(", ")
        };
        let row = |usage: &Usage| {
            let last = usage.sent.values().chain(usage.accepted.values()).map(|tally| tally.last).max();
            let verdict = format!("{}: {}", if usage.can_drop { "yes" } else { "no" }, usage.reason);
            [
                usage.contract.clone(),
                who(&usage.sent),
                who(&usage.accepted),
                last.map(|at| at.to_string()).unwrap_or_default(),
                verdict,
            ]
        };
        match &usage[..] {
            _ if globals.json => print_json(&json!({"since": since, "contracts": usage})),
            [] => note("This system has no contracts."),
            usage => {
                print_table(["CONTRACT", "SENT BY", "ACCEPTED BY", "LAST", "CAN BE DROPPED"], usage.iter().map(row))
            }
        }
        Ok(Exit::Success)
    })
    .await
}

//! `muster runs cancel` and `muster runs retry` with filters in place of a run.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::cancel::{wait_until_acted_on, with_leader};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, counted, note, one_line, print_json, print_line, progress_bar};
use crate::cli::system::Connection;
use crate::client::{Bulk, BulkResult, Client, Found};
use crate::error::{Error, Result};
use crate::run::RunStatus;

/// How many retries are followed at once.
const WATCHED: usize = 16;

/// Says what `--yes` would do.
pub(super) async fn count(globals: &Globals, bulk: &Bulk, verb: &str) -> Result<Exit> {
    let matched = bulk.run_ids().count();
    if globals.json {
        print_json(&json!({"matched": matched, "runs": []}));
    } else {
        print_line(format_args!("{} to {verb}", counted(matched, "run")));
    }
    if matched > 0 {
        note(format_args!("Nothing has changed. Add --yes to {verb} {}.", if matched == 1 { "it" } else { "them" }));
    }
    let earlier = bulk.retried_earlier().await?;
    if earlier > 0 {
        note(format_args!("For {earlier} of them the retry exists already, and would not start again."));
    }
    note_left_out(bulk);
    Ok(Exit::Success)
}

pub(super) async fn cancel_all(globals: &Globals, connection: &Connection, bulk: Bulk) -> Result<Exit> {
    let client = &connection.client;
    // If the cancels do not all fit into the leader's inbox, a leader must take them while they are sent. Otherwise it
    // starts afterwards, so that it begins no work for a run that is about to be cancelled.
    let fits = bulk.run_ids().count() <= client.bus.limits.inbox.get() as usize;
    let send = apply(globals, &bulk, "cancels stored");
    let results = if fits { send.await? } else { with_leader(connection, send).await? };
    let cancelled: Vec<&str> =
        results.iter().filter(|result| result.error.is_none()).map(|result| result.run_id.as_str()).collect();
    let wait = async {
        let mut stopped = 0;
        let mut undoing = 0;
        let bar = progress_bar(globals.quiet, cancelled.len(), "runs stopped");
        for run in &cancelled {
            if !wait_until_acted_on(client, run).await? {
                break;
            }
            stopped += 1;
            undoing += usize::from(client.find(run).await?.1.started().is_some_and(|run| run.finished.is_none()));
            bar.inc(1);
        }
        Ok((stopped, undoing))
    };
    let (stopped, undoing) = if cancelled.is_empty() { (0, 0) } else { with_leader(connection, wait).await? };
    if stopped < cancelled.len() {
        note("No leader has answered for the rest yet. Their cancels are stored, and take effect when one does.");
    }
    if undoing > 0 {
        note(format_args!(
            "{} will end after an undo, which `muster runs watch RUN` follows.",
            counted(undoing, "run")
        ));
    }
    if !globals.quiet {
        note(format_args!("{stopped} of {} stopped", counted(results.len(), "run")));
    }
    print_results(globals, &results);
    Ok(if cancelled.len() == results.len() { Exit::Success } else { Exit::Failed })
}

/// Unless it is to `detach`, this waits until each retry has ended or waits for a person.
pub(super) async fn retry_all(
    globals: &Globals,
    connection: &mut Connection,
    bulk: Bulk,
    detach: bool,
) -> Result<Exit> {
    let client = connection.client.clone();
    for target in bulk.targets() {
        connection.start_programs(target).await?;
        connection.wait_for_agents(globals).await?;
    }
    let work = async {
        let results = apply(globals, &bulk, "retries submitted").await?;
        let retries: Vec<&str> = results.iter().filter_map(|result| result.retry_id.as_deref()).collect();
        let joined = results.iter().filter(|result| result.joined).count();
        if !globals.quiet {
            note(format_args!(
                "{}: {} retried now, {joined} earlier",
                counted(results.len(), "run"),
                retries.len() - joined
            ));
            note_left_out(&bulk);
        }
        print_results(globals, &results);
        let exit = if detach { Exit::Success } else { follow_all(globals, &client, &retries).await? };
        Ok(if retries.len() == results.len() { exit } else { Exit::Failed })
    };
    tokio::select! {
        exit = work => exit,
        error = connection.wait_for_failure() => Err(error),
    }
}

/// Returns the exit code of the worst status.
async fn follow_all(globals: &Globals, client: &Client, runs: &[&str]) -> Result<Exit> {
    let status_of = async |run: &str| {
        let status = match client.find(run).await?.1 {
            Found::Started(started) if started.finished.is_some() => started.status(),
            _ => client.watch(run).await?.finish().await?.status,
        };
        Ok::<RunStatus, Error>(status)
    };
    let bar = progress_bar(globals.quiet, runs.len(), "retries done");
    let mut statuses = stream::iter(runs).map(|run| Box::pin(status_of(run))).buffer_unordered(WATCHED);
    let mut counts = BTreeMap::<String, usize>::new();
    let mut exits = Vec::new();
    while let Some(status) = statuses.next().await.transpose()? {
        *counts.entry(status.to_string()).or_default() += 1;
        exits.push(Exit::from(status));
        bar.inc(1);
    }
    drop(bar);
    if !globals.quiet && !counts.is_empty() {
        let counts: Vec<String> = counts.iter().map(|(status, count)| format!("{count} {status}")).collect();
        note(format_args!("retries: {}", counts.join(", ")));
    }
    let worst = [Exit::Failed, Exit::Unfinished, Exit::Partial].into_iter().find(|exit| exits.contains(exit));
    Ok(worst.unwrap_or(Exit::Success))
}

async fn apply(globals: &Globals, bulk: &Bulk, what: &str) -> Result<Vec<BulkResult>> {
    let bar = progress_bar(globals.quiet, bulk.run_ids().count(), what);
    let show = |result: &BulkResult| {
        if let Some(error) = &result.error {
            bar.suspend(|| note(format_args!("run {}: {}", result.run_id, one_line(error, 300))));
        }
        bar.inc(1);
    };
    bulk.apply(show).await.map_err(|error| {
        let done = format!("stopped after {}, and can be repeated", counted(bar.position() as usize, "run"));
        error.within(done)
    })
}

/// Prints the id of each cancelled run or of each retry.
fn print_results(globals: &Globals, results: &[BulkResult]) {
    if globals.json {
        print_json(&json!({"matched": results.len(), "runs": results}));
        return;
    }
    for result in results.iter().filter(|result| result.error.is_none()) {
        print_line(result.retry_id.as_ref().unwrap_or(&result.run_id));
    }
}

fn note_left_out(bulk: &Bulk) {
    if bulk.left_out() > 0 {
        let runs = counted(bulk.left_out(), "run");
        note(format_args!("This leaves out {runs} that an earlier retry has made. Add --again to retry those too."));
    }
}

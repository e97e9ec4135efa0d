//! `muster runs cancel`.

use std::time::Duration;

use super::shared::follow::{FollowArgs, start_programs_of_root, watch_until_done};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, describe, note, print_json, shell_quoted};
use crate::cli::system::{Connection, replica_program};
use crate::client::arguments::cancel_reason;
use crate::client::{Client, Found};
use crate::error::{Error, Result};
use crate::process::ChildProcess;
use crate::protocol::LEADER;
use crate::run::Report;

/// How long the command waits for a leader to act, and then for the undo of a system that keeps running.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) async fn cancel(
    globals: &Globals,
    connection: &mut Connection,
    run: &str,
    reason: Option<String>,
) -> Result<Exit> {
    let mut report = connection.client.report(run).await?;
    if report.status.is_finished() {
        note(format_args!("run {run} had ended already: it is {}", report.status));
    } else {
        connection.client.cancel(run, &cancel_reason(reason)).await?;
        if with_leader(connection, wait_until_acted_on(&connection.client, run)).await? {
            report = wait_for_undo(globals, connection, run).await?;
            print_outcome(&report);
        } else {
            note("No leader has answered yet. The cancel is stored, and takes effect when one does.");
            note(format_args!("run {run} is {}", report.status));
        }
    }
    if globals.json {
        print_json(&report);
    }
    Ok(Exit::Success)
}

/// Gives a transient system a leader while `work` is done. It gets no agents, because they would start on the tasks
/// that are being cancelled.
pub(super) async fn with_leader<T>(connection: &Connection, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut leader = match connection.local_url() {
        Some(url) if connection.is_transient() => Some(spawn_leader(&connection.client, url)?),
        _ => None,
    };
    let done = work.await;
    if let Some(leader) = &mut leader {
        leader.stop(Duration::from_secs(3)).await;
    }
    done
}

/// Returns false if the run has neither ended nor begun to undo its steps in time.
pub(super) async fn wait_until_acted_on(client: &Client, run: &str) -> Result<bool> {
    let acted = async {
        while !has_ended_or_undoes(client, run).await? {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(true)
    };
    tokio::time::timeout(PATIENCE, acted).await.unwrap_or(Ok(false))
}

/// The undo of a run begins in its nested runs, if it has any that are open.
async fn has_ended_or_undoes(client: &Client, root: &str) -> Result<bool> {
    let mut to_read = vec![root.to_owned()];
    while let Some(id) = to_read.pop() {
        let run = match client.find(&id).await {
            Ok((_, Found::Refused(_))) if id == root => return Ok(true),
            Ok((_, Found::Started(run))) => run,
            Err(error) if id == root && !error.is_retryable() => return Err(error),
            _ => continue,
        };
        if (id == root && run.finished.is_some()) || run.step_reports().iter().any(|step| step.kind == "undo") {
            return Ok(true);
        }
        if run.is_ending() {
            to_read.extend(run.nested_runs().into_iter().map(|(_, child)| child));
        }
    }
    Ok(false)
}

/// Returns the report once the run has ended or an undo needs a person. A system that keeps running is left to go on
/// with an undo that takes long.
async fn wait_for_undo(globals: &Globals, connection: &mut Connection, run: &str) -> Result<Report> {
    let client = connection.client.clone();
    let report = client.report(run).await?;
    if report.status.is_finished() {
        return Ok(report);
    }
    let watch = client.watch(run).await?.only_new();
    if connection.is_transient() {
        start_programs_of_root(connection, run).await?;
        return watch_until_done(globals, connection, watch, &FollowArgs::until_idle()).await;
    }
    match tokio::time::timeout(PATIENCE, watch.finish()).await {
        Ok(report) => report,
        Err(_) => client.report(run).await,
    }
}

fn print_outcome(report: &Report) {
    let run = &report.run_id;
    for caveat in &report.caveats {
        note(format_args!("caveat: {caveat}"));
    }
    if report.status.is_finished() {
        note(format_args!("run {run} is {}", report.status));
        return;
    }
    for wait in &report.waiting {
        note(format_args!("{}\n", describe::wait(wait, Some(2000))));
    }
    note(format_args!(
        "run {run} is still undoing its steps, and ends after that. Follow it with `muster runs watch {}`.",
        shell_quoted(run)
    ));
}

fn spawn_leader(client: &Client, url: &str) -> Result<ChildProcess> {
    let program = replica_program(&client.project, LEADER)?;
    let mut command = tokio::process::Command::new(&program.command);
    command.envs(program.env).env("NATS_URL", url).env("RUST_LOG", "error");
    ChildProcess::spawn(&mut command).map_err(|error| Error::system(format!("cannot start a leader: {error}")))
}

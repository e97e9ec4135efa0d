//! Finds and answers approvals, questions and escalations, for `muster runs` and `muster escalations`.

use clap::Args;
use serde_json::Value;

use super::follow::{follow_if_transient, start_programs_of_root};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, describe, note, shell_quoted};
use crate::cli::system::Connection;
use crate::client::{Answer, Client};
use crate::error::{Error, Result, UsageKind};
use crate::run::{WaitKind, Waiting};

// The arguments that name one wait, and who answers it.
#[derive(Args)]
pub(crate) struct WaitSelector {
    /// The run's id, or the id of one approval, question or escalation
    run: String,
    /// The step, where several wait
    #[arg(long)]
    step: Option<String>,
    /// The item of a for_each, from 0, where several wait
    #[arg(long, value_name = "N")]
    item: Option<usize>,
    /// Who answers, for the log [default: the login name]
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
}

/// Answers the one approval or escalation that `which` names.
pub(crate) async fn answer_wait(
    globals: &Globals,
    connection: &mut Connection,
    which: &WaitSelector,
    answer: Answer,
) -> Result<Exit> {
    settle(globals, connection, which, answer, |wait| wait.wait_kind != WaitKind::Question).await
}

/// Answers the one question that `which` names.
pub(crate) async fn answer_question(
    globals: &Globals,
    connection: &mut Connection,
    which: &WaitSelector,
    value: Value,
) -> Result<Exit> {
    settle(globals, connection, which, Answer::value(value), |wait| wait.wait_kind == WaitKind::Question).await
}

async fn settle(
    globals: &Globals,
    connection: &mut Connection,
    which: &WaitSelector,
    mut answer: Answer,
    is_meant: fn(&Waiting) -> bool,
) -> Result<Exit> {
    let client = connection.client.clone();
    let wait = select_one(&which.run, find_waits(&client, &which.run).await?, which, is_meant)?;
    if let Some(by) = &which.by {
        answer = answer.by(by);
    }
    client.check_answer(&wait, &answer)?;
    let root = start_programs_of_root(connection, &wait.run_id).await?;
    let is_settled = client.answer(&wait, answer).await?;
    if !is_settled {
        note("No leader has answered yet. The answer is stored, and takes effect when one does.");
    } else if !globals.quiet {
        note(format_args!("{} {} is settled", wait.kind, wait.id));
    }
    follow_if_transient(globals, connection, &root).await
}

/// Returns the open waits of the run `name` and of its nested runs. If `name` is the id of a wait, such as `RUN:0`,
/// returns only that wait. Fails if there is none.
pub(crate) async fn find_waits(client: &Client, name: &str) -> Result<Vec<Waiting>> {
    let (report, is_wait_id) = match (client.report(name).await, name.rsplit_once(':')) {
        (Err(error), Some((run, _))) if error.usage_kind() == Some(UsageKind::NotFound) => {
            (client.report(run).await?, true)
        }
        (report, _) => (report?, false),
    };
    let waits: Vec<Waiting> = report.waiting.into_iter().filter(|wait| !is_wait_id || wait.id == name).collect();
    if waits.is_empty() {
        let cause = format!("nothing waits for a person under `{name}`: the run is {}", report.status);
        return Err(Error::usage(cause).help(format!(
            "`muster escalations list` shows what is open, and `muster runs watch {}` what becomes of this run",
            shell_quoted(&report.run_id)
        )));
    }
    Ok(waits)
}

/// Returns the only wait that fits `--step` and `--item`, or an error that lists the candidates. Where questions and
/// other waits both fit, only those that the command is meant for count.
fn select_one(
    name: &str,
    waits: Vec<Waiting>,
    which: &WaitSelector,
    is_meant: fn(&Waiting) -> bool,
) -> Result<Waiting> {
    let in_step = |wait: &Waiting, step: &str| {
        wait.step.iter().any(|path| path == step || path.split('/').any(|part| part == step))
    };
    let matches = |wait: &&Waiting| {
        which.step.as_ref().is_none_or(|step| in_step(wait, step))
            && which.item.is_none_or(|item| wait.item == Some(item))
    };
    let mut fitting: Vec<&Waiting> = waits.iter().filter(matches).collect();
    if fitting.iter().any(|wait| is_meant(wait)) {
        fitting.retain(|wait| is_meant(wait));
    }
    let cause = match fitting[..] {
        [only] => return Ok(only.clone()),
        [] => format!("that step or item of `{name}` does not wait; these do:"),
        _ => format!("several things wait in `{name}`:"),
    };
    let listed = waits
        .iter()
        .take(20)
        .map(|wait| format!("\n  {}{}", describe::place(wait.step.as_deref(), wait.item), wait.id));
    Err(Error::usage(cause + &listed.collect::<String>()).help("pick one with --step and --item, or by its id"))
}

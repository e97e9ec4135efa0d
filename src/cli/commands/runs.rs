//! `muster runs`.

use std::time::Duration;

use super::run::{attend, check_detach};
use crate::cli::args::{Runs, Which};
use crate::cli::output::describe;
use crate::cli::output::follow::follow;
use crate::cli::output::{Exit, note, out_json, quoted, table};
use crate::cli::system::connection::Connection;
use crate::cli::system::launch;
use crate::cli::{Globals, args};
use crate::client::listing::{RunPage, RunView};
use crate::client::{Answer, Client};
use crate::error::{Error, Result, UsageKind};
use crate::process::ChildProcess;
use crate::run::{RunStatus, Waiting};

pub(crate) async fn runs(globals: &Globals, command: Runs) -> Result<Exit> {
    let project = globals.project()?;
    if let Runs::Retry { start, .. } = &command {
        check_detach(&project, start).await?;
    }
    Connection::with(project, async |session| {
        let client = session.client.clone();
        match command {
            Runs::List { status, target, limit, before } => {
                list(globals, client.runs(status, target.as_deref(), before, limit.get()).await?);
                Ok(Exit::Success)
            }
            Runs::Show { run } => {
                let report = client.report(&run).await?;
                if globals.json {
                    out_json(&report)
                } else {
                    describe::report(&report)
                }
                Ok(Exit::Success)
            }
            Runs::Watch { run, follow: args } => {
                let report = client.report(&run).await?;
                if matches!(report.status, RunStatus::Pending | RunStatus::Running) {
                    session.start_programs(&report.target).await?;
                }
                follow(globals, session, client.watch(&run).await?, &args).await
            }
            Runs::Cancel { run, reason } => cancel(globals, session, &run, reason).await,
            Runs::Approve { which, reason } => {
                settle(globals, session, &which, reason.into_iter().fold(Answer::approve(), Answer::reason)).await
            }
            Runs::Reject { which, reason } => settle(globals, session, &which, Answer::reject(reason)).await,
            Runs::Retry { run, from, start } => {
                let earlier = client.report(&run).await?;
                if earlier.status == RunStatus::Complete && from.is_none() && !globals.quiet {
                    note(format_args!(
                        "Run {run} is complete, so only a changed step or agent runs again; --from names another."
                    ));
                }
                session.start_programs(&earlier.target).await?;
                session.await_agents(globals).await?;
                attend(globals, session, client.retry(&run, from.as_deref()).await?, &start).await
            }
        }
    })
    .await
}

fn list(globals: &Globals, page: RunPage) {
    if globals.json {
        out_json(&page);
    } else if page.runs.is_empty() {
        note("There are no such runs.");
    } else {
        let row = |run: RunView| {
            let took = run.status.is_finished().then(|| format!("{:.1?}", run.updated_at.since(run.created_at)));
            [run.run_id, run.target, run.status.to_string(), run.created_at.to_string(), took.unwrap_or_default()]
        };
        table(["RUN", "TARGET", "STATUS", "CREATED", "TOOK"], page.runs.into_iter().map(row));
        page.next.inspect(|cursor| note(format_args!("There are more: add --before {cursor}")));
    }
}

async fn cancel(globals: &Globals, session: &mut Connection, run: &str, reason: Option<String>) -> Result<Exit> {
    let client = &session.client;
    let mut report = client.report(run).await?;
    if report.status.is_finished() {
        note(format_args!("run {run} had ended already: it is {}", report.status));
    } else {
        client
            .cancel(run, &reason.map_or_else(|| "cancelled".to_owned(), |reason| format!("cancelled: {reason}")))
            .await?;
        // Only a leader, since agents would start on the very tasks that are to be cancelled.
        let mut leader =
            session.local_url().filter(|_| session.is_transient()).map(|url| lone_leader(client, url)).transpose()?;
        let ended =
            tokio::time::timeout(Duration::from_secs(10), client.watch(run).await?.through_waits().finish()).await;
        if let Some(leader) = &mut leader {
            leader.stop(Duration::from_secs(3)).await;
        }
        match ended {
            Ok(ended) => report = ended?,
            Err(_) => note("No leader has answered yet. The cancel is stored, and takes effect when one does."),
        }
        note(format_args!("run {run} is {}", report.status));
    }
    if globals.json {
        out_json(&report);
    }
    Ok(Exit::Success)
}

fn lone_leader(client: &Client, url: &str) -> Result<ChildProcess> {
    let program = launch::program(&client.project, crate::protocol::LEADER)?;
    let mut command = tokio::process::Command::new(&program.command);
    command.envs(program.env).env("NATS_URL", url).env("RUST_LOG", "error");
    ChildProcess::spawn(&mut command).map_err(|error| Error::system(format!("cannot start a leader: {error}")))
}

/// Answers the one wait that `which` names. On a system that ends with this command, it stays to watch the run.
pub(crate) async fn settle(globals: &Globals, session: &mut Connection, which: &Which, answer: Answer) -> Result<Exit> {
    let client = session.client.clone();
    let wait = pick(&which.run, waits_named(&client, &which.run).await?, which)?;
    let answer = which.by.iter().fold(answer, Answer::by);
    client.check_answer(&wait, &answer)?;
    let root = client.find(&wait.run_id).await?.0.root().to_owned();
    session.start_programs(&client.target_of(&root).await?).await?;
    match client.answer(&wait, answer).await? {
        true if globals.quiet => {}
        true => note(format_args!("{} {} is settled", wait.kind, wait.id)),
        false => note("No leader has answered yet. The answer is stored, and takes effect when one does."),
    }
    if session.is_transient() {
        return follow(globals, session, client.watch(&root).await?.only_new(), &args::Follow::default()).await;
    }
    if globals.json {
        out_json(&client.report(&root).await?);
    }
    Ok(Exit::Success)
}

/// The open waits of a run and of those inside it, or the one with an id such as `RUN:0`.
pub(super) async fn waits_named(client: &Client, name: &str) -> Result<Vec<Waiting>> {
    let (report, only) = match (client.report(name).await, name.rsplit_once(':')) {
        (Err(error), Some((run, _))) if error.usage_kind() == Some(UsageKind::NotFound) => {
            (client.report(run).await?, true)
        }
        (report, _) => (report?, false),
    };
    let waits: Vec<Waiting> = report.waiting.into_iter().filter(|wait| !only || wait.id == name).collect();
    if waits.is_empty() {
        let cause = format!("nothing waits for a person under `{name}`: the run is {}", report.status);
        return Err(Error::usage(cause).help(format!(
            "`muster escalations list` shows what is open, and `muster runs watch {}` what becomes of this run",
            quoted(&report.run_id)
        )));
    }
    Ok(waits)
}

fn pick(name: &str, waits: Vec<Waiting>, which: &Which) -> Result<Waiting> {
    let in_step = |wait: &Waiting, step: &str| {
        wait.step.iter().any(|path| path == step || path.split('/').any(|part| part == step))
    };
    let matches = |wait: &&Waiting| {
        which.step.as_ref().is_none_or(|step| in_step(wait, step))
            && which.item.is_none_or(|item| wait.item == Some(item))
    };
    let cause = match waits.iter().filter(matches).collect::<Vec<_>>()[..] {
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

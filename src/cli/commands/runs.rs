//! `muster runs`: lists, shows, follows, cancels, approves and retries runs.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Subcommand;

use super::shared::follow::{FollowArgs, StartArgs, check_detach, follow, follow_or_detach};
use super::shared::waits::{WaitSelector, answer_wait};
use crate::cli::globals::Globals;
use crate::cli::output::{EXIT_CODES, Exit, describe, note, print_json, print_table};
use crate::cli::system::{Connection, replica_program};
use crate::client::listing::{RunPage, RunView};
use crate::client::{Answer, Client};
use crate::error::{Error, Result};
use crate::process::ChildProcess;
use crate::protocol::LEADER;
use crate::run::RunStatus;

#[derive(Subcommand)]
pub(crate) enum RunsCommand {
    /// List runs, the one that changed last first; nested runs are left out
    List {
        /// Only pending, running, waiting, complete, partial, failed or cancelled runs
        #[arg(long, value_parser = |text: &str| serde_json::from_value::<RunStatus>(text.into()).map_err(|error| error.to_string()))]
        status: Option<RunStatus>,
        /// Only runs of this agent, workflow or team
        #[arg(long)]
        target: Option<String>,
        /// How many
        #[arg(long, value_name = "N", default_value = "20")]
        limit: NonZeroUsize,
        /// Go on from where an earlier page ended
        #[arg(long, value_name = "CURSOR")]
        before: Option<u64>,
    },
    /// Show a run's steps, decisions, errors and output
    Show {
        /// The run's id
        run: String,
    },
    /// Follow a run until it ends or waits for a person
    #[command(after_help = EXIT_CODES)]
    Watch {
        /// The run's id
        run: String,
        #[command(flatten)]
        follow: FollowArgs,
    },
    /// Stop a run, with its running and queued tasks
    Cancel {
        /// The run's id
        run: String,
        /// Why, for the log
        #[arg(long)]
        reason: Option<String>,
    },
    /// Approve what a run waits for
    Approve {
        #[command(flatten)]
        which: WaitSelector,
        /// Why, for the log
        #[arg(long)]
        reason: Option<String>,
    },
    /// Refuse what a run waits for; the reason feeds its revise loop, and without one the step fails
    Reject {
        #[command(flatten)]
        which: WaitSelector,
        /// What is wrong
        #[arg(long)]
        reason: String,
    },
    /// Make a new run that reuses the finished steps and items of an earlier one
    #[command(after_help = EXIT_CODES)]
    Retry {
        /// The earlier run's id
        run: String,
        /// Run this step, and all that follow from it, again too
        #[arg(long, value_name = "STEP")]
        from: Option<String>,
        #[command(flatten)]
        start: StartArgs,
    },
}

pub(crate) async fn runs(globals: &Globals, command: RunsCommand) -> Result<Exit> {
    let project = globals.project()?;
    if let RunsCommand::Retry { start, .. } = &command {
        check_detach(&project, start).await?;
    }
    Connection::with(project, async |connection| {
        let client = connection.client.clone();
        match command {
            RunsCommand::List { status, target, limit, before } => {
                print_page(globals, client.runs(status, target.as_deref(), before, limit.get()).await?);
                Ok(Exit::Success)
            }
            RunsCommand::Show { run } => {
                let report = client.report(&run).await?;
                if globals.json {
                    print_json(&report)
                } else {
                    describe::print_report(&report)
                }
                Ok(Exit::Success)
            }
            RunsCommand::Watch { run, follow: args } => {
                let report = client.report(&run).await?;
                if matches!(report.status, RunStatus::Pending | RunStatus::Running) {
                    connection.start_programs(&report.target).await?;
                }
                follow(globals, connection, client.watch(&run).await?, &args).await
            }
            RunsCommand::Cancel { run, reason } => cancel(globals, connection, &run, reason).await,
            RunsCommand::Approve { which, reason } => {
                let mut answer = Answer::approve();
                if let Some(reason) = reason {
                    answer = answer.reason(reason);
                }
                answer_wait(globals, connection, &which, answer).await
            }
            RunsCommand::Reject { which, reason } => {
                answer_wait(globals, connection, &which, Answer::reject(reason)).await
            }
            RunsCommand::Retry { run, from, start } => {
                let earlier = client.report(&run).await?;
                if earlier.status == RunStatus::Complete && from.is_none() && !globals.quiet {
                    note(format_args!(
                        "Run {run} is complete, so only a changed step or agent runs again; --from names another."
                    ));
                }
                connection.start_programs(&earlier.target).await?;
                connection.wait_for_agents(globals).await?;
                follow_or_detach(globals, connection, client.retry(&run, from.as_deref()).await?, &start).await
            }
        }
    })
    .await
}

fn print_page(globals: &Globals, page: RunPage) {
    if globals.json {
        print_json(&page);
    } else if page.runs.is_empty() {
        note("There are no such runs.");
    } else {
        let row = |run: RunView| {
            let took = run.status.is_finished().then(|| format!("{:.1?}", run.updated_at.since(run.created_at)));
            [run.run_id, run.target, run.status.to_string(), run.created_at.to_string(), took.unwrap_or_default()]
        };
        print_table(["RUN", "TARGET", "STATUS", "CREATED", "TOOK"], page.runs.into_iter().map(row));
        if let Some(cursor) = page.next {
            note(format_args!("There are more: add --before {cursor}"));
        }
    }
}

async fn cancel(globals: &Globals, connection: &mut Connection, run: &str, reason: Option<String>) -> Result<Exit> {
    let client = &connection.client;
    let mut report = client.report(run).await?;
    if report.status.is_finished() {
        note(format_args!("run {run} had ended already: it is {}", report.status));
    } else {
        let reason = reason.map_or_else(|| "cancelled".to_owned(), |reason| format!("cancelled: {reason}"));
        client.cancel(run, &reason).await?;
        // A transient system gets a leader but no agents, because they would start on the tasks that are being
        // cancelled.
        let mut leader = match connection.local_url() {
            Some(url) if connection.is_transient() => Some(spawn_leader(client, url)?),
            _ => None,
        };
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
        print_json(&report);
    }
    Ok(Exit::Success)
}

fn spawn_leader(client: &Client, url: &str) -> Result<ChildProcess> {
    let program = replica_program(&client.project, LEADER)?;
    let mut command = tokio::process::Command::new(&program.command);
    command.envs(program.env).env("NATS_URL", url).env("RUST_LOG", "error");
    ChildProcess::spawn(&mut command).map_err(|error| Error::system(format!("cannot start a leader: {error}")))
}

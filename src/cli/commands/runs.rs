//! `muster runs`: lists, shows, follows and retries runs, and answers what they wait for.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::{ArgGroup, Subcommand};
use serde_json::{Value, json};

use super::bulk;
use super::cancel::cancel;
use super::shared::filter::FilterArgs;
use super::shared::follow::{FollowArgs, StartArgs, check_detach, follow, follow_or_detach};
use super::shared::json_argument::read_json_argument;
use super::shared::waits::{WaitSelector, answer_question, answer_wait};
use super::signal::{signal, wake};
use crate::cli::globals::Globals;
use crate::cli::output::{EXIT_CODES, Exit, describe, note, print_json, print_table};
use crate::cli::system::Connection;
use crate::client::arguments::cancel_reason;
use crate::client::{Answer, ListedRun, RunPage};
use crate::error::{Error, Result};
use crate::run::RunStatus;

#[derive(Subcommand)]
pub(crate) enum RunsCommand {
    /// List runs, newest first; nested runs are left out
    List {
        #[command(flatten)]
        filter: FilterArgs,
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
    /// Stop a run, with its running and queued tasks, and undo its steps that have an `undo`
    #[command(
        override_usage = "muster runs cancel [OPTIONS] <RUN|FILTERS [--yes]>",
        after_help = "Examples:\n  muster runs cancel RUN\n  muster runs cancel --label import=march --yes"
    )]
    Cancel {
        /// The run's id; with filters in its place, all unfinished runs that match
        #[arg(required_unless_present = "filters", conflicts_with_all = ["filters", "yes"])]
        run: Option<String>,
        #[command(flatten)]
        filter: FilterArgs,
        /// Cancel the runs that match the filters; without this they are only counted
        #[arg(long)]
        yes: bool,
        /// Why, for the log
        #[arg(long)]
        reason: Option<String>,
    },
    /// Approve what a run waits for
    #[command(
        after_help = "Examples:\n  muster runs approve RUN\n  muster runs approve RUN:1 --input '{\"amount\": 80}'"
    )]
    Approve {
        #[command(flatten)]
        which: WaitSelector,
        /// For a tool call: the arguments to use in place of the model's, as JSON, as @FILE, or as - for standard input
        #[arg(long, value_name = "JSON|@FILE|-", allow_hyphen_values = true)]
        input: Option<String>,
        /// Why, for the log
        #[arg(long)]
        reason: Option<String>,
    },
    /// Refuse what a run waits for; the reason goes to the model whose call it is, or to the step's revise loop, and
    /// without one the step fails
    Reject {
        #[command(flatten)]
        which: WaitSelector,
        /// What is wrong
        #[arg(long)]
        reason: String,
    },
    /// Answer the question that a run asks
    #[command(
        group(ArgGroup::new("answer").required(true)),
        override_usage = "muster runs answer [OPTIONS] <RUN> <TEXT|--input <JSON|@FILE|->>",
        after_help = "Examples:\n  muster runs answer RUN \"the blue one\"\n  \
            muster runs answer RUN --input '{\"item\": 2}'"
    )]
    Answer {
        #[command(flatten)]
        which: WaitSelector,
        /// The answer, as one string
        #[arg(group = "answer")]
        text: Option<String>,
        /// The answer as JSON, as @FILE, or as - for standard input
        #[arg(long, value_name = "JSON|@FILE|-", group = "answer", allow_hyphen_values = true)]
        input: Option<String>,
    },
    /// Send a run a signal, which it keeps until a `wait_for` takes it
    #[command(after_help = "Example:\n  muster runs signal RUN paid --input '{\"amount\": 12}' --id payment-7")]
    Signal {
        /// The run's id
        run: String,
        /// The signal's name
        name: String,
        /// The payload as JSON, as @FILE, or as - for standard input [default: an empty object]
        #[arg(long, value_name = "JSON|@FILE|-", allow_hyphen_values = true)]
        input: Option<String>,
        /// A key; the run takes only one signal with this name and key
        #[arg(long, value_name = "KEY")]
        id: Option<String>,
    },
    /// End a run's sleeps now
    Wake {
        /// The run's id
        run: String,
    },
    /// Make a new run that reuses the finished steps and items of an earlier one
    #[command(override_usage = "muster runs retry [OPTIONS] <RUN|FILTERS [--yes]>", after_help = EXIT_CODES)]
    Retry {
        /// The earlier run's id; with filters in its place, all failed, cancelled and partial runs that match
        #[arg(required_unless_present = "filters", conflicts_with_all = ["filters", "yes", "again"])]
        run: Option<String>,
        #[command(flatten)]
        filter: FilterArgs,
        /// Retry the runs that match the filters; without this they are only counted
        #[arg(long)]
        yes: bool,
        /// Also retry the runs that an earlier retry by filter has made
        #[arg(long)]
        again: bool,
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
    if let RunsCommand::Retry { run: None, start, .. } = &command
        && start.is_for_one_run()
    {
        return Err(Error::usage("--wait and --stream follow one run, and filters choose many")
            .help("leave them out, or add --detach in their place"));
    }
    let payload = match &command {
        RunsCommand::Approve { input: Some(source), .. }
        | RunsCommand::Answer { input: Some(source), .. }
        | RunsCommand::Signal { input: Some(source), .. } => read_json_argument("--input", source)?,
        RunsCommand::Answer { text: Some(text), .. } => Value::from(text.as_str()),
        _ => json!({}),
    };
    Connection::with(project, async |connection| {
        let client = connection.client.clone();
        match command {
            RunsCommand::List { filter, limit, before } => {
                print_page(
                    globals,
                    client.runs(&filter.into_filter(&client.project.system)?, before, limit.get()).await?,
                );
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
            RunsCommand::Cancel { run: Some(run), reason, .. } => cancel(globals, connection, &run, reason).await,
            RunsCommand::Cancel { run: None, filter, yes, reason } => {
                let runs =
                    client.bulk_cancel(&filter.into_filter(&client.project.system)?, &cancel_reason(reason)).await?;
                if yes {
                    bulk::cancel_all(globals, connection, runs).await
                } else {
                    bulk::count(globals, &runs, "cancel").await
                }
            }
            RunsCommand::Approve { which, input, reason } => {
                let mut answer = if input.is_some() { Answer::approve_with(payload) } else { Answer::approve() };
                if let Some(reason) = reason {
                    answer = answer.reason(reason);
                }
                answer_wait(globals, connection, &which, answer).await
            }
            RunsCommand::Reject { which, reason } => {
                answer_wait(globals, connection, &which, Answer::reject(reason)).await
            }
            RunsCommand::Answer { which, .. } => answer_question(globals, connection, &which, payload).await,
            RunsCommand::Signal { run, name, id, .. } => {
                signal(globals, connection, &run, &name, payload, id.as_deref()).await
            }
            RunsCommand::Wake { run } => wake(globals, connection, &run).await,
            RunsCommand::Retry { run: None, filter, yes, again, from, start } => {
                let mut runs = client.bulk_retry(&filter.into_filter(&client.project.system)?, from.as_deref()).await?;
                if again {
                    runs = runs.again();
                }
                if yes {
                    bulk::retry_all(globals, connection, runs, start.detach).await
                } else {
                    bulk::count(globals, &runs, "retry").await
                }
            }
            RunsCommand::Retry { run: Some(run), from, start, .. } => {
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
        let row = |run: ListedRun| {
            let took = run.duration_ms.map(|ms| format!("{:.1?}", Duration::from_millis(ms))).unwrap_or_default();
            let cost = run.cost.map(|cost| format!("{cost:.4}")).unwrap_or_default();
            let session = run.session_id.unwrap_or_default();
            let labels = describe::labels(&run.labels).unwrap_or_default();
            [run.run_id, run.target, run.status.to_string(), run.created_at, took, cost, session, labels]
        };
        let headings = ["RUN", "TARGET", "STATUS", "CREATED", "TOOK", "COST", "SESSION", "LABELS"];
        print_table(headings, page.runs.into_iter().map(row));
        if let Some(cursor) = page.next {
            note(format_args!("There are more: add --before {cursor}"));
        }
    }
}

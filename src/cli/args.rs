//! The command line. Scripts depend on these names.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::run::RunStatus;
use crate::spec::HumanDuration;

/// Runs teams of agents as separate processes, and loses nothing when one dies.
#[derive(Parser)]
#[command(
    name = "muster",
    version,
    max_term_width = 110,
    after_help = "\
Examples:
  muster demo                        see three agents work, with no set-up
  muster init hello && cd hello      start a project
  muster run brief \"What is a lease?\"

With NATS_URL set, commands use that system. Without it they use this project's `muster dev`, or start what they need."
)]
pub(super) struct Cli {
    /// The manifest [default: MUSTER_MANIFEST, else muster.toml here or above]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    pub manifest: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    /// Show no progress
    #[arg(long, short, global = true, help_heading = "Global options")]
    pub quiet: bool,
    #[command(subcommand)]
    pub command: Command,
}

const EXIT_CODES: &str =
    "Exit codes: 0 complete, 1 failed or cancelled, 2 bad usage or input, 3 not finished, 4 partial";

#[derive(Subcommand)]
pub(super) enum Command {
    /// Have a researcher, a writer and a reviewer answer a question from a folder of documents
    #[command(after_help = format!("Examples:\n  muster demo\n  muster demo \"How do I rotate a key?\" --docs ./handbook\n\n{EXIT_CODES}"))]
    Demo(Demo),
    /// Make a project that runs as it is
    #[command(after_help = "Examples:\n  muster init newsroom\n  muster init counter --template exec")]
    Init(Init),
    /// Check the manifest, the contracts and every handoff
    #[command(after_help = "Examples:\n  muster check\n  NATS_URL=nats://prod:4222 muster check --live\n\n\
        Exit codes: 0 all is well, 1 something breaks or cannot be judged, 2 a bad file")]
    Check(Check),
    /// Run the broker, the leader, every agent and the web page, with merged logs, and restart what dies
    #[command(after_help = "Example:\n  muster dev      then, in another terminal: muster run ...")]
    Dev(super::commands::serve::Listen),
    /// Serve the web page and the HTTP API until SIGTERM
    #[command(after_help = "Examples:\n  muster serve\n  MUSTER_TOKEN=... muster serve --listen 0.0.0.0:7700")]
    Serve(super::commands::serve::Listen),
    /// Run an agent, a workflow or a team
    #[command(after_help = format!("Examples:\n  muster run brief \"What is a lease?\"\n  muster run count --input '{{\"text\": \"a b\"}}' --json\n  \
        muster run brief --input @question.json --id order-42 --detach\n\n{EXIT_CODES}"))]
    Run(Run),
    /// Make one run for each row of a CSV, TSV, JSON or JSON Lines file, and print one result a line, in order
    #[command(after_help = "Examples:\n  muster batch triage tickets.jsonl --id march > results.jsonl\n  \
        muster batch triage tickets.csv --id april --output results.csv\n\n\
        Exit codes: 2 if the file is refused; 1 if a line is bad or failed, else 3 if one waits, else 4 if one is partial, else 0")]
    Batch(Batch),
    /// List, inspect and steer runs
    #[command(
        subcommand,
        after_help = "Examples:\n  muster runs list --status failed\n  muster runs show RUN --json\n  muster runs approve RUN --step edit"
    )]
    Runs(Runs),
    /// Show replicas, alive or dead, with their load, contract versions and waiting tasks
    #[command(after_help = "Example:\n  muster agents --json")]
    Agents,
    /// Look into inboxes
    #[command(subcommand, after_help = "Example:\n  muster inbox peek writer")]
    Inbox(Inbox),
    /// Compare contract versions, and see who uses which
    #[command(
        subcommand,
        after_help = "Examples:\n  muster contracts diff findings@1 findings@2\n  muster contracts usage --since 1h"
    )]
    Contracts(Contracts),
    /// See and settle what needs a person, and see dead letters
    #[command(
        subcommand,
        after_help = "Examples:\n  muster escalations list\n  muster escalations resolve RUN:0 --payload @fixed.json"
    )]
    Escalations(Escalations),
    /// Send a message as an agent whose key you hold
    #[command(
        after_help = "Examples:\n  muster send --from adam eve \"There is water at (7, 2).\" --after-ticks 1\n  \
        muster send --from adam eve \"Are you there?\" --kind question --wait 30s"
    )]
    Send(super::commands::mail::Send),
    /// Show messages between agents, and what has become of each
    #[command(after_help = "Examples:\n  muster messages --agent eve\n  muster messages ID --json")]
    Messages(super::commands::mail::Messages),
    /// List what an agent has kept of its messages
    #[command(after_help = "Example:\n  muster memory eve")]
    Memory {
        /// The agent
        agent: String,
    },
    /// Move the system's logical clock on, which delivers the messages that wait for it
    #[command(after_help = "Examples:\n  muster tick\n  muster tick 10 --wait 1m")]
    Tick(super::commands::mail::Tick),
    /// Manage the keys that sign frames
    #[command(
        subcommand,
        after_help = "Examples:\n  muster keys init\n\nTo replace keys, deploy after each of:\n  \
        muster keys rotate\n  muster keys rotate --switch\n  muster keys retire"
    )]
    Keys(super::commands::keys::Keys),
    /// Write the files that deploy this manifest
    #[command(
        after_help = "Examples:\n  muster deploy compose\n  muster deploy k8s --image registry.example.com/newsroom:1.4"
    )]
    Deploy(super::commands::deploy::Deploy),
    /// Become one replica of the leader or of an agent, with the program and the `env` that the manifest gives it
    #[command(after_help = "Example:\n  muster start writer")]
    Start {
        /// An agent, or `leader`
        name: String,
    },
    #[command(hide = true)]
    Supervise,
    /// Print the path of the nats-server that local commands use, after unpacking it if need be
    #[command(hide = true)]
    NatsServer,
}

#[derive(Args)]
pub(super) struct Demo {
    /// What to find out [default: a question about Muster]
    pub question: Option<String>,
    /// A folder of Markdown, reStructuredText and plain text files [default: Muster's own manual]
    #[arg(long, value_name = "DIR")]
    pub docs: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Init {
    /// Where to put it; no file is overwritten
    #[arg(default_value = ".")]
    pub dir: PathBuf,
    /// What to start from
    #[arg(long, value_name = "NAME", default_value = "brief")]
    pub template: Template,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Template {
    /// The researcher, writer and reviewer of `muster demo`
    Brief,
    /// Two short Python scripts, and a contract between them
    Exec,
    /// Two model agents, and teams that route and coordinate them
    Team,
    /// A long-lived Python agent, with the SDK beside it
    Python,
    /// A typed Rust agent, as a Cargo package
    Rust,
    /// Adam tells Eve where water is, and Eve checks; in Python, with no model
    Garden,
}

#[derive(Args)]
pub(super) struct Check {
    /// Also hold the manifest against the running replicas and the queued tasks, before a deploy
    #[arg(long)]
    pub live: bool,
    /// Take contract files that were edited in place as they are now
    #[arg(long)]
    pub accept_edits: bool,
}

#[derive(Args)]
pub(super) struct Run {
    /// An agent, a workflow or a team of the manifest
    pub target: String,
    /// The input, as one string [default: an empty object]
    pub text: Option<String>,
    /// The input as JSON, as @FILE, or as - for standard input
    #[arg(long, value_name = "JSON|@FILE|-", conflicts_with = "text", allow_hyphen_values = true)]
    pub input: Option<String>,
    /// Name the run; a second run with this id joins the first
    #[arg(long)]
    pub id: Option<String>,
    /// The conversation that the run belongs to
    #[arg(long)]
    pub session: Option<String>,
    #[command(flatten)]
    pub start: Start,
}

#[derive(Args, Default)]
pub(super) struct Start {
    /// Print the run's id once it is accepted, and leave it running
    #[arg(long, conflicts_with_all = ["wait", "stream"])]
    pub detach: bool,
    #[command(flatten)]
    pub follow: Follow,
}

#[derive(Args, Default)]
pub(super) struct Follow {
    /// Stop watching after this long, with exit code 3; the run goes on
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse)]
    pub wait: Option<HumanDuration>,
    /// Print each event as a line of JSON
    #[arg(long)]
    pub stream: bool,
}

#[derive(Args)]
pub(super) struct Batch {
    /// An agent, a workflow or a team of the manifest
    pub target: String,
    /// JSON Lines, a JSON array, CSV or TSV; - for standard input
    pub file: PathBuf,
    /// Name the batch; with the same id, it goes on where it was interrupted
    #[arg(long)]
    pub id: Option<String>,
    /// Runs at once
    #[arg(long, value_name = "N", default_value = "64")]
    pub parallel: NonZeroUsize,
    /// Also write each result beside its input, to a .csv, .tsv or .jsonl file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub reading: super::commands::batch::Options,
}

#[derive(Subcommand)]
pub(super) enum Runs {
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
        follow: Follow,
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
        which: Which,
        /// Why, for the log
        #[arg(long)]
        reason: Option<String>,
    },
    /// Refuse what a run waits for; the reason feeds its revise loop, and without one the step fails
    Reject {
        #[command(flatten)]
        which: Which,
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
        start: Start,
    },
}

#[derive(Args)]
pub(super) struct Which {
    /// The run's id, or the id of one approval or escalation
    pub run: String,
    /// The step, where several wait
    #[arg(long)]
    pub step: Option<String>,
    /// The item of a for_each, from 0, where several wait
    #[arg(long, value_name = "N")]
    pub item: Option<usize>,
    /// Who answers, for the log [default: the login name]
    #[arg(long, value_name = "NAME")]
    pub by: Option<String>,
}

#[derive(Subcommand)]
pub(super) enum Inbox {
    /// Show the oldest tasks in an inbox, without taking them
    Peek {
        /// An agent, or `leader`
        agent: String,
        /// How many
        #[arg(long, value_name = "N", default_value = "20")]
        limit: usize,
    },
}

#[derive(Subcommand)]
pub(super) enum Contracts {
    /// List the changes between two versions, and say whether the number is right and whom to deploy first
    #[command(after_help = "Exit codes: 0 all is well, 1 a change breaks or cannot be judged, 2 a bad file")]
    Diff {
        /// A schema file, or a reference such as findings@1
        old: String,
        /// A schema file, or a reference such as findings@1.1.0
        new: String,
    },
    /// Show who sent and accepted which version, and whether an old one can be dropped
    Usage {
        /// How far to look back
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = HumanDuration::parse)]
        since: HumanDuration,
    },
}

#[derive(Subcommand)]
pub(super) enum Escalations {
    /// List open escalations and approvals, and dead letters
    List,
    /// Show one in full, with its payload
    Show {
        /// Its id, or the id of its run
        id: String,
    },
    /// Settle an escalation
    #[command(
        after_help = "Examples:\n  muster escalations resolve RUN --retry\n  muster escalations resolve RUN:0 --payload @fixed.json"
    )]
    Resolve {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        ruling: Ruling,
        /// Why, for the log
        #[arg(long)]
        reason: Option<String>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(super) struct Ruling {
    /// Try again, as after a deploy that fixes the cause
    #[arg(long)]
    pub retry: bool,
    /// Go on with this corrected payload
    #[arg(long, value_name = "JSON|@FILE|-", allow_hyphen_values = true)]
    pub payload: Option<String>,
    /// Go on with the result as it is; not for a contract violation
    #[arg(long)]
    pub accept: bool,
    /// Fail the run
    #[arg(long)]
    pub fail: bool,
}

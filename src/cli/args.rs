//! The command line of `muster`: its global options and the list of its commands. The arguments of each command are in
//! that command's file.
//!
//! The doc comments here are the text of `--help`. Users' scripts depend on the names of the commands and options.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::commands::agents::InboxCommand;
use super::commands::batch::BatchArgs;
use super::commands::check::CheckArgs;
use super::commands::contracts::ContractsCommand;
use super::commands::demo::DemoArgs;
use super::commands::deploy::DeployArgs;
use super::commands::dev::DevArgs;
use super::commands::escalations::EscalationsCommand;
use super::commands::forget::ForgetArgs;
use super::commands::init::InitArgs;
use super::commands::keys::KeysCommand;
use super::commands::logs::LogsArgs;
use super::commands::mail::{MessagesArgs, SendArgs, TickArgs};
use super::commands::replay::ReplayArgs;
use super::commands::run::RunArgs;
use super::commands::runs::RunsCommand;
use super::commands::schedules::SchedulesCommand;
use super::commands::serve::ListenArgs;
use super::output::EXIT_CODES;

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

#[derive(Subcommand)]
pub(super) enum Command {
    /// Have a researcher, a writer and a reviewer answer a question from a folder of documents
    #[command(after_help = format!("Examples:\n  muster demo\n  muster demo \"How do I rotate a key?\" --docs ./handbook\n\n{EXIT_CODES}"))]
    Demo(DemoArgs),
    /// Make a project that runs as it is
    #[command(after_help = "Examples:\n  muster init newsroom\n  muster init counter --template exec")]
    Init(InitArgs),
    /// Check the manifest, the contracts and every handoff
    #[command(after_help = "Examples:\n  muster check\n  NATS_URL=nats://prod:4222 muster check --live\n\n\
        Exit codes: 0 all is well, 1 something breaks or cannot be judged, 2 a bad file")]
    Check(CheckArgs),
    /// Run the broker, the leader, every agent and the web page, with merged logs, and restart what dies
    #[command(after_help = "Example:\n  muster dev      then, in another terminal: muster run ...")]
    Dev(DevArgs),
    /// Serve the web page and the HTTP API until SIGTERM
    #[command(after_help = "Examples:\n  muster serve\n  MUSTER_TOKEN=... muster serve --listen 0.0.0.0:7700")]
    Serve(ListenArgs),
    /// Run an agent, a workflow or a team
    #[command(after_help = format!("Examples:\n  muster run brief \"What is a lease?\"\n  muster run count --input '{{\"text\": \"a b\"}}' --json\n  \
        muster run brief --input @question.json --id order-42 --detach\n\n{EXIT_CODES}"))]
    Run(RunArgs),
    /// Make one run for each row of a CSV, TSV, JSON or JSON Lines file, and print one result a line, in order
    #[command(after_help = "Examples:\n  muster batch triage tickets.jsonl --id march > results.jsonl\n  \
        muster batch triage tickets.csv --id april --output results.csv\n\n\
        Exit codes: 2 if the file is refused; 1 if a line is bad or failed, else 3 if one waits, else 4 if one is partial, else 0")]
    Batch(BatchArgs),
    /// List, inspect and steer runs
    #[command(
        subcommand,
        after_help = "Examples:\n  muster runs list --status failed\n  muster runs show RUN --json\n  muster runs approve RUN --step edit"
    )]
    Runs(RunsCommand),
    /// Show what the tasks of a run have printed, and their tracebacks
    #[command(after_help = "Examples:\n  muster logs RUN\n  muster logs RUN --step write --json")]
    Logs(LogsArgs),
    /// Give an agent's recorded inputs to today's version or to a candidate, and compare
    #[command(after_help = "Examples:\n  muster replay desk --since 1d --dry-run\n  \
        muster replay classify --with classify-next --limit 500 --yes\n  muster replay desk --judge grader --json\n\n\
        Exit codes: 0 nothing of --fail-on was found, 1 something was, 2 bad usage or no input, 3 an input was skipped or waits")]
    Replay(ReplayArgs),
    /// List, pause and resume schedules, or run one now
    #[command(
        subcommand,
        after_help = "Examples:\n  muster schedules list\n  muster schedules run nightly\n  muster schedules pause nightly"
    )]
    Schedules(SchedulesCommand),
    /// Erase finished runs for good, or a session with its runs
    #[command(after_help = "Examples:\n  muster forget --label customer=c-17        count the runs\n  \
        muster forget --label customer=c-17 --yes\n  muster forget --session c-17 --yes")]
    Forget(ForgetArgs),
    /// Show replicas, alive or dead, with their load, contract versions and waiting tasks
    #[command(after_help = "Example:\n  muster agents --json")]
    Agents,
    /// Look into inboxes
    #[command(subcommand, after_help = "Example:\n  muster inbox peek writer")]
    Inbox(InboxCommand),
    /// Compare contract versions, and see who uses which
    #[command(
        subcommand,
        after_help = "Examples:\n  muster contracts diff findings@1 findings@2\n  \
                      muster contracts diff findings@1 findings@2 --recorded 7d\n  muster contracts usage --since 1h"
    )]
    Contracts(ContractsCommand),
    /// See and settle what needs a person, and see dead letters
    #[command(
        subcommand,
        after_help = "Examples:\n  muster escalations list\n  muster escalations resolve RUN:0 --payload @fixed.json"
    )]
    Escalations(EscalationsCommand),
    /// Send a message as an agent whose key you hold
    #[command(
        after_help = "Examples:\n  muster send --from adam eve \"There is water at (7, 2).\" --after-ticks 1\n  \
        muster send --from adam eve \"Are you there?\" --kind question --wait 30s"
    )]
    Send(SendArgs),
    /// Show messages between agents, and what has become of each
    #[command(after_help = "Examples:\n  muster messages --agent eve\n  muster messages ID --json")]
    Messages(MessagesArgs),
    /// List what an agent has kept of its messages
    #[command(after_help = "Example:\n  muster memory eve")]
    Memory {
        /// The agent
        agent: String,
    },
    /// Move the system's logical clock on, which delivers the messages that wait for it
    #[command(after_help = "Examples:\n  muster tick\n  muster tick 10 --wait 1m")]
    Tick(TickArgs),
    /// Manage the keys that sign frames
    #[command(
        subcommand,
        after_help = "Examples:\n  muster keys init\n\nTo replace keys, deploy after each of:\n  \
        muster keys rotate\n  muster keys rotate --switch\n  muster keys retire"
    )]
    Keys(KeysCommand),
    /// Write the files that deploy this manifest
    #[command(
        after_help = "Examples:\n  muster deploy compose\n  muster deploy k8s --image registry.example.com/newsroom:1.4"
    )]
    Deploy(DeployArgs),
    /// Become one replica of the leader or of an agent, with the program and the `env` that the manifest gives it
    #[command(after_help = "Example:\n  muster start writer")]
    Start {
        /// An agent, or `leader`
        name: String,
    },
    /// Print the JSON Schema of muster.toml, for editors
    #[command(after_help = "Example:\n  muster schema > muster.schema.json\n\n\
        Then make this the first line of muster.toml:\n  #:schema ./muster.schema.json")]
    Schema,
    /// Print the script with which a shell completes commands and options
    #[command(after_help = "Examples:\n  source <(muster completions bash)\n  \
        muster completions fish > ~/.config/fish/completions/muster.fish")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    // A command that needs a local system starts this one in the background. See `crate::local`.
    #[command(hide = true)]
    Supervise,
    /// Print the path of the nats-server that local commands use, after unpacking it if need be
    #[command(hide = true)]
    NatsServer,
}

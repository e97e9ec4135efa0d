//! The commands and their output.

mod agents;
mod args;
mod batch;
mod check;
mod contracts;
mod demo;
mod deploy;
mod escalations;
mod follow;
mod init;
mod keys;
mod launch;
mod mail;
mod output;
pub mod programs;
mod progress;
mod run;
mod runs;
mod serve;
mod session;
mod show;

use std::path::PathBuf;

use args::{Cli, Command, Contracts, Inbox};
use output::Exit;

use crate::error::Result;
use crate::local::{self, Mode};
use crate::manifest::Project;

/// The options that every command has.
struct Globals {
    manifest: Option<PathBuf>,
    json: bool,
    quiet: bool,
}

impl Globals {
    fn project(&self) -> Result<Project> {
        let project = Project::find(self.manifest.as_deref())?;
        project.system.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
        Ok(project)
    }
}

async fn execute(Cli { manifest, json, quiet, command }: Cli) -> Result<Exit> {
    let globals = &Globals { manifest, json, quiet };
    match command {
        Command::Demo(args) => demo::demo(globals, args).await,
        Command::Init(args) => init::init(globals, &args),
        Command::Check(args) => check::check(globals, &args).await,
        Command::Dev(args) => launch::dev(globals, &args).await,
        Command::Serve(args) => serve::serve(globals, &args).await,
        Command::Run(args) => run::run(globals, args).await,
        Command::Batch(args) => batch::batch(globals, args).await,
        Command::Runs(command) => runs::runs(globals, command).await,
        Command::Agents => agents::agents(globals).await,
        Command::Inbox(Inbox::Peek { agent, limit }) => agents::peek(globals, &agent, limit).await,
        Command::Contracts(Contracts::Diff { old, new }) => contracts::diff(globals, &old, &new),
        Command::Contracts(Contracts::Usage { since }) => contracts::usage(globals, since).await,
        Command::Escalations(command) => escalations::escalations(globals, command).await,
        Command::Send(args) => mail::send(globals, args).await,
        Command::Messages(args) => mail::messages(globals, args).await,
        Command::Memory { agent } => mail::memory(globals, &agent).await,
        Command::Tick(args) => mail::tick(globals, args).await,
        Command::Keys(command) => keys::keys(globals, command),
        Command::Deploy(args) => deploy::deploy(globals, args),
        Command::Start { name } => launch::start(globals, &name),
        Command::NatsServer => {
            output::out(local::nats_server().await?.display());
            Ok(Exit::Success)
        }
        Command::Supervise => {
            let manifest = globals.manifest.clone().unwrap_or_default();
            let root = manifest.parent().map(PathBuf::from).unwrap_or_default();
            local::supervise(&root, Mode::OnDemand, move || launch::fleet(&manifest)).await.map(|()| Exit::Success)
        }
    }
}

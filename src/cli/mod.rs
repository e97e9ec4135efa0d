//! The commands and their output.

mod args;
mod commands;
mod output;
pub mod programs;
mod system;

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
    /// The documents of `muster demo` and of the template `brief`, each with its path.
    manual: &'static [(&'static str, &'static str)],
}

impl Globals {
    fn project(&self) -> Result<Project> {
        let project = Project::find(self.manifest.as_deref())?;
        project.system.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
        Ok(project)
    }
}

async fn execute(
    Cli { manifest, json, quiet, command }: Cli,
    manual: &'static [(&'static str, &'static str)],
) -> Result<Exit> {
    let globals = &Globals { manifest, json, quiet, manual };
    match command {
        Command::Demo(args) => commands::demo::demo(globals, args).await,
        Command::Init(args) => commands::init::init(globals, &args),
        Command::Check(args) => commands::check::check(globals, &args).await,
        Command::Dev(args) => system::launch::dev(globals, &args).await,
        Command::Serve(args) => commands::serve::serve(globals, &args).await,
        Command::Run(args) => commands::run::run(globals, args).await,
        Command::Batch(args) => commands::batch::batch(globals, args).await,
        Command::Runs(command) => commands::runs::runs(globals, command).await,
        Command::Agents => commands::agents::agents(globals).await,
        Command::Inbox(Inbox::Peek { agent, limit }) => commands::agents::peek(globals, &agent, limit).await,
        Command::Contracts(Contracts::Diff { old, new }) => commands::contracts::diff(globals, &old, &new),
        Command::Contracts(Contracts::Usage { since }) => commands::contracts::usage(globals, since).await,
        Command::Escalations(command) => commands::escalations::escalations(globals, command).await,
        Command::Send(args) => commands::mail::send(globals, args).await,
        Command::Messages(args) => commands::mail::messages(globals, args).await,
        Command::Memory { agent } => commands::mail::memory(globals, &agent).await,
        Command::Tick(args) => commands::mail::tick(globals, args).await,
        Command::Keys(command) => commands::keys::keys(globals, command),
        Command::Deploy(args) => commands::deploy::deploy(globals, args),
        Command::Start { name } => system::launch::start(globals, &name),
        Command::NatsServer => {
            output::out(local::nats_server().await?.display());
            Ok(Exit::Success)
        }
        Command::Supervise => {
            let manifest = globals.manifest.clone().unwrap_or_default();
            let root = manifest.parent().map(PathBuf::from).unwrap_or_default();
            local::supervise(&root, Mode::OnDemand, move || system::launch::fleet(&manifest))
                .await
                .map(|()| Exit::Success)
        }
    }
}

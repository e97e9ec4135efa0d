//! Calls the function of the command that the user gave.

use clap::CommandFactory;

use super::args::{Cli, Command};
use super::commands::agents::{self, InboxCommand};
use super::commands::contracts::{self, ContractsCommand};
use super::commands::{
    batch, check, demo, deploy, dev, editing, escalations, forget, init, keys, logs, mail, replay, run, runs,
    schedules, serve, start,
};
use super::globals::Globals;
use super::output::Exit;
use crate::error::Result;

pub(super) async fn execute(cli: Cli, manual: &'static [(&'static str, &'static str)]) -> Result<Exit> {
    let Cli { manifest, json, quiet, command } = cli;
    let globals = &Globals { manifest, json, quiet, manual };
    match command {
        Command::Demo(args) => demo::demo(globals, args).await,
        Command::Init(args) => init::init(globals, &args),
        Command::Check(args) => check::check(globals, &args).await,
        Command::Dev(args) => dev::dev(globals, &args).await,
        Command::Serve(args) => serve::serve(globals, &args).await,
        Command::Run(args) => run::run(globals, args).await,
        Command::Batch(args) => batch::batch(globals, args).await,
        Command::Runs(command) => runs::runs(globals, command).await,
        Command::Logs(args) => logs::logs(globals, args).await,
        Command::Replay(args) => replay::replay(globals, args).await,
        Command::Schedules(command) => schedules::schedules(globals, command).await,
        Command::Forget(args) => forget::forget(globals, args).await,
        Command::Agents => agents::agents(globals).await,
        Command::Inbox(InboxCommand::Peek { agent, limit }) => agents::peek(globals, &agent, limit).await,
        Command::Contracts(ContractsCommand::Diff(args)) => contracts::diff(globals, &args).await,
        Command::Contracts(ContractsCommand::Usage { since }) => contracts::usage(globals, since).await,
        Command::Escalations(command) => escalations::escalations(globals, command).await,
        Command::Send(args) => mail::send(globals, args).await,
        Command::Messages(args) => mail::messages(globals, args).await,
        Command::Memory { agent } => mail::memory(globals, &agent).await,
        Command::Tick(args) => mail::tick(globals, args).await,
        Command::Keys(command) => keys::keys(globals, command),
        Command::Deploy(args) => deploy::deploy(globals, args),
        Command::Start { name } => start::start(globals, &name),
        Command::Schema => Ok(editing::schema()),
        Command::Completions { shell } => Ok(editing::completions(shell, &Cli::command())),
        Command::NatsServer => dev::print_nats_server_path().await,
        Command::Supervise => dev::supervise(globals).await,
    }
}

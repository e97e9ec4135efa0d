//! `muster dev`, which runs a local system in the foreground, and the two hidden commands for local systems.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::Args;

use super::serve::{ListenArgs, serve_for_dev};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, print_line};
use crate::cli::system::ProjectReader;
use crate::error::{Error, Result};
use crate::local::{self, DevHooks, Mode};
use crate::manifest::{Project, env};
use crate::replica::Signals;
use crate::spec::{Kind, System};

#[derive(Args)]
pub(crate) struct DevArgs {
    #[command(flatten)]
    listen: ListenArgs,
    /// Make breakpoint() in this Python agent open pdb on this terminal
    #[arg(long, value_name = "AGENT")]
    debug: Option<String>,
}

pub(crate) async fn dev(globals: &Globals, args: &DevArgs) -> Result<Exit> {
    if env::var("NATS_URL").is_some() {
        return Err(Error::usage("`muster dev` runs a broker of its own, and NATS_URL names another")
            .help("unset NATS_URL, or start `muster-leader` and the agents against it yourself"));
    }
    let Project { manifest, root, system, .. } = globals.project()?;
    if let Some(name) = &args.debug {
        check_debugged(&system, name)?;
        note(format_args!("`breakpoint()` in `{name}` opens pdb here. It has one replica, and no timeout."));
    }
    let server = args.listen.bind_for_dev().await?;
    let targets: Vec<&str> =
        system.teams.keys().chain(system.workflows.keys()).chain(system.agents.keys()).map(String::as_str).collect();
    note(format_args!("Starting `{}`. In another terminal, `muster run` takes: {}", system.name, targets.join(", ")));
    let hooks = DevHooks { debugged: args.debug.clone(), ..DevHooks::default() };
    let serving = serve_for_dev(server, &manifest, hooks.reloaded.subscribe(), Signals::listen()?);
    let reader = ProjectReader::new(manifest.clone(), args.debug.clone());
    let mut supervising = std::pin::pin!(local::supervise(&root, Mode::Dev, hooks, move || reader.read()));
    let outcome = tokio::select! {
        outcome = &mut supervising => outcome,
        () = serving => supervising.await,
    };
    outcome.map(|()| Exit::Success)
}

fn check_debugged(system: &System, name: &str) -> Result<()> {
    if !matches!(system.agent(name)?.kind, Kind::Worker(_)) {
        return Err(Error::usage(format!("--debug takes a Python `worker` agent, and `{name}` is of another kind"))
            .help(
                "set `replicas = 0` in its table, and start it yourself under a debugger; see docs/guides/local.md",
            ));
    }
    if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return Err(Error::usage("--debug needs a terminal as standard input and standard error")
            .help("run it in a terminal, with no pipe or redirection; in a container, add `-it`"));
    }
    Ok(())
}

/// `muster supervise`: runs a local system in the background, until its last client has left.
pub(crate) async fn supervise(globals: &Globals) -> Result<Exit> {
    let manifest = globals.manifest.clone().unwrap_or_default();
    let root = manifest.parent().map(PathBuf::from).unwrap_or_default();
    let reader = ProjectReader::new(manifest, None);
    local::supervise(&root, Mode::OnDemand, DevHooks::default(), move || reader.read()).await?;
    Ok(Exit::Success)
}

/// `muster nats-server`: prints the path of the broker's program, after unpacking it if need be.
pub(crate) async fn print_nats_server_path() -> Result<Exit> {
    print_line(local::nats_server().await?.display());
    Ok(Exit::Success)
}

//! The programs of a local system.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::agent::ModelAgent;
use crate::cli::Globals;
use crate::cli::commands::serve::{Listen, beside_dev};
use crate::cli::output::{Exit, note};
use crate::error::{Error, Result};
use crate::local::{self, ProgramSet, Mode, Program, find_program};
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, Reader, env, read_text};
use crate::model::MeteredModel;
use crate::protocol::{LEADER, digest};
use crate::replica::Signals;
use crate::spec::{Kind, Plan};

pub(crate) async fn dev(globals: &Globals, args: &Listen) -> Result<Exit> {
    if env::var("NATS_URL").is_some() {
        return Err(Error::usage("`muster dev` runs a broker of its own, and NATS_URL names another")
            .help("unset NATS_URL, or start `muster-leader` and the agents against it yourself"));
    }
    let Project { manifest, root, system, .. } = globals.project()?;
    let server = args.bind_for_dev().await?;
    let targets: Vec<&str> =
        system.teams.keys().chain(system.workflows.keys()).chain(system.agents.keys()).map(String::as_str).collect();
    note(format_args!("Starting `{}`. In another terminal, `muster run` takes: {}", system.name, targets.join(", ")));
    let (edits, fingerprint) = tokio::sync::watch::channel(String::new());
    let page = beside_dev(server, &manifest, fingerprint, Signals::listen()?);
    let manifest = manifest.clone();
    let read = move || {
        let fleet = fleet(&manifest)?;
        edits.send_if_modified(|known| std::mem::replace(known, fleet.fingerprint.clone()) != fleet.fingerprint);
        Ok(fleet)
    };
    let mut supervising = std::pin::pin!(local::supervise(&root, Mode::Dev, read));
    let ended = tokio::select! {
        ended = &mut supervising => ended,
        () = page => supervising.await,
    };
    ended.map(|()| Exit::Success)
}

/// Replaces this process, so that signals and the exit code are the replica's own. Returns only if that fails.
pub(crate) fn start(globals: &Globals, name: &str) -> Result<Exit> {
    let reader = if name == LEADER { Reader::Strict } else { Reader::Agent(name) };
    let project = Project::find_for(reader, globals.manifest.as_deref())?;
    if name != LEADER {
        project.system.agent(name)?;
    }
    let Program { command, args, env: variables, hidden, .. } = program(&project, name)?;
    let mut replica = Command::new(&command);
    for name in hidden {
        replica.env_remove(name);
    }
    replica.args(args).envs(variables).current_dir(&project.root);
    // Unlike the replicas of a local system, this one has the environment to itself.
    replica.envs(env::var("MUSTER_HTTP_ADDR").map(|address| ("MUSTER_HTTP_ADDR", address)));
    for name in ["MUSTER_KEY_FILE", "NATS_NKEY", "NATS_CREDS", "NATS_CA", "NATS_CERT", "NATS_KEY"] {
        replica.envs(env::var(name).and_then(|file| std::path::absolute(file).ok()).map(|file| (name, file)));
    }
    let error = replica.exec();
    Err(Error::system(format!("cannot start {}: {error}", command.display())))
}

/// What the manifest asks for now. The fingerprint changes with anything that a program reads when it starts.
pub(crate) fn fleet(manifest: &Path) -> Result<ProgramSet> {
    let project = Project::load(manifest)?;
    project.init_keys()?;
    project.reconcile_lockfile(true, false)?;
    let system = &project.system;
    let roles = [(LEADER, system.leader_replicas)]
        .into_iter()
        .chain(system.agents.iter().map(|(name, agent)| (name.as_str(), agent.replicas)));
    let mut programs = Vec::new();
    for (name, replicas) in roles {
        let label = |number: u32| if replicas == 1 { name.to_owned() } else { format!("{name}.{number}") };
        // An agent that cannot start must not stop the others. It fails to spawn, and the supervisor says so.
        let unstartable = || Program {
            label: String::new(),
            command: binary(&project, name).into(),
            args: Vec::new(),
            env: Vec::new(),
            hidden: Vec::new(),
        };
        let program = program(&project, name).unwrap_or_else(|_| unstartable());
        programs.extend((1..=replicas).map(|number| Program { label: label(number), ..program.clone() }));
    }
    let contracts = walkdir::WalkDir::new(project.root.join("contracts")).sort_by_file_name().into_iter().flatten();
    let files =
        [manifest.to_owned(), project.identities_file()].into_iter().chain(contracts.map(|entry| entry.into_path()));
    let texts: String =
        files.map(|file| format!("{}\0{}\0", file.display(), read_text(&file).unwrap_or_default())).collect();
    // A worker reads its script once, as it starts.
    let scripts = system.agents.values().flat_map(|agent| match &agent.kind {
        Kind::Worker(words) => &words[..],
        _ => &[],
    });
    let scripts = scripts.map(|word| project.root.join(word)).filter(|file| file.is_file());
    let code = programs.iter().map(|program| program.command.clone()).chain(scripts);
    let built: Vec<_> = code.map(|file| file.metadata().and_then(|file| file.modified()).ok()).collect();
    Ok(ProgramSet { fingerprint: digest(format!("{texts}{programs:?}{built:?}").as_bytes()), programs })
}

fn binary<'a>(project: &'a Project, name: &str) -> &'a str {
    match project.system.agents.get(name).map(|agent| &agent.kind) {
        None => "muster-leader",
        Some(Kind::Binary(binary)) => binary,
        Some(_) => "muster-agent",
    }
}

/// How to start one replica of the leader or of an agent.
pub(crate) fn program(project: &Project, name: &str) -> Result<Program> {
    let (mut variables, args) = match project.system.agents.get(name) {
        Some(agent) if matches!(agent.kind, Kind::Binary(_)) => (env::expand_all(&agent.env)?, Vec::new()),
        Some(_) => (BTreeMap::new(), vec![name.to_owned()]),
        None => (BTreeMap::new(), Vec::new()),
    };
    // They cannot all listen on the one address of whoever starts them.
    variables.entry("MUSTER_HTTP_ADDR".to_owned()).or_default();
    variables.insert("MUSTER_MANIFEST".to_owned(), project.manifest.display().to_string());
    variables.insert("MUSTER_KEY_FILE".to_owned(), project.key_file(name).display().to_string());
    let command = find_program(&env::expand(binary(project, name))?, &project.root)?;
    Ok(Program {
        label: name.to_owned(),
        command,
        args,
        env: variables.into_iter().collect(),
        hidden: project.secrets_hidden_from(name),
    })
}

/// Finds what would stop the agents and teams of a run from starting, while nothing is queued yet.
pub(super) fn check_programs(project: &Project, plan: &Plan) -> Result<()> {
    program(project, LEADER)?;
    for (name, team) in &plan.teams {
        let ready = MeteredModel::require(&project.system, &team.model).and_then(|_| env::expand(&team.instructions));
        ready.map_err(|error| error.within(format_args!("team `{name}` cannot run")))?;
    }
    for (name, agent) in plan
        .agents
        .keys()
        .filter_map(|name| Some((name, project.system.agents.get(name)?)))
        .filter(|(_, agent)| agent.replicas > 0)
    {
        let checked =
            program(project, name).and_then(|_| env::expand_value(&agent.config)).and_then(|_| match &agent.kind {
                Kind::Exec { command, .. } | Kind::Worker(command) => {
                    UserCommand::new(project, command, &agent.env).map(drop)
                }
                Kind::Model(spec) => ModelAgent::new(project, name, spec).map(drop),
                Kind::Binary(_) => {
                    agent.model.iter().try_for_each(|model| MeteredModel::new(&project.system, model).map(drop))
                }
            });
        checked.map_err(|error| error.within(format_args!("agent `{name}` cannot start")))?;
    }
    Ok(())
}

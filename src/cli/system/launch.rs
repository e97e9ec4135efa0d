//! Works out from the manifest which programs a local system runs, and how each of them is started.

use std::collections::BTreeMap;
use std::path::Path;

use crate::agent::ModelAgent;
use crate::cli::globals::load_env_file;
use crate::error::Result;
use crate::local::{Program, ProgramSet, find_program};
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, env, read_text};
use crate::model::MeteredModel;
use crate::protocol::{LEADER, digest};
use crate::spec::{Agent, Kind, Plan};

/// Reads the manifest, and returns the programs that it asks for now.
pub(crate) fn load_program_set(manifest: &Path) -> Result<ProgramSet> {
    load_env_file(manifest)?;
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
        // An agent that cannot start must not stop the others. So it gets a bare command, and the supervisor reports
        // the failure when it tries to spawn that. The command may start after all, so it must not inherit secrets.
        let unstartable = || Program {
            label: String::new(),
            command: binary_name(&project, name).into(),
            args: Vec::new(),
            env: variables_from_env_file(&project, name).into_iter().collect(),
            hidden: project.secrets_hidden_from(name),
        };
        let program = replica_program(&project, name).unwrap_or_else(|_| unstartable());
        programs.extend((1..=replicas).map(|number| Program { label: label(number), ..program.clone() }));
    }
    Ok(ProgramSet { fingerprint: fingerprint(&project, manifest, &programs), programs })
}

/// Returns a digest of what the programs read as they start: the manifest, the public keys, the contracts, their
/// arguments and environment, and the modification times of their code.
fn fingerprint(project: &Project, manifest: &Path, programs: &[Program]) -> String {
    let contracts = walkdir::WalkDir::new(project.root.join("contracts")).sort_by_file_name().into_iter().flatten();
    let files =
        [manifest.to_owned(), project.identities_file()].into_iter().chain(contracts.map(|entry| entry.into_path()));
    let texts: String =
        files.map(|file| format!("{}\0{}\0", file.display(), read_text(&file).unwrap_or_default())).collect();
    // A worker reads its script only as it starts, so an edit of the script needs a restart.
    let scripts = project.system.agents.values().flat_map(|agent| match &agent.kind {
        Kind::Worker(words) => &words[..],
        _ => &[],
    });
    let scripts = scripts.map(|word| project.root.join(word)).filter(|file| file.is_file());
    let code = programs.iter().map(|program| program.command.clone()).chain(scripts);
    let modified_times: Vec<_> = code.map(|file| file.metadata().and_then(|file| file.modified()).ok()).collect();
    digest(format!("{texts}{programs:?}{modified_times:?}").as_bytes())
}

fn binary_name<'a>(project: &'a Project, name: &str) -> &'a str {
    match project.system.agents.get(name).map(|agent| &agent.kind) {
        None => "muster-leader",
        Some(Kind::Binary(binary)) => binary,
        Some(_) => "muster-agent",
    }
}

/// The variables of `.env`, without the secrets of others.
fn variables_from_env_file(project: &Project, name: &str) -> BTreeMap<String, String> {
    let mut variables = env::fallbacks();
    for secret in project.secrets_hidden_from(name) {
        variables.remove(&secret);
    }
    variables
}

/// Returns how to start one replica of the leader or of an agent.
pub(crate) fn replica_program(project: &Project, name: &str) -> Result<Program> {
    let (own_variables, args) = match project.system.agents.get(name) {
        Some(agent) if matches!(agent.kind, Kind::Binary(_)) => (env::expand_all(&agent.env)?, Vec::new()),
        Some(_) => (BTreeMap::new(), vec![name.to_owned()]),
        None => (BTreeMap::new(), Vec::new()),
    };
    let mut variables = variables_from_env_file(project, name);
    // The replicas must not inherit this address, because they cannot all listen on it.
    variables.insert("MUSTER_HTTP_ADDR".to_owned(), String::new());
    variables.extend(own_variables);
    variables.insert("MUSTER_MANIFEST".to_owned(), project.manifest.display().to_string());
    variables.insert("MUSTER_KEY_FILE".to_owned(), project.key_file(name).display().to_string());
    let command = find_program(&env::expand(binary_name(project, name))?, &project.root)?;
    Ok(Program {
        label: name.to_owned(),
        command,
        args,
        env: variables.into_iter().collect(),
        hidden: project.secrets_hidden_from(name),
    })
}

/// Checks that the leader, and the agents and teams of a run, can start. A command calls it before it queues the run.
pub(super) fn check_programs(project: &Project, plan: &Plan) -> Result<()> {
    replica_program(project, LEADER)?;
    for (name, team) in &plan.teams {
        let ready = MeteredModel::require(&project.system, &team.model).and_then(|_| env::expand(&team.instructions));
        ready.map_err(|error| error.within(format_args!("team `{name}` cannot run")))?;
    }
    for name in plan.agents.keys() {
        let Some(agent) = project.system.agents.get(name) else { continue };
        if agent.replicas == 0 {
            continue;
        }
        check_agent(project, name, agent).map_err(|error| error.within(format_args!("agent `{name}` cannot start")))?;
    }
    Ok(())
}

fn check_agent(project: &Project, name: &str, agent: &Agent) -> Result<()> {
    replica_program(project, name)?;
    env::expand_value(&agent.config)?;
    match &agent.kind {
        Kind::Exec { command, .. } | Kind::Worker(command) => UserCommand::new(project, command, &agent.env).map(drop),
        Kind::Model(spec) => ModelAgent::new(project, name, spec).map(drop),
        Kind::Binary(_) => agent.model.iter().try_for_each(|model| MeteredModel::new(&project.system, model).map(drop)),
    }
}

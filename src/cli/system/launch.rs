//! Works out from the manifest which programs a local system runs, and how each of them is started.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use super::fingerprint::fingerprints;
use super::sources::SourceFinder;
use crate::agent::ModelAgent;
use crate::cli::globals::load_env_file;
use crate::error::Result;
use crate::local::{Program, ProgramSet, find_program};
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, env};
use crate::model::MeteredModel;
use crate::protocol::LEADER;
use crate::spec::{Agent, Kind, Plan};
use crate::sync::lock;

/// Reads a project for its supervisor, again and again.
pub(crate) struct ProjectReader {
    manifest: PathBuf,
    /// The agent of `muster dev --debug`, which gets a single replica.
    debugged: Option<String>,
    finder: Mutex<SourceFinder>,
}

impl ProjectReader {
    pub fn new(manifest: PathBuf, debugged: Option<String>) -> Self {
        Self { manifest, debugged, finder: Mutex::default() }
    }

    pub fn read(&self) -> Result<ProgramSet> {
        load_env_file(&self.manifest)?;
        let project = Project::load(&self.manifest)?;
        project.init_keys()?;
        project.reconcile_lockfile(true, false)?;
        let fingerprints = fingerprints(&project, &mut lock(&self.finder));
        let system = &project.system;
        let agents = system.agents.iter().map(|(name, agent)| (name.as_str(), agent.replicas));
        let mut programs = Vec::new();
        for (name, replicas) in [(LEADER, system.leader_replicas)].into_iter().chain(agents) {
            let replicas = if self.debugged.as_deref() == Some(name) { 1 } else { replicas };
            let label = |number: u32| if replicas == 1 { name.to_owned() } else { format!("{name}.{number}") };
            let mut program = replica_program(&project, name).unwrap_or_else(|_| bare_program(&project, name));
            let built_at = program.command.metadata().and_then(|file| file.modified()).ok();
            program.fingerprint = format!("{} {built_at:?}", fingerprints.by_name[name]);
            programs.extend((1..=replicas).map(|number| Program { label: label(number), ..program.clone() }));
        }
        Ok(ProgramSet { programs, fingerprint: fingerprints.project })
    }
}

/// An agent that cannot start must not stop the others. So it gets a bare command, and the supervisor reports the
/// failure when it tries to spawn that. The command may start after all, so it must not inherit secrets.
fn bare_program(project: &Project, name: &str) -> Program {
    Program {
        command: binary_name(project, name).into(),
        env: variables_from_env_file(project, name).into_iter().collect(),
        hidden: project.secrets_hidden_from(name),
        ..Program::default()
    }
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
        fingerprint: String::new(),
        // Only Muster's own host is known to say when it is ready, and to wait by itself for the broker.
        waits_for_edit: project.system.agents.get(name).is_some_and(|agent| !matches!(agent.kind, Kind::Binary(_))),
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

//! Digests of what each program reads as it starts. A program is restarted when its digest changes.
//!
//! Keys are left out, because replicas load them again by themselves. A key of the manifest that is not named here
//! restarts every program that might read it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::sources::{LongCommand, SourceFinder};
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, env, read_text};
use crate::protocol::{LEADER, digest};
use crate::spec::{Agent, Kind, McpServer, System};

/// The tables of which an agent reads only a part, or nothing.
const NOT_FOR_EVERY_AGENT: [&str; 9] =
    ["agents", "workflows", "teams", "models", "mcp", "schedules", "notify", "leader", "broker"];
/// The keys of an agent's table that the leader does not read.
const NOT_FOR_THE_LEADER: [&str; 15] = [
    "binary",
    "exec",
    "worker",
    "stdout",
    "model",
    "instructions",
    "on_message",
    "tools",
    "max_turns",
    "max_repairs",
    "config",
    "env",
    "secrets",
    "replicas",
    "concurrency",
];

pub(super) struct Fingerprints {
    /// Covers what a client reads: the manifest, `.env`, the contracts and the public keys.
    pub project: String,
    /// For the leader, and for each agent.
    pub by_name: BTreeMap<String, String>,
}

pub(super) fn fingerprints(project: &Project, finder: &mut SourceFinder) -> Fingerprints {
    let contracts = walkdir::WalkDir::new(project.root.join("contracts")).sort_by_file_name().into_iter().flatten();
    let contracts = contracts.map(|entry| entry.into_path()).filter(|file| !is_editors_file(file));
    let contracts: String =
        contracts.map(|file| format!("{}\0{}\0", file.display(), read_text(&file).unwrap_or_default())).collect();

    let mut texts = BTreeMap::from([(LEADER.to_owned(), read_by_leader(project).to_string())]);
    let mut commands = Vec::new();
    for (name, agent) in &project.system.agents {
        let mut text = read_by_agent(project, name, agent).to_string();
        for (words, variables) in commands_of(&project.system, agent) {
            let command = describe_command(project, words, variables);
            text += &format!("{:?}{:?}", command.program, command.venv);
            // An `exec` command reads its code again for each task.
            if !matches!(agent.kind, Kind::Exec { .. }) {
                commands.push((name, command));
            }
        }
        texts.insert(name.clone(), text);
    }
    let sources = finder.find(&project.root, &commands.iter().map(|(_, command)| command).collect::<Vec<_>>());
    for ((name, _), sources) in commands.iter().zip(sources) {
        texts.entry((*name).clone()).or_default().push_str(&format!("{sources:?}"));
    }

    let with_contracts = |text: String| digest((text + &contracts).as_bytes());
    let keys = read_text(&project.identities_file()).unwrap_or_default();
    Fingerprints {
        project: with_contracts(format!("{}{:?}{keys}", project.written, env::fallbacks())),
        by_name: texts.into_iter().map(|(name, text)| (name, with_contracts(text))).collect(),
    }
}

/// Whether this is a swap file or a backup.
fn is_editors_file(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '#']) || name.ends_with('~')
}

fn read_by_leader(project: &Project) -> Value {
    let system = &project.system;
    let mut agents = Vec::new();
    let mut models: Vec<_> = system.teams.values().map(|team| &team.model).collect();
    for (name, agent) in &system.agents {
        let table = &project.written["agents"][name];
        // The leader computes an agent's version from its table only if there is no replica to ask.
        if agent.replicas == 0 {
            agents.push(json!([name, table]));
            models.extend(&agent.model);
        } else {
            agents.push(json!([name, without(table, &NOT_FOR_THE_LEADER), agent.history]));
        }
    }
    let models: Vec<_> = models.into_iter().map(|model| model_tables(project, model)).collect();
    json!([without(&project.written, &["agents", "models", "mcp"]), agents, models])
}

fn read_by_agent(project: &Project, name: &str, agent: &Agent) -> Value {
    let Project { system, written, .. } = project;
    let interface = |target: &String| {
        let tables = ["agents", "workflows", "teams"].map(|kind| &written[kind][target]);
        json!(tables.map(|table| [&table["description"], &table["accepts"], &table["produces"]]))
    };
    let talks_to_it = |sender: &&String| system.audience(sender).any(|listener| listener == name);
    json!({
        "shared": without(written, &NOT_FOR_EVERY_AGENT),
        "own": without(&written["agents"][name], &["replicas"]),
        "models": agent.model.as_ref().map(|model| model_tables(project, model)),
        "servers": servers_of(system, agent).map(|(server, _)| &written["mcp"][server]).collect::<Vec<_>>(),
        "callees": agent.calls.iter().chain(&agent.message_policy.may_start).map(interface).collect::<Vec<_>>(),
        "audience": system.audience(name).collect::<Vec<_>>(),
        "senders": system.agents.keys().filter(talks_to_it).collect::<Vec<_>>(),
    })
}

/// The table of a model, and those of its fallbacks.
fn model_tables(project: &Project, model: &str) -> Value {
    let models = project.system.with_fallbacks(model).into_iter();
    models.map(|(name, _)| project.written["models"][name].clone()).collect()
}

fn without(table: &Value, keys: &[&str]) -> Value {
    let mut table = table.as_object().cloned().unwrap_or_default();
    table.retain(|key, _| !keys.contains(&key.as_str()));
    table.into()
}

fn servers_of<'a>(system: &'a System, agent: &'a Agent) -> impl Iterator<Item = (&'a String, &'a McpServer)> {
    system.mcp.iter().filter(|(name, _)| matches!(&agent.kind, Kind::Model(spec) if !spec.allowed(name).is_empty()))
}

/// The commands that an agent's host starts, each with its `env` table.
fn commands_of<'a>(system: &'a System, agent: &'a Agent) -> Vec<(&'a Vec<String>, &'a BTreeMap<String, String>)> {
    match &agent.kind {
        Kind::Exec { command, .. } | Kind::Worker(command) => vec![(command, &agent.env)],
        _ => servers_of(system, agent).map(|(_, server)| (&server.command, &server.env)).collect(),
    }
}

/// A command that cannot be run has no sources. Its description changes once it can, so its agent starts then.
fn describe_command(project: &Project, words: &[String], variables: &BTreeMap<String, String>) -> LongCommand {
    let Ok(command) = UserCommand::new(project, words, variables) else { return LongCommand::default() };
    let command = command.build().into_std();
    let variable = |name: &str| match command.get_envs().find(|(key, _)| *key == name) {
        Some((_, value)) => value.map(OsString::from),
        None => env::var(name).map(OsString::from),
    };
    LongCommand {
        program: Some(command.get_program().into()),
        arguments: command.get_args().map(|word| word.to_string_lossy().into_owned()).collect(),
        python_path: variable("PYTHONPATH").iter().flat_map(std::env::split_paths).collect(),
        venv: variable("VIRTUAL_ENV").map(PathBuf::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANIFEST: &str = "name = 's'
        limits.items = 10
        models.first = { provider = 'openai', model = 'one', fallback = 'spare' }
        models.spare = { provider = 'openai', model = 'two' }
        models.lead = { provider = 'openai', model = 'three' }
        mcp.kit.command = ['cat', 'kit']
        agents.bot = { model = 'first', instructions = 'Be brief.', tools = ['kit.*'], calls = ['count'] }
        agents.count = { exec = ['wc'], description = 'Counts.', config = { n = 1 }, timeout = '1m', replicas = 2 }
        agents.py = { worker = ['cat'], talks_to = [] }
        teams.all = { mode = 'route', model = 'lead', members = ['py'] }
        workflows.w.steps = [{ id = 'step', agent = 'py' }]";

    #[test]
    fn an_edit_of_the_manifest_concerns_only_those_who_read_it() {
        let root = tempfile::tempdir().unwrap();
        let of = |text: &str| {
            std::fs::write(root.path().join("muster.toml"), text).unwrap();
            fingerprints(&Project::find(Some(root.path())).unwrap(), &mut SourceFinder::default()).by_name
        };
        let before = of(MANIFEST);
        for (old, new, expected) in [
            ("'s'", "'s' # a comment", ""),
            ("replicas = 2", "replicas = 3", ""),
            ("items = 10", "items = 20", "bot count leader py"),
            ("brief", "kind", "bot"),
            ("'two'", "'other'", "bot"),
            ("'kit']", "'other']", "bot"),
            ("n = 1", "n = 2", "count"),
            ("'1m'", "'2m'", "count leader"),
            ("Counts", "Adds", "bot count leader"),
            ("talks_to = []", "talks_to = ['bot']", "bot leader py"),
            ("'three'", "'other'", "leader"),
            ("'step'", "'other'", "leader"),
            ("agents.py", "agents.new.exec = ['cat']\nagents.py", "leader new"),
        ] {
            let mut after = of(&MANIFEST.replace(old, new));
            after.retain(|name, fingerprint| before.get(name) != Some(fingerprint));
            assert_eq!(after.into_keys().collect::<Vec<_>>().join(" "), expected, "{new}");
        }
    }
}

//! Reads a manifest that may have been written for a later release, as an agent or a client must.
//!
//! The tables that the reader uses are checked by the usual rules. Of the other tables it takes only an outline: their
//! names, their contracts, and who may talk to whom. So the reader never acts on a definition that it has only partly
//! understood.

use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::Value;

use super::agents::Agent;
use super::document::Document;
use super::shared_keys::resolve_interface;
use super::tables::{self, Manifest};
use super::untyped::{entries, strings};
use crate::contract::Catalog;
use crate::error::Result;
use crate::protocol::LEADER;
use crate::spec::{DefinitionError, Graph, Interface, Limits, MessageLimits, Step, System, Workflow, check_name};

/// Reads the manifest for the agent named `agent`, or for a client if that is `None`. The only warnings in the result
/// are about settings that this reader ignores.
pub(super) fn parse(document: &Document, catalog: Catalog, agent: Option<&str>) -> Result<System> {
    // The whole manifest is tried first, because a client that understands the workflows can refuse an input that their
    // first steps would refuse.
    if let Ok(system) = tables::parse(document, catalog.clone()) {
        return Ok(System { warnings: Vec::new(), ..system });
    }
    let written = document.as_written()?;
    let own = agent.and_then(|name| written.get("agents")?.get(name));
    let first_model = own.and_then(|own| own["model"].as_str());
    let models = std::iter::successors(first_model, |name| written["models"][*name]["fallback"].as_str());
    // The limit ends a circle of fallbacks, which the check then refuses.
    let models: Vec<&str> = models.take(entries(&written, "models").count()).collect();
    let uses_server = |name: &str| {
        let mut tools = own.into_iter().flat_map(|own| strings(own, "tools"));
        tools.any(|tool| tool.split_once('.').is_some_and(|(server, _)| server == name))
    };
    let manifest: Manifest = document.parse_part(&|path| match *path {
        ["name" | "venv" | "limits" | "messages" | "agents" | "models" | "mcp"] => true,
        [table @ ("limits" | "messages"), key, ..] => is_setting(table, key),
        ["agents", name, ..] => agent == Some(name),
        ["models", name, ..] => models.contains(&name),
        ["mcp", name, ..] => uses_server(name),
        _ => false,
    })?;
    let system = manifest.into_system(catalog).and_then(|system| check_with_outlines(system, &written));
    let mut system = system.map_err(|error| document.locate(error))?;
    for table in ["limits", "messages"] {
        let unknown = entries(&written, table).filter(|(key, _)| !is_setting(table, key));
        system.warnings.extend(unknown.map(|(key, _)| {
            format!("`{table}.{key}` is ignored, since this program does not know it; correct it, or upgrade")
        }));
    }
    Ok(system)
}

/// Checks the reader's own tables against the names and contracts of the others. The others' `talks_to` and steps are
/// added only after the check, so that an error in them cannot stop this reader.
fn check_with_outlines(mut system: System, written: &Value) -> Result<System, DefinitionError> {
    let mut others = Vec::new();
    for kind in ["agents", "workflows", "teams"] {
        for (name, table) in entries(written, kind) {
            if system.interfaces.contains_key(name) || check_name("a target", name).is_err() {
                continue;
            }
            system.interfaces.insert(name.clone(), outline_interface(&system.catalog, table));
            if kind == "agents" {
                system.agents.insert(name.clone(), Agent::placeholder(name)?);
            }
            others.push((name, table));
        }
    }
    system.check()?;
    for (name, table) in others {
        if let Some(agent) = system.agents.get_mut(name) {
            agent.message_policy.talks_to = strings(table, "talks_to").map(str::to_owned).collect();
        } else {
            system.workflows.insert(name.clone(), outline_steps(name, table));
        }
    }
    Ok(system)
}

/// Resolves the contracts of another table. A contract that cannot be resolved is left out, and the leader checks it.
fn outline_interface(catalog: &Catalog, table: &Value) -> Interface {
    let accepts: Vec<String> = strings(table, "accepts").map(str::to_owned).collect();
    let input = resolve_interface(catalog, "", &accepts, None).unwrap_or_default();
    let output = resolve_interface(catalog, "", &[], table.get("produces").and_then(Value::as_str)).unwrap_or_default();
    Interface { produces: output.produces, ..input }
}

/// Builds a workflow that has only the ids of the steps, because a retry names a step by its id. Each step calls the
/// leader, which has no contract, so a dry run of this workflow refuses no input.
fn outline_steps(name: &str, table: &Value) -> Workflow {
    let step = |id: &str| Step { id: id.to_owned(), agent: LEADER.to_owned(), ..Step::default() };
    let steps = table.get("steps").and_then(Value::as_array).into_iter().flatten();
    let steps = steps.filter_map(|step| step.get("id")?.as_str()).map(step).collect();
    let workflow = Workflow { steps, ..Workflow::default() };
    match Graph::check(&workflow) {
        Ok(()) => workflow,
        Err(_) => Workflow { steps: vec![step(name)], ..Workflow::default() },
    }
}

/// Whether this release knows `key` in `table`, which is `limits` or `messages`.
fn is_setting(table: &str, key: &str) -> bool {
    if table == "limits" { has_field::<Limits>(key) } else { has_field::<MessageLimits>(key) }
}

/// Whether `T` has a field named `key`. This tries to deserialize that one field, so that no second list of the fields
/// has to be kept.
fn has_field<T: DeserializeOwned>(key: &str) -> bool {
    !matches!(T::deserialize(MapDeserializer::new([(key, ())].into_iter())), Err(FieldError::Unknown))
}

/// The error of the trial in [`has_field`], which tells an unknown field from every other failure.
#[derive(Debug, thiserror::Error)]
enum FieldError {
    #[error("there is no such field")]
    Unknown,
    #[error("the field takes another value")]
    Invalid,
}

impl serde::de::Error for FieldError {
    fn custom<T: std::fmt::Display>(_: T) -> Self {
        Self::Invalid
    }

    fn unknown_field(_: &str, _: &'static [&'static str]) -> Self {
        Self::Unknown
    }
}

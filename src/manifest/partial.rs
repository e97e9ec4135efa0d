//! Reading a manifest that may have been written for a later release, as an agent or a client does.
//!
//! The reader's own tables are held to the usual rules. Of the others it takes an outline: their names, their
//! contracts, and who may talk to whom. It never acts on half of a definition.

use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::Value;

use super::agents::Agent;
use super::document::Document;
use super::tables::{Manifest, ports};
use crate::contract::Catalog;
use crate::error::Result;
use crate::protocol::LEADER;
use crate::spec::{DefinitionError, Graph, Limits, MessageLimits, Ports, Step, System, Workflow, check_name};

/// The system's warnings are only those about settings that this reader ignores.
pub(super) fn parse(document: &Document, catalog: Catalog, agent: Option<&str>) -> Result<System> {
    // Whoever understands every workflow can also refuse an input that its first steps would refuse.
    if let Ok(system) = super::parse(document, catalog.clone()) {
        return Ok(System { warnings: Vec::new(), ..system });
    }
    let written = document.as_written()?;
    let own = agent.and_then(|name| written.get("agents")?.get(name));
    let uses_model = |name: &str| own.is_some_and(|own| strings(own, "model").any(|model| model == name));
    let uses_server = |name: &str| {
        let mut tools = own.into_iter().flat_map(|own| strings(own, "tools"));
        tools.any(|tool| tool.split_once('.').is_some_and(|(server, _)| server == name))
    };
    let manifest: Manifest = document.parse_part(&|path| match *path {
        ["name" | "limits" | "messages" | "agents" | "models" | "mcp"] => true,
        [table @ ("limits" | "messages"), key, ..] => is_setting(table, key),
        ["agents", name, ..] => agent == Some(name),
        ["models", name, ..] => uses_model(name),
        ["mcp", name, ..] => uses_server(name),
        _ => false,
    })?;
    let system = manifest.into_system(catalog).and_then(|system| check_with_outlines(system, &written));
    let mut system = system.map_err(|problem| document.locate(problem))?;
    for table in ["limits", "messages"] {
        let unknown = entries(&written, table).filter(|(key, _)| !is_setting(table, key));
        system.warnings.extend(unknown.map(|(key, _)| {
            format!("`{table}.{key}` is ignored, since this program does not know it; correct it, or upgrade")
        }));
    }
    Ok(system)
}

/// The reader's own table is checked against the names of the others. What they say is added only after that.
fn check_with_outlines(mut system: System, written: &Value) -> Result<System, DefinitionError> {
    let mut others = Vec::new();
    for kind in ["agents", "workflows", "teams"] {
        for (name, table) in entries(written, kind) {
            if system.ports.contains_key(name) || check_name("a target", name).is_err() {
                continue;
            }
            system.ports.insert(name.clone(), outline_ports(&system.catalog, table));
            if kind == "agents" {
                system.agents.insert(name.clone(), Agent::unread(name)?);
            }
            others.push((name, table));
        }
    }
    system.check()?;
    for (name, table) in others {
        match system.agents.get_mut(name) {
            Some(agent) => agent.message_policy.talks_to = strings(table, "talks_to").map(str::to_owned).collect(),
            None => _ = system.workflows.insert(name.clone(), outline_steps(name, table)),
        }
    }
    Ok(system)
}

/// A contract that cannot be read is left for the leader to check.
fn outline_ports(catalog: &Catalog, table: &Value) -> Ports {
    let accepts: Vec<String> = strings(table, "accepts").map(str::to_owned).collect();
    let input = ports(catalog, "", &accepts, None).unwrap_or_default();
    let output = ports(catalog, "", &[], table.get("produces").and_then(Value::as_str)).unwrap_or_default();
    Ports { produces: output.produces, ..input }
}

/// The ids of the steps, which a retry names. Only the leader knows what each does, so a dry run refuses nothing.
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

pub(super) fn entries<'a>(value: &'a Value, key: &str) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
    value.get(key).and_then(Value::as_object).into_iter().flatten()
}

/// One string, or those in a list.
pub(super) fn strings<'a>(value: &'a Value, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let items = match value.get(key) {
        Some(Value::Array(items)) => items.as_slice(),
        Some(one) => std::slice::from_ref(one),
        None => &[],
    };
    items.iter().filter_map(Value::as_str)
}

fn is_setting(table: &str, key: &str) -> bool {
    if table == "limits" { has_field::<Limits>(key) } else { has_field::<MessageLimits>(key) }
}

/// Asks the type itself, so that no second list of its fields has to be kept.
fn has_field<T: DeserializeOwned>(key: &str) -> bool {
    !matches!(T::deserialize(MapDeserializer::new([(key, ())].into_iter())), Err(FieldError::Unknown))
}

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

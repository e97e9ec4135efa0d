//! What an agent reads and checks before it takes work: its manifest, its version and its types.

use std::io::Write;
use std::path::Path;

use serde_json::Value;

use crate::contract::{Contract, Schema, diff};
use crate::error::{Error, Result};
use crate::manifest::{Project, Reader, env};
use crate::spec::{System, check_version};
use crate::text::{clip, printable};

/// Some model servers refuse a tool whose description has more than 1,024 characters.
const MAX_DESCRIPTION_CHARS: usize = 1000;

/// The version that a replica records in its results: the manifest's `version`, else the one in the agent's code, else
/// a digest of the agent's definition.
pub(crate) fn version_of(system: &System, name: &str, in_code: Option<&str>) -> Result<String> {
    let in_manifest = system.agent(name)?.version.as_deref().map(env::expand).transpose()?;
    if let Some(version) = in_manifest.filter(|version| !version.is_empty()).or(in_code.map(str::to_owned)) {
        check_version(&version).map_err(|invalid| invalid.error)?;
        return Ok(version);
    }
    // An unset variable is no error here, because the code that needs its value reports it.
    let expand = |text: &str| Some(env::expand(text).unwrap_or_else(|_| text.to_owned()));
    Ok(system.agent_digest(name, expand).expect("the agent is in the system"))
}

/// The description that a replica announces: the one in the agent's code, unless the manifest has one.
pub(crate) fn description_of(system: &System, name: &str, in_code: Option<&str>) -> Option<String> {
    let is_in_manifest = system.interfaces.get(name).is_some_and(|interface| !interface.description.is_empty());
    let in_code = in_code.map(str::trim).filter(|text| !text.is_empty() && !is_in_manifest)?;
    Some(clip(in_code, MAX_DESCRIPTION_CHARS))
}

/// Loads the project for one agent. The manifest's warnings go straight to standard error, since logging is not set up
/// yet.
pub(crate) fn find_project(manifest: Option<&Path>, name: &str) -> Result<Project> {
    let project = Project::find_for(Reader::Agent(name), manifest)?;
    for warning in &project.system.warnings {
        let _ = writeln!(std::io::stderr(), "warning: {}", printable(warning));
    }
    Ok(project)
}

/// Checks the JSON Schemas of a handler's input and output types against the agent's contracts.
///
/// A disagreement would otherwise go unnoticed: serde silently fills in a default for a field that a payload lacks, and
/// drops a field that the type lacks.
pub(crate) fn check_types(system: &System, name: &str, input: Value, output: Value) -> Result<()> {
    let interface = system.target(name)?;
    for contract in interface.accepts.handler_versions(&system.catalog) {
        check_type(name, diff::Side::Input, &input, contract)?;
    }
    if let Some(contract) = &interface.produces {
        check_type(name, diff::Side::Output, &output, contract)?;
    }
    Ok(())
}

fn check_type(name: &str, side: diff::Side, schema: &Value, contract: &Contract) -> Result<()> {
    let schema = Schema::compile(schema.clone()).map_err(Error::usage)?;
    let disagreements = diff::disagreements(&schema, &contract.schema, side);
    if disagreements.is_empty() {
        return Ok(());
    }
    let (which, flag) = if matches!(side, diff::Side::Input) { ("input", "accepts") } else { ("output", "produces") };
    let cause =
        format!("the {which} type of `{name}` disagrees with {}:\n  {}", contract.id, disagreements.join("\n  "));
    Err(Error::usage(cause).help(format!(
        "change the type, add a migration, or start this program with `--contract {flag}` and save that as a new version"
    )))
}

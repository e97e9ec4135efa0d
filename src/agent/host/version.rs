//! The version that a replica records in its results.

use crate::error::Result;
use crate::manifest::env;
use crate::spec::{System, check_version};

/// The manifest's `version`, else the one in the agent's code, else a digest of its definition.
pub(crate) fn version_of(system: &System, name: &str, in_code: Option<&str>) -> Result<String> {
    let in_manifest = system.agent(name)?.version.as_deref().map(env::expand).transpose()?;
    if let Some(given) = in_manifest.filter(|given| !given.is_empty()).or(in_code.map(str::to_owned)) {
        return check_version(&given).map(|()| given).map_err(|problem| problem.error);
    }
    // A variable that is not set is reported by whatever uses it.
    let expand = |text: &str| Some(env::expand(text).unwrap_or_else(|_| text.to_owned()));
    Ok(system.agent_digest(name, expand).expect("the agent is in the system"))
}

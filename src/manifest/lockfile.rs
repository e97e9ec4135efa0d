//! `contracts.lock`, which records the digest that each contract version had when it was first seen.
//!
//! A deployed process keeps the schema that it started with. If a version were edited in place, old and new processes
//! would disagree about what that version means.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::document::Document;
use super::files::{display_path, write_atomically};
use super::project::Project;
use crate::error::{Error, Result};
use crate::spec::audit::Finding;

const FORMAT: u32 = 1;
const HEADER: &str =
    "# Written by `muster check`, which uses it to notice a contract edited in place. Commit this file.\n";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Lockfile {
    format: u32,
    /// The digest of each contract version, by its id.
    #[serde(default)]
    contracts: BTreeMap<String, String>,
}

impl Project {
    /// Compares the contracts with the lockfile, and returns a finding for each version that was edited.
    ///
    /// With `accept_edits`, an edited version gets its new digest instead of a finding. With `record`, the lockfile is
    /// written if it has changed, which also adds the versions that are new.
    pub fn reconcile_lockfile(&self, record: bool, accept_edits: bool) -> Result<Vec<Finding>> {
        let file = self.root.join("contracts.lock");
        let before = if file.exists() {
            Document::read(&file)?.parse()?
        } else {
            Lockfile { format: FORMAT, contracts: BTreeMap::new() }
        };
        if before.format > FORMAT {
            return Err(Error::usage(format!("{} is from a later release", display_path(&file))).help("upgrade Muster"));
        }
        let mut after = before.clone();
        let mut edited = Vec::new();
        for contract in self.system.catalog.all() {
            let known = after.contracts.entry(contract.id.to_string()).or_insert_with(|| contract.digest.clone());
            if accept_edits {
                known.clone_from(&contract.digest);
            } else if *known != contract.digest {
                let message = format!(
                    "contracts/{}/{}.json was edited without a new version",
                    contract.id.name, contract.id.version
                );
                let remedy = "restore it and save the change as a new version; if it was never deployed, run `muster check --accept-edits`";
                edited.push(Finding::error(contract.id.to_string(), message, remedy));
            }
        }
        if record && after != before {
            let text = toml::to_string(&after).map_err(|error| Error::system(error.to_string()))?;
            if let Err(error) = write_atomically(&file, &format!("{HEADER}{text}"), 0o644) {
                tracing::warn!("cannot write {}: {error}", display_path(&file));
            }
        }
        Ok(edited)
    }
}

//! `contracts.lock`: the digest that each contract version had when it was first seen. A deployed process keeps
//! the version that it started with, so a version that changes would mean two things at once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::document::Document;
use super::identities::replace;
use super::{Project, shown};
use crate::error::{Error, Result};
use crate::spec::audit::Finding;

const FORMAT: u32 = 1;
const HEADER: &str =
    "# Written by `muster check`, which uses it to notice a contract edited in place. Commit this file.\n";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Lockfile {
    format: u32,
    #[serde(default)]
    contracts: BTreeMap<String, String>,
}

impl Project {
    /// Returns the versions that were edited. With `record`, it adds those that are new; with `accept_edits` as well,
    /// it takes the edited ones as they are now.
    pub fn reconcile_lockfile(&self, record: bool, accept_edits: bool) -> Result<Vec<Finding>> {
        let file = self.root.join("contracts.lock");
        let before = if file.exists() {
            Document::read(&file)?.parse()?
        } else {
            Lockfile { format: FORMAT, contracts: BTreeMap::new() }
        };
        if before.format > FORMAT {
            return Err(Error::usage(format!("{} is from a later release", shown(&file))).help("upgrade Muster"));
        }
        let (mut ledger, mut edited) = (before.clone(), Vec::new());
        for contract in self.system.catalog.all() {
            let known = ledger.contracts.entry(contract.id.to_string()).or_insert_with(|| contract.digest.clone());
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
        if record && ledger != before {
            let text = toml::to_string(&ledger).map_err(|error| Error::system(error.to_string()))?;
            if let Err(error) = replace(&file, &format!("{HEADER}{text}"), 0o644) {
                tracing::warn!("cannot write {}: {error}", shown(&file));
            }
        }
        Ok(edited)
    }

    /// What is certain to go wrong in the migration files.
    pub fn lint_migrations(&self) -> Vec<Finding> {
        let lint = |file: &super::MigrationFile| {
            let [from, to] = [file.from, file.to].map(|major| self.system.catalog.newest_of(&file.contract, major));
            let faults =
                from.zip(to).map(|(from, to)| file.migration.lint(&from.schema, &to.schema)).unwrap_or_default();
            let place = format!("contracts/{}/{}-to-{}.json", file.contract, file.from, file.to);
            faults.into_iter().map(move |fault| Finding::error(place.clone(), fault, "correct the migration's steps"))
        };
        self.migrations.iter().flat_map(lint).collect()
    }
}

//! Checks the migration files against the schemas that they convert between, for `muster check`.

use super::contracts::MigrationFile;
use super::project::Project;
use crate::spec::audit::Finding;

impl Project {
    /// Returns a finding for everything that is certain to go wrong in a migration file.
    pub fn lint_migrations(&self) -> Vec<Finding> {
        let catalog = &self.system.catalog;
        let mut findings = Vec::new();
        for MigrationFile { contract, from, to, migration } in &self.migrations {
            let Some(old) = catalog.newest_of(contract, *from) else { continue };
            let Some(new) = catalog.newest_of(contract, *to) else { continue };
            let place = format!("contracts/{contract}/{from}-to-{to}.json");
            for message in migration.lint(&old.schema, &new.schema) {
                findings.push(Finding::error(&place, message, "correct the migration's steps"));
            }
        }
        findings
    }
}

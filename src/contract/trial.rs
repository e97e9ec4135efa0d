//! Holds payloads of one version of a contract against another version, as a consumer of that one would.

use std::sync::Arc;

use super::accepted::AdmitError;
use super::{AcceptedVersions, Catalog, Contract};
use crate::protocol::{ContractId, Payload, Violation};

/// A consumer of a new version that exists only to say what it would refuse.
///
/// If migration files lead from the old major version to the new one, the consumer accepts both. Otherwise it knows
/// nothing but the new version, since one that knew the old version too would check old payloads against that.
pub(crate) struct Trial {
    catalog: Catalog,
    accepted: AcceptedVersions,
    new: ContractId,
    /// The names of the migrations that each payload goes through, in order.
    pub migrations: Vec<String>,
}

impl Trial {
    /// `old` and `new` take the places of the project's own versions with their ids.
    pub fn new(project: &Catalog, old: Contract, new: Contract) -> Self {
        let migrations = migrations_between(project, &old.id, &new.id).unwrap_or_default();
        let mut catalog = Catalog::default();
        let mut newest = Vec::new();
        if !migrations.is_empty() {
            let id = old.id.clone();
            catalog = project.clone();
            catalog.add(old);
            newest.extend(catalog.newest_of(&id.name, id.version.major).map(Arc::clone));
        }
        let id = new.id.clone();
        catalog.add(new);
        newest.extend(catalog.get(&id).map(Arc::clone));
        Self { accepted: AcceptedVersions::new(&catalog, &newest), catalog, new: id, migrations }
    }

    /// `sent` is a version of the old major. The payload must be loaded.
    pub fn check(&self, sent: &ContractId, payload: &Payload) -> Result<(), Violation> {
        let label = if self.migrations.is_empty() { &self.new } else { sent };
        match self.accepted.admit(&self.catalog, Some(label), payload) {
            Ok(_) => Ok(()),
            Err(AdmitError::Violation(violation)) => Err(violation),
            Err(AdmitError::Newer(unknown)) => Err(self.accepted.unaccepted(&unknown)),
        }
    }
}

/// Returns `None` if the migrations that start from `old` stop short of the major version of `new`, or skip it.
fn migrations_between(catalog: &Catalog, old: &ContractId, new: &ContractId) -> Option<Vec<String>> {
    let mut names = Vec::new();
    let mut current = old;
    while current.version.major < new.version.major {
        let to = catalog.migration_from(current)?.to;
        names.push(format!("{}/{}-to-{to}", current.name, current.version.major));
        current = &catalog.newest_of(&current.name, to)?.id;
    }
    (current.name == new.name && current.version.major == new.version.major).then_some(names)
}

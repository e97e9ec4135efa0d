//! The contract versions that a consumer accepts, and how an input is identified, checked and migrated to the newest.

use std::sync::Arc;

use super::{Catalog, Contract, Migration};
use crate::protocol::{ContractId, Mismatch, Payload, Received, Side, TaskError, Violation, code};

/// The contract versions that one agent or workflow accepts; with none, it takes any payload. The set is built once
/// from the catalog and never changes. Each input then goes through [`Self::admit`].
#[derive(Clone, Default)]
pub(crate) struct AcceptedVersions {
    /// Every known version of each accepted major, newest first.
    versions: Vec<Arc<Contract>>,
}

/// An input that fits its contract, with its migrations applied and its defaults filled in.
#[derive(Debug)]
pub(crate) struct Admitted {
    pub payload: Payload,
    /// The version that was sent.
    pub sent: Option<ContractId>,
    /// The version that it has now.
    pub contract: Option<ContractId>,
    /// The names of the migrations that were applied, in order.
    pub migrations: Vec<String>,
}

impl Admitted {
    /// What a result says about the input that it came from.
    pub fn received(&self, producer: Option<&str>) -> Option<Received> {
        let contract = self.sent.clone()?;
        Some(Received { contract, producer: producer.map(str::to_owned), migrations: self.migrations.clone() })
    }
}

/// Why an input was not admitted.
#[derive(Debug)]
pub(crate) enum AdmitError {
    Violation(Violation),
    /// The payload may be valid, but it has a version that only a newer deployment knows.
    Newer(ContractId),
}

impl From<Violation> for AdmitError {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<AdmitError> for TaskError {
    fn from(error: AdmitError) -> Self {
        match error {
            AdmitError::Violation(violation) => violation.into(),
            AdmitError::Newer(sent) => Self::retryable(
                code::NEWER_CONTRACT,
                format!("the input is {sent}, which this deployment does not know yet"),
            ),
        }
    }
}

impl AcceptedVersions {
    /// Accepts each of these, and every older version of the same major.
    pub fn new(catalog: &Catalog, newest: &[Arc<Contract>]) -> Self {
        let accepted =
            |known: &&Arc<Contract>| newest.iter().any(|top| same_major(&top.id, &known.id) && known.id <= top.id);
        Self { versions: catalog.all().rev().filter(accepted).cloned().collect() }
    }

    pub fn versions(&self) -> &[Arc<Contract>] {
        &self.versions
    }

    /// The newest version of each accepted major.
    pub fn majors(&self) -> impl Iterator<Item = &Arc<Contract>> {
        self.versions.chunk_by(|a, b| same_major(&a.id, &b.id)).map(|versions| &versions[0])
    }

    pub fn knows(&self, name: &str) -> bool {
        self.versions.iter().any(|contract| contract.id.name == name)
    }

    /// The newest known version of the same major, if that major is accepted.
    pub fn major_of(&self, id: &ContractId) -> Option<&Arc<Contract>> {
        self.versions.iter().find(|contract| same_major(&contract.id, id))
    }

    /// The versions that a handler can receive: the newest of each accepted major from which no migration leads
    /// further.
    pub fn handler_versions<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = &'a Arc<Contract>> {
        self.majors().filter(|contract| self.next_migration(catalog, &contract.id).is_none())
    }

    /// Finds the version of a payload that names none: the newest that it fits, trying `preferred` ones first. If it
    /// fits none, the error is the one with the fewest mismatches. Returns `None` if any payload is accepted.
    pub fn identify(
        &self,
        payload: &Payload,
        preferred: impl Fn(&ContractId) -> bool,
    ) -> Result<Option<&Arc<Contract>>, Violation> {
        let (first, rest): (Vec<_>, Vec<_>) = self.versions.iter().partition(|contract| preferred(&contract.id));
        let mut nearest: Option<Violation> = None;
        for contract in first.into_iter().chain(rest) {
            match contract.check(Side::Input, &payload.value()) {
                Ok(()) => return Ok(Some(contract)),
                Err(violation)
                    if nearest.as_ref().is_none_or(|best| violation.mismatches.len() < best.mismatches.len()) =>
                {
                    nearest = Some(violation);
                }
                Err(_) => {}
            }
        }
        match nearest {
            Some(violation) => Err(violation),
            None => Ok(None),
        }
    }

    /// Checks a payload against the version that it was sent as, migrates it and fills in defaults.
    pub fn admit(
        &self,
        catalog: &Catalog,
        label: Option<&ContractId>,
        payload: &Payload,
    ) -> Result<Admitted, AdmitError> {
        let mut admitted =
            Admitted { payload: payload.clone(), sent: None, contract: label.cloned(), migrations: Vec::new() };
        let label = label.filter(|label| self.knows(&label.name));
        let sent = match label {
            Some(label) => {
                self.check_as(label, payload)?;
                label
            }
            None => match self.identify(payload, |_| false)? {
                Some(contract) => &contract.id,
                None => return Ok(admitted),
            },
        };
        let mut current = self.major_of(sent).ok_or_else(|| self.unaccepted(sent))?;
        admitted.sent = Some(sent.clone());
        admitted.contract = Some(sent.clone());
        if current.schema.has_defaults() {
            let mut value = payload.to_value();
            current.schema.fill_defaults(&mut value);
            admitted.payload = Payload::new(value);
        }
        while let Some((migration, to)) = self.next_migration(catalog, &current.id) {
            let name = format!("{}/{}-to-{}", current.id.name, current.id.version.major, migration.to);
            let failed = |why| {
                let mismatch = Mismatch::new("$", format!("a payload that migration {name} can lift"), why);
                Violation::new(Side::Input, Some(&to.id), vec![mismatch])
            };
            let mut value = (migration.apply)(admitted.payload.to_value()).map_err(failed)?;
            to.schema.fill_defaults(&mut value);
            to.check(Side::Input, &value).map_err(|mut violation| {
                for mismatch in &mut violation.mismatches {
                    mismatch.actual = format!("{} after migration {name}", mismatch.actual);
                }
                violation
            })?;
            admitted.payload = Payload::new(value);
            admitted.migrations.push(name);
            admitted.contract = Some(to.id.clone());
            current = to;
        }
        Ok(admitted)
    }

    /// Checks a payload against the version that it names, or against the newest of that major if the version is
    /// unknown.
    fn check_as(&self, label: &ContractId, payload: &Payload) -> Result<(), AdmitError> {
        let newest = self.major_of(label).ok_or_else(|| self.unaccepted(label))?;
        let contract = self.versions.iter().find(|contract| contract.id == *label).unwrap_or(newest);
        match contract.check(Side::Input, &payload.value()) {
            Err(_) if *label > newest.id => Err(AdmitError::Newer(label.clone())),
            checked => Ok(checked?),
        }
    }

    /// The migration that starts from a version, with the contract of its result. Returns `None` if there is none, or
    /// if it leads beyond every accepted version.
    fn next_migration<'a>(
        &'a self,
        catalog: &'a Catalog,
        from: &ContractId,
    ) -> Option<(&'a Migration, &'a Arc<Contract>)> {
        let migration = catalog.migration_from(from)?;
        let mut later =
            self.majors().filter(|c| c.id.name == from.name && c.id.version.major >= migration.to).peekable();
        later.peek()?;
        let to = later
            .find(|c| c.id.version.major == migration.to)
            .or_else(|| catalog.newest_of(&from.name, migration.to))?;
        Some((migration, to))
    }

    /// The violation for a payload whose major version is not accepted.
    pub fn unaccepted(&self, label: &ContractId) -> Violation {
        let accepted: Vec<String> = self.majors().map(|c| format!("{}@{}", c.id.name, c.id.version.major)).collect();
        let mismatch = Mismatch::new("$", accepted.join(" or "), label.to_string());
        Violation::new(Side::Input, self.versions.first().map(|contract| &contract.id), vec![mismatch])
    }
}

fn same_major(a: &ContractId, b: &ContractId) -> bool {
    a.name == b.name && a.version.major == b.version.major
}

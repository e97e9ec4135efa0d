//! What a consumer takes: which version a payload is, whether it holds, and how it is lifted to the newest.

use std::sync::Arc;

use super::{Catalog, Contract};
use crate::protocol::{ContractId, Mismatch, Payload, Received, Side, TaskError, Violation, code};

/// The versions that one agent or workflow accepts. With none, it takes anything.
#[derive(Clone, Default)]
pub(crate) struct AcceptedVersions {
    /// Every known version of each accepted major, newest first.
    versions: Vec<Arc<Contract>>,
}

#[derive(Debug)]
pub(crate) struct Admitted {
    pub payload: Payload,
    /// The version that was sent.
    pub sent: Option<ContractId>,
    /// The version that it has now.
    pub contract: Option<ContractId>,
    pub migrations: Vec<String>,
}

impl Admitted {
    /// What a result says about the input that it came from.
    pub fn received(&self, producer: Option<&str>) -> Option<Received> {
        let (producer, migrations) = (producer.map(str::to_owned), self.migrations.clone());
        self.sent.clone().map(|contract| Received { contract, producer, migrations })
    }
}

#[derive(Debug)]
pub(crate) enum Rejection {
    Violation(Violation),
    /// The payload may well be right: it is of a version that only a newer deployment knows.
    Newer(ContractId),
}

impl From<Violation> for Rejection {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Rejection> for TaskError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Violation(violation) => violation.into(),
            Rejection::Newer(sent) => Self::retryable(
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

    /// The versions that a handler gets to see: those from which no migration leads on.
    pub fn shapes<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = &'a Arc<Contract>> {
        self.majors().filter(|contract| self.next(catalog, &contract.id).is_none())
    }

    /// Finds the version of a payload that names none: the newest that it fits, `preferred` ones first.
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
                Err(miss) if nearest.as_ref().is_none_or(|best| miss.mismatches.len() < best.mismatches.len()) => {
                    nearest = Some(miss);
                }
                Err(_) => {}
            }
        }
        nearest.map_or(Ok(None), Err)
    }

    /// Checks a payload against the version that it was sent as, migrates it and fills in defaults.
    pub fn admit(
        &self,
        catalog: &Catalog,
        label: Option<&ContractId>,
        payload: &Payload,
    ) -> Result<Admitted, Rejection> {
        let mut admitted =
            Admitted { payload: payload.clone(), sent: None, contract: label.cloned(), migrations: Vec::new() };
        let label = label.filter(|label| self.knows(&label.name));
        let sent = match label {
            Some(label) => self.check_as(label, payload).map(|()| label)?,
            None => match self.identify(payload, |_| false)? {
                Some(contract) => &contract.id,
                None => return Ok(admitted),
            },
        };
        let mut shape = self.major_of(sent).ok_or_else(|| self.unaccepted(sent))?;
        (admitted.sent, admitted.contract) = (Some(sent.clone()), Some(sent.clone()));
        if shape.schema.has_defaults() {
            let mut value = payload.to_value();
            shape.schema.fill_defaults(&mut value);
            admitted.payload = Payload::new(value);
        }
        while let Some((lift, to)) = self.next(catalog, &shape.id) {
            let name = format!("{}/{}-to-{}", shape.id.name, shape.id.version.major, lift.to);
            let failed = |why| {
                let mismatch = Mismatch::new("$", format!("a payload that migration {name} can lift"), why);
                Violation::new(Side::Input, Some(&to.id), vec![mismatch])
            };
            let mut value = (lift.apply)(admitted.payload.to_value()).map_err(failed)?;
            to.schema.fill_defaults(&mut value);
            to.check(Side::Input, &value).map_err(|mut violation| {
                violation.mismatches.iter_mut().for_each(|m| m.actual = format!("{} after migration {name}", m.actual));
                violation
            })?;
            admitted.payload = Payload::new(value);
            admitted.migrations.push(name);
            admitted.contract = Some(to.id.clone());
            shape = to;
        }
        Ok(admitted)
    }

    fn check_as(&self, label: &ContractId, payload: &Payload) -> Result<(), Rejection> {
        let newest = self.major_of(label).ok_or_else(|| self.unaccepted(label))?;
        let contract = self.versions.iter().find(|contract| contract.id == *label).unwrap_or(newest);
        match contract.check(Side::Input, &payload.value()) {
            Err(_) if *label > newest.id => Err(Rejection::Newer(label.clone())),
            checked => Ok(checked?),
        }
    }

    /// The migration that leads on from a version, unless it leads past everything that is accepted.
    fn next<'a>(
        &'a self,
        catalog: &'a Catalog,
        from: &ContractId,
    ) -> Option<(&'a super::Migration, &'a Arc<Contract>)> {
        let lift = catalog.lift(from)?;
        let mut later = self.majors().filter(|c| c.id.name == from.name && c.id.version.major >= lift.to).peekable();
        later.peek()?;
        let to = later.find(|c| c.id.version.major == lift.to).or_else(|| catalog.newest_of(&from.name, lift.to))?;
        Some((lift, to))
    }

    pub fn unaccepted(&self, label: &ContractId) -> Violation {
        let accepted: Vec<String> = self.majors().map(|c| format!("{}@{}", c.id.name, c.id.version.major)).collect();
        let mismatch = Mismatch::new("$", accepted.join(" or "), label.to_string());
        Violation::new(Side::Input, self.versions.first().map(|contract| &contract.id), vec![mismatch])
    }
}

fn same_major(a: &ContractId, b: &ContractId) -> bool {
    a.name == b.name && a.version.major == b.version.major
}

//! Loads a version of a contract that is named on the command line, by a reference or as a file.

use std::path::Path;

use semver::Version;

use crate::cli::globals::Globals;
use crate::contract::{Catalog, Contract, Reference, Schema};
use crate::error::{Error, Result};
use crate::manifest::read_schema;

pub(super) struct NamedVersion {
    /// What the user wrote.
    pub argument: String,
    /// `None` for a file.
    pub reference: Option<Reference>,
    pub schema: Schema,
    /// A file has a version only if that is its name.
    pub version: Option<Version>,
}

impl NamedVersion {
    /// `catalog` is that of the project, if that has been loaded. Two files can be compared without any project.
    pub fn load(globals: &Globals, catalog: &mut Option<Catalog>, argument: &str) -> Result<Self> {
        let file = Path::new(argument);
        let reference = argument.parse::<Reference>().ok().filter(|_| !file.exists());
        let (schema, version) = match &reference {
            Some(reference) => {
                let catalog = match catalog {
                    Some(catalog) => catalog,
                    None => catalog.insert(globals.project()?.system.catalog),
                };
                let contract = resolve(catalog, reference)?;
                (contract.schema.clone(), Some(contract.id.version.clone()))
            }
            None => (read_schema(file)?, file.file_stem().and_then(|stem| stem.to_str()?.parse().ok())),
        };
        Ok(Self { argument: argument.to_owned(), reference, schema, version })
    }
}

pub(super) fn resolve<'a>(catalog: &'a Catalog, reference: &Reference) -> Result<&'a Contract> {
    match catalog.resolve(reference) {
        Ok(contract) => Ok(contract),
        Err((cause, remedy)) => Err(Error::usage(cause).help(remedy)),
    }
}

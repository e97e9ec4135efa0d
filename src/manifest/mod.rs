//! Loads `muster.toml`, its contracts and its keys into checked definitions.

mod agents;
pub(crate) mod command;
mod contracts;
mod document;
pub(crate) mod env;
pub(crate) mod identities;
#[cfg(feature = "cli")]
mod lockfile;
mod partial;
#[cfg(feature = "cli")]
pub(crate) mod rotation;
mod tables;
mod teams;
#[cfg(test)]
mod tests;
mod typed;
mod variables;

use std::path::{Path, PathBuf};

pub(crate) use contracts::{read_json, read_schema};
pub(crate) use variables::Variables;

use crate::contract::{Catalog, DeclarativeMigration};
use crate::error::{Error, Result};
use crate::protocol::{LEADER, OPERATOR};
use crate::spec::System;
use document::Document;

const FILE: &str = "muster.toml";

/// A manifest and the folder that its paths are relative to.
pub(crate) struct Project {
    pub manifest: PathBuf,
    pub root: PathBuf,
    pub system: System,
    /// The declarative migrations, for `muster check` to look into.
    pub migrations: Vec<MigrationFile>,
    /// Whose commands this process runs.
    identity: String,
    /// The manifest with `${VAR}` left in place, and with the tables that `system` may lack.
    pub written: serde_json::Value,
}

/// Who reads a manifest. Agents and clients may be of an older release than the one that it was written for.
#[derive(Clone, Copy)]
pub(crate) enum Reader<'a> {
    /// The leader or a command, which must understand all of it.
    Strict,
    Agent(&'a str),
    Client,
}

pub(crate) struct MigrationFile {
    pub contract: String,
    pub from: u64,
    pub to: u64,
    pub migration: std::sync::Arc<DeclarativeMigration>,
}

impl Project {
    /// Loads the manifest at `path`, else at `MUSTER_MANIFEST`, else the one in the current folder or above.
    pub fn find(path: Option<&Path>) -> Result<Self> {
        Self::find_for(Reader::Strict, path)
    }

    /// Like [`Self::find`], but passes over whatever this reader neither understands nor needs.
    pub fn find_for(reader: Reader<'_>, path: Option<&Path>) -> Result<Self> {
        let named = path.map(Path::to_owned).or_else(|| env::var("MUSTER_MANIFEST").map(PathBuf::from));
        let here = std::env::current_dir()
            .map_err(|error| Error::system(format!("no current folder: {error}")).caused_by(error))?;
        match named.map(|path| here.join(path)) {
            Some(folder) if folder.is_dir() => Self::load_for(reader, &folder.join(FILE)),
            Some(file) => Self::load_for(reader, &file),
            None => match here.ancestors().map(|folder| folder.join(FILE)).find(|file| file.is_file()) {
                Some(file) => Self::load_for(reader, &file),
                None => Err(Error::usage(format!("there is no {FILE} in {} or above", here.display()))
                    .help("make a project with `muster init`, or name one with --manifest or MUSTER_MANIFEST")),
            },
        }
    }

    pub fn load(manifest: &Path) -> Result<Self> {
        Self::load_for(Reader::Strict, manifest)
    }

    fn load_for(reader: Reader<'_>, manifest: &Path) -> Result<Self> {
        let document = Document::read(manifest)?;
        let root = manifest.parent().unwrap_or(Path::new(".")).to_owned();
        let (catalog, migrations) = contracts::load(&root.join("contracts"))?;
        let (identity, system) = match reader {
            Reader::Strict => (LEADER, parse(&document, catalog)?),
            Reader::Agent(name) => (name, partial::parse(&document, catalog, Some(name))?),
            Reader::Client => (OPERATOR, partial::parse(&document, catalog, None)?),
        };
        let written = document.as_written()?;
        Ok(Self { system, manifest: manifest.to_owned(), root, migrations, identity: identity.to_owned(), written })
    }

    /// `NATS_URL`, else the address that this project's local broker has left.
    pub fn broker_url(&self) -> Result<String> {
        let local = || std::fs::read_to_string(self.root.join(".muster/broker.url")).ok();
        env::var("NATS_URL").or_else(local).map(|url| url.trim().to_owned()).ok_or_else(|| {
            Error::usage("there is no broker to connect to").help("set NATS_URL, or start `muster dev` in this project")
        })
    }
}

fn parse(document: &Document, catalog: Catalog) -> Result<System> {
    let checked = document.parse::<tables::Manifest>()?.into_system(catalog);
    checked.and_then(|system| system.check().map(|()| system)).map_err(|problem| document.locate(problem))
}

/// A system from the text of a manifest, for tests of the modules that do no I/O.
#[cfg(test)]
pub(crate) fn from_text(text: &str, catalog: Catalog) -> Result<System> {
    parse(&Document::new(FILE, text.to_owned()), catalog)
}

/// Reads a text file in any common encoding.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| {
        Error::usage(format!("cannot read {}: {error}", shown(path))).help("check the path and its permissions")
    })?;
    crate::text::decode(&bytes).map_err(|why| {
        Error::usage(format!("{} is not a text file that can be read: {}", shown(path), why.located()))
            .help(why.remedy())
    })
}

/// A path as the user would type it from the current folder.
pub(crate) fn shown(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).ok().filter(|rest| *rest != Path::new("")).unwrap_or(path).display().to_string()
}

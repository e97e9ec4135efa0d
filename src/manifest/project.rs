//! [`Project`], and how it is found and loaded.

use std::path::{Path, PathBuf};

use super::contracts::{self, MigrationFile};
use super::document::Document;
use super::{env, partial, tables};
use crate::error::{Error, Result};
use crate::protocol::{LEADER, OPERATOR};
use crate::spec::System;

const FILE: &str = "muster.toml";

/// A loaded manifest, with its contracts and the folder that its paths are relative to.
///
/// A process gets one from [`Project::find`] or [`Project::find_for`] when it starts, and from then on only reads it.
/// To see an edit of the manifest, a process loads a new `Project`. Loading reads no key and no secret: `key_files`
/// names the keys later, and most `${VAR}` references stay in place until their value is used.
pub(crate) struct Project {
    pub manifest: PathBuf,
    pub root: PathBuf,
    pub system: System,
    /// The migration files, which `muster check` lints.
    pub migrations: Vec<MigrationFile>,
    /// The identity that the project was loaded for. It decides which secrets are hidden from the commands it starts.
    pub(super) identity: String,
    /// The manifest as it is written: with `${VAR}` left in place, and with the tables that a partial read leaves out
    /// of `system`.
    pub written: serde_json::Value,
}

/// The kind of process that reads a manifest. An agent or a client may be of an older release than the manifest was
/// written for, so it need not understand the tables of others.
#[derive(Clone, Copy)]
pub(crate) enum Reader<'a> {
    /// The leader or a `muster` command, which must understand the whole manifest.
    Strict,
    Agent(&'a str),
    Client,
}

impl Project {
    /// Loads the manifest at `path`, else at `MUSTER_MANIFEST`, else the one in the current folder or above.
    pub fn find(path: Option<&Path>) -> Result<Self> {
        Self::find_for(Reader::Strict, path)
    }

    /// Like [`Self::find`], but ignores the parts of the manifest that `reader` neither understands nor needs.
    pub fn find_for(reader: Reader<'_>, path: Option<&Path>) -> Result<Self> {
        Self::load_for(reader, &Self::locate(path)?)
    }

    /// Returns the path of the manifest that [`Self::find`] would load.
    pub fn locate(path: Option<&Path>) -> Result<PathBuf> {
        let named = path.map(Path::to_owned).or_else(|| env::var("MUSTER_MANIFEST").map(PathBuf::from));
        let here = std::env::current_dir()
            .map_err(|error| Error::system(format!("no current folder: {error}")).caused_by(error))?;
        match named.map(|path| here.join(path)) {
            Some(folder) if folder.is_dir() => Ok(folder.join(FILE)),
            Some(file) => Ok(file),
            None => match here.ancestors().map(|folder| folder.join(FILE)).find(|file| file.is_file()) {
                Some(file) => Ok(file),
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
            Reader::Strict => (LEADER, tables::parse(&document, catalog)?),
            Reader::Agent(name) => (name, partial::parse(&document, catalog, Some(name))?),
            Reader::Client => (OPERATOR, partial::parse(&document, catalog, None)?),
        };
        let written = document.as_written()?;
        Ok(Self { system, manifest: manifest.to_owned(), root, migrations, identity: identity.to_owned(), written })
    }

    /// Returns `NATS_URL`, or else the address that this project's local broker has written to `.muster/broker.url`.
    pub fn broker_url(&self) -> Result<String> {
        env::var("NATS_URL").map(|url| url.trim().to_owned()).or_else(|| self.local_broker_url()).ok_or_else(|| {
            Error::usage("there is no broker to connect to").help("set NATS_URL, or start `muster dev` in this project")
        })
    }

    pub fn local_broker_url(&self) -> Option<String> {
        std::fs::read_to_string(self.root.join(".muster/broker.url")).ok().map(|url| url.trim().to_owned())
    }
}

/// Builds a system from the text of a manifest, for the tests of the modules that do no I/O.
#[cfg(test)]
pub(crate) fn from_text(text: &str, catalog: crate::contract::Catalog) -> Result<System> {
    tables::parse(&Document::new(FILE, text.to_owned()), catalog)
}

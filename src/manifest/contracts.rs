//! Loads the `contracts/` folder. A schema is in `<name>/<x.y.z>.json`, and a migration is in
//! `<name>/<major>-to-<major>.json`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use semver::Version;
use serde_json::Value;

use super::files::{display_path, read_text};
use crate::contract::{Catalog, Contract, DeclarativeMigration, Migration, Schema};
use crate::error::{Error, Result};
use crate::json;
use crate::protocol::ContractId;
use crate::spec::check_name;

/// A migration that was loaded from `contracts/<contract>/<from>-to-<to>.json`.
pub(crate) struct MigrationFile {
    pub contract: String,
    pub from: u64,
    pub to: u64,
    pub migration: Arc<DeclarativeMigration>,
}

/// Loads every schema and migration under `folder`. A folder that does not exist counts as empty.
pub(super) fn load(folder: &Path) -> Result<(Catalog, Vec<MigrationFile>)> {
    let mut catalog = Catalog::default();
    let mut migrations = Vec::new();
    for contract in list_folder(folder)?.into_iter().filter(|path| path.is_dir()) {
        let name = contract.file_name().unwrap_or_default().to_string_lossy().into_owned();
        check_name("a contract", &name).map_err(|invalid| invalid.error)?;
        let is_json = |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        for file in list_folder(&contract)?.into_iter().filter(is_json) {
            let stem = file.file_stem().unwrap_or_default().to_string_lossy();
            let invalid_file = |cause: &str| Error::usage(format!("{}: {cause}", display_path(&file)));
            if let Some(version) = Version::parse(&stem).ok().filter(|v| v.pre.is_empty() && v.build.is_empty()) {
                catalog.add(Contract::new(ContractId { name: name.clone(), version }, read_schema(&file)?));
            } else if let Some((from, to)) = parse_majors(&stem) {
                let migration =
                    Arc::new(DeclarativeMigration::parse(&read_json(&file)?).map_err(|cause| invalid_file(&cause))?);
                migrations.push(MigrationFile { contract: name.clone(), from, to, migration: migration.clone() });
                let conversion = Migration { to, apply: Arc::new(move |payload| migration.apply(payload)) };
                if catalog.add_migration(&name, from, conversion).is_some() {
                    return Err(
                        invalid_file(&format!("another migration starts from {name}@{from}")).help("keep one of them")
                    );
                }
            } else {
                return Err(invalid_file("the name is neither a version nor a migration")
                    .help("name a schema like 1.0.0.json, and a migration to a later major version like 1-to-2.json"));
            }
        }
    }
    for MigrationFile { contract, from, to, .. } in &migrations {
        if catalog.newest_of(contract, *to).is_none() {
            let cause = format!("contracts/{contract}/{from}-to-{to}.json leads to a version that does not exist");
            return Err(Error::usage(cause).help(format!("add contracts/{contract}/{to}.0.0.json")));
        }
    }
    Ok((catalog, migrations))
}

/// Parses the name of a migration file, such as `1-to-2`. The second major must be the later one.
fn parse_majors(stem: &str) -> Option<(u64, u64)> {
    let (from, to) = stem.split_once("-to-")?;
    Some((from.parse().ok()?, to.parse().ok()?)).filter(|(from, to)| from < to)
}

/// Lists a folder in order of name. It leaves out hidden entries, such as an editor's swap files or the bookkeeping of
/// a mounted volume.
fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = std::fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = match listed {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        other => other
            .map_err(|error| Error::usage(format!("cannot read {}: {error}", display_path(folder))).caused_by(error))?,
    };
    let visible = entries.iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths: Vec<PathBuf> = visible.map(std::fs::DirEntry::path).collect();
    paths.sort();
    Ok(paths)
}

/// Reads a JSON file, and refuses a value that parsing would change.
pub(crate) fn read_json(file: &Path) -> Result<Value> {
    read_json_where(file, |_| true)
}

/// Reads and compiles a JSON Schema. Only the values under `const`, `default` and `enum` must parse exactly. A bound
/// may be rounded, as that of a 128-bit integer is, because it still judges correctly every number that a payload can
/// hold.
pub(crate) fn read_schema(file: &Path) -> Result<Schema> {
    let names_a_value = |path: &str| {
        let words: Vec<&str> = path.split(['.', '[']).collect();
        words.windows(2).any(|pair| pair[0] != "properties" && matches!(pair[1], "const" | "default" | "enum"))
    };
    Schema::compile(read_json_where(file, names_a_value)?)
        .map_err(|cause| Error::usage(format!("{}: {cause}", display_path(file))))
}

/// Like [`read_json`], but a value must parse exactly only if `must_be_exact` is true of its path.
fn read_json_where(file: &Path, must_be_exact: impl Fn(&str) -> bool) -> Result<Value> {
    let text = read_text(file)?;
    if text.trim().is_empty() {
        return Err(Error::usage(format!("{} is empty", display_path(file)))
            .help("write its JSON again; if a command was to write it, that command has failed"));
    }
    json::check_where(text.as_bytes(), must_be_exact).map_err(|lossy| lossy.into_error(display_path(file)))?;
    serde_json::from_str(&text).map_err(|error| {
        Error::usage(format!("{} is not valid JSON: {error}", display_path(file)))
            .help("JSON has double quotes, no comments and no comma after the last entry")
            .caused_by(error)
    })
}

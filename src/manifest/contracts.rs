//! The `contracts/` folder: `<name>/<x.y.z>.json`, and migrations as `<name>/<major>-to-<major>.json`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use semver::Version;
use serde_json::Value;

use super::{MigrationFile, read_text, shown};
use crate::contract::{Catalog, Contract, DeclarativeMigration, Migration, Schema};
use crate::error::{Error, Result};
use crate::json;
use crate::protocol::ContractId;
use crate::spec::check_name;

pub(super) fn load(folder: &Path) -> Result<(Catalog, Vec<MigrationFile>)> {
    let (mut catalog, mut migrations) = (Catalog::default(), Vec::new());
    for contract in entries(folder)?.into_iter().filter(|path| path.is_dir()) {
        let name = contract.file_name().unwrap_or_default().to_string_lossy().into_owned();
        check_name("a contract", &name).map_err(|problem| problem.error)?;
        let is_json = |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        for file in entries(&contract)?.into_iter().filter(is_json) {
            let stem = file.file_stem().unwrap_or_default().to_string_lossy();
            let fault = |cause: &str| Error::usage(format!("{}: {cause}", shown(&file)));
            if let Some(version) = Version::parse(&stem).ok().filter(|v| v.pre.is_empty() && v.build.is_empty()) {
                catalog.add(Contract::new(ContractId { name: name.clone(), version }, read_schema(&file)?));
            } else if let Some((from, to)) = majors(&stem) {
                let migration =
                    Arc::new(DeclarativeMigration::parse(&read_json(&file)?).map_err(|cause| fault(&cause))?);
                migrations.push(MigrationFile { contract: name.clone(), from, to, migration: migration.clone() });
                let lift = Migration { to, apply: Arc::new(move |payload| migration.apply(payload)) };
                if catalog.add_migration(&name, from, lift).is_some() {
                    return Err(fault(&format!("another migration starts from {name}@{from}")).help("keep one of them"));
                }
            } else {
                return Err(fault("the name is neither a version nor a migration")
                    .help("name a schema like 1.0.0.json, and a migration to a later major version like 1-to-2.json"));
            }
        }
    }
    if let Some(MigrationFile { contract, from, to, .. }) =
        migrations.iter().find(|file| catalog.newest_of(&file.contract, file.to).is_none())
    {
        return Err(Error::usage(format!(
            "contracts/{contract}/{from}-to-{to}.json leads to a version that does not exist"
        ))
        .help(format!("add contracts/{contract}/{to}.0.0.json")));
    }
    Ok((catalog, migrations))
}

fn majors(stem: &str) -> Option<(u64, u64)> {
    let (from, to) = stem.split_once("-to-")?;
    Some((from.parse().ok()?, to.parse().ok()?)).filter(|(from, to)| from < to)
}

/// In order, and without hidden entries such as an editor's swap files or a mounted volume's bookkeeping.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = std::fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = match listed {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        other => {
            other.map_err(|error| Error::usage(format!("cannot read {}: {error}", shown(folder))).caused_by(error))?
        }
    };
    let visible = entries.iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths: Vec<PathBuf> = visible.map(std::fs::DirEntry::path).collect();
    paths.sort();
    Ok(paths)
}

pub(crate) fn read_json(file: &Path) -> Result<Value> {
    read_json_where(file, |_| true)
}

/// Only the values that a schema names must be exact. A bound that is rounded, such as that of a 128-bit integer, still
/// tells apart the numbers that a payload can hold.
pub(crate) fn read_schema(file: &Path) -> Result<Schema> {
    let names_a_value = |path: &str| {
        let words: Vec<&str> = path.split(['.', '[']).collect();
        words.windows(2).any(|pair| pair[0] != "properties" && matches!(pair[1], "const" | "default" | "enum"))
    };
    Schema::compile(read_json_where(file, names_a_value)?)
        .map_err(|cause| Error::usage(format!("{}: {cause}", shown(file))))
}

fn read_json_where(file: &Path, matters: impl Fn(&str) -> bool) -> Result<Value> {
    let text = read_text(file)?;
    json::check_where(text.as_bytes(), matters).map_err(|unkept| unkept.into_error(shown(file)))?;
    serde_json::from_str(&text).map_err(|error| {
        Error::usage(format!("{} is not valid JSON: {error}", shown(file)))
            .help("JSON has double quotes, no comments and no comma after the last entry")
            .caused_by(error)
    })
}

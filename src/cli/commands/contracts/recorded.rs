//! `--recorded`: works out which recorded payloads OLD stands for, and holds them against NEW.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::findings::Findings;
use super::version::{NamedVersion, resolve};
use crate::cli::globals::Globals;
use crate::client::recorded::RecordedCheck;
use crate::client::{Client, RunFilter};
use crate::contract::{Catalog, Contract, Reference, Trial};
use crate::error::{Error, Result};
use crate::protocol::ContractId;
use crate::spec::HumanDuration;

/// A check that is ready to run. It is made before the command connects, so a mistake starts no broker.
pub(super) struct PreparedCheck {
    check: RecordedCheck,
    window: HumanDuration,
    /// How the output names NEW.
    against: String,
    lacks_migration: bool,
}

impl PreparedCheck {
    /// `contract` is the option of that name.
    pub fn new(
        globals: &Globals,
        catalog: &Catalog,
        [old, new]: [&NamedVersion; 2],
        contract: Option<&Reference>,
        window: HumanDuration,
    ) -> Result<Self> {
        let (versions, old_id) = match contract.or(old.reference.as_ref()) {
            Some(reference) => (reference.clone(), resolve(catalog, reference)?.id.clone()),
            None => {
                let id = identify_file(catalog, old)?;
                (Reference::from(&id), id)
            }
        };
        let new_id = ContractId {
            name: new.reference.as_ref().map_or(&old_id.name, |reference| &reference.name).clone(),
            version: new.version.clone().unwrap_or_else(|| old_id.version.clone()),
        };
        let against = if new.reference.is_some() { new_id.to_string() } else { new.argument.clone() };
        let is_later_major = new_id.name == old_id.name && new_id.version.major > old_id.version.major;
        let trial =
            Trial::new(catalog, Contract::new(old_id, old.schema.clone()), Contract::new(new_id, new.schema.clone()));
        Ok(Self {
            lacks_migration: is_later_major && trial.migrations.is_empty(),
            check: RecordedCheck { versions, old_schema: old.schema.clone(), trial, lists_refusals: globals.json },
            window,
            against,
        })
    }

    pub async fn run(self, globals: &Globals, client: &Client) -> Result<Findings> {
        let since = SystemTime::now().checked_sub(self.window.0).unwrap_or(UNIX_EPOCH);
        let bar = progress_bar(globals);
        let show = |done: usize, total: usize| {
            if bar.length().is_none() {
                bar.disable_steady_tick();
                bar.set_length(total as u64);
                bar.set_style(style("{wide_bar} {pos}/{len} runs, {eta} left"));
                bar.reset_eta();
            }
            bar.set_position(done as u64);
        };
        let evidence = self.check.run(client, &RunFilter::new().since(since), show).await?;
        Ok(Findings {
            window: self.window,
            retention: client.bus.limits.retention,
            contract: self.check.versions.to_string(),
            against: self.against,
            migrations: self.check.trial.migrations,
            lacks_migration: self.lacks_migration,
            evidence,
        })
    }
}

/// The version that a file stands for: the one in its path, or else the project's only version with the same meaning.
fn identify_file(catalog: &Catalog, old: &NamedVersion) -> Result<ContractId> {
    let path = std::path::absolute(&old.argument).unwrap_or_default();
    let folder = path.parent().and_then(Path::file_name).unwrap_or_default();
    let named = catalog.all().find(|contract| folder == contract.id.name.as_str());
    if let Some((contract, version)) = named.zip(old.version.clone()) {
        return Ok(ContractId { name: contract.id.name.clone(), version });
    }
    let has_same_meaning =
        |known: &&Contract| Contract::new(known.id.clone(), old.schema.clone()).digest == known.digest;
    match catalog.all().map(AsRef::as_ref).filter(has_same_meaning).collect::<Vec<_>>()[..] {
        [contract] => Ok(contract.id.clone()),
        _ => {
            let example = catalog.all().next().map_or("findings@1.0.0".to_owned(), |known| known.id.to_string());
            Err(Error::usage(format!("cannot tell which recorded payloads {} stands for", old.argument))
                .help(format!("name their version, as in `--contract {example}`")))
        }
    }
}

/// A spinner on standard error, if that is a terminal. It is cleared when it is dropped.
fn progress_bar(globals: &Globals) -> ProgressBar {
    if globals.quiet {
        return ProgressBar::hidden();
    }
    let bar =
        ProgressBar::no_length().with_style(style("{spinner} listing the runs")).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(std::time::Duration::from_millis(100));
    bar
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}

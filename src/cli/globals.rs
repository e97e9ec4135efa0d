//! The options that every command has.

use std::path::{Path, PathBuf};

use super::output::note;
use crate::error::Result;
use crate::manifest::{Project, env_file};

/// The global options. They are read from the command line once, and passed to the function of each command.
pub(super) struct Globals {
    pub manifest: Option<PathBuf>,
    pub json: bool,
    pub quiet: bool,
    /// The documents of `muster demo` and of the template `brief`, as pairs of a path and a text.
    pub manual: &'static [(&'static str, &'static str)],
}

impl Globals {
    /// Finds and loads the project with its `.env`, and prints their warnings.
    pub fn project(&self) -> Result<Project> {
        let manifest = Project::locate(self.manifest.as_deref())?;
        load_env_file(&manifest)?;
        let project = Project::load(&manifest)?;
        for warning in &project.system.warnings {
            note(format_args!("warning: {warning}"));
        }
        Ok(project)
    }
}

/// Reads the `.env` of a local system. It must come before the manifest is loaded, which may read its variables.
pub(super) fn load_env_file(manifest: &Path) -> Result<()> {
    if let Some(warning) = env_file::load(manifest)? {
        note(format_args!("warning: {warning}"));
    }
    Ok(())
}

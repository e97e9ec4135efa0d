//! The options that every command has.

use std::path::PathBuf;

use super::output::note;
use crate::error::Result;
use crate::manifest::Project;

/// The global options. They are read from the command line once, and passed to the function of each command.
pub(super) struct Globals {
    pub manifest: Option<PathBuf>,
    pub json: bool,
    pub quiet: bool,
    /// The documents of `muster demo` and of the template `brief`, as pairs of a path and a text.
    pub manual: &'static [(&'static str, &'static str)],
}

impl Globals {
    /// Finds and loads the project, and prints the manifest's warnings.
    pub fn project(&self) -> Result<Project> {
        let project = Project::find(self.manifest.as_deref())?;
        for warning in &project.system.warnings {
            note(format_args!("warning: {warning}"));
        }
        Ok(project)
    }
}

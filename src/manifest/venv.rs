//! Chooses the Python virtual environment in which the manifest's commands run.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use tokio::process::Command;

use super::env;
use super::files::display_path;
use super::project::Project;
use crate::error::{Error, Result};
use crate::process::{installation, is_executable};

pub(super) struct Venv {
    folder: PathBuf,
    /// The value of `PATH` for a command, which starts with this environment's programs.
    pub search_path: OsString,
}

impl Venv {
    /// Returns the manifest's `venv` if that exists, or else the environment that Muster is installed in.
    /// `search_path` is the `PATH` that the command would have without one.
    pub fn choose(project: &Project, search_path: &str) -> Result<Option<Self>> {
        let Some(folder) = named_by(project)?.or_else(around_this_program) else { return Ok(None) };
        // An empty entry would stand for the current folder.
        let rest = std::env::split_paths(search_path).filter(|_| !search_path.is_empty());
        let search_path = std::env::join_paths([folder.join("bin")].into_iter().chain(rest)).map_err(|error| {
            Error::usage(format!("the virtual environment {} cannot be put in PATH", folder.display()))
                .help("move it to a path without a colon")
                .caused_by(error)
        })?;
        Ok(Some(Self { folder, search_path }))
    }

    /// Does for one command what the environment's `activate` script does for a shell.
    pub fn activate(&self, command: &mut Command) {
        command.env("PATH", &self.search_path).env("VIRTUAL_ENV", &self.folder).env_remove("PYTHONHOME");
    }
}

/// A broken environment is an error, since another Python would run the command with other packages.
fn named_by(project: &Project) -> Result<Option<PathBuf>> {
    let Some(name) = &project.system.venv else { return Ok(None) };
    let folder = project.root.join(name);
    if folder.symlink_metadata().is_err() {
        return Ok(None);
    }
    let python = folder.join("bin/python");
    if is_executable(&python) {
        return Ok(Some(path::absolute(&folder).unwrap_or(folder)));
    }
    let shown = display_path(&folder);
    let why = if python.is_symlink() { "is a link to a Python that is gone" } else { "is missing, or cannot be run" };
    Err(Error::usage(format!("the virtual environment {shown} is broken: its bin/python {why}")).help(format!(
        "remove it, make it again with `python3 -m venv {shown}` and install its packages; or correct `venv` in the manifest"
    )))
}

/// The environment into which pip has installed this program, unless the user has activated one.
fn around_this_program() -> Option<PathBuf> {
    if env::var("VIRTUAL_ENV").is_some() {
        return None;
    }
    installation::prefix().filter(|folder| folder.join("pyvenv.cfg").is_file())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::path::Path;

    use super::super::Reader;
    use super::super::command::UserCommand;
    use super::*;

    /// Runs a script in a project with these top-level keys. The agent's table has its own `PATH`.
    async fn run(root: &Path, keys: &str, program: &str, script: &str) -> Result<String> {
        let manifest = root.join("muster.toml");
        fs::write(&manifest, format!("name = 'test'\n{keys}\nagents.a.exec = ['cat']")).unwrap();
        let project = Project::find_for(Reader::Agent("a"), Some(&manifest))?;
        let env = BTreeMap::from([("PATH".to_owned(), "/usr/bin:/bin".to_owned())]);
        let command = UserCommand::new(&project, &[program, "-c", script].map(str::to_owned), &env)?;
        Ok(String::from_utf8(command.build().output().await.unwrap().stdout).unwrap())
    }

    #[tokio::test]
    async fn the_folder_is_used_if_it_is_named_and_exists() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        assert_eq!(run(root, "venv = '.venv'", "sh", "echo $PATH").await.unwrap(), "/usr/bin:/bin\n");

        fs::create_dir_all(root.join(".venv/bin")).unwrap();
        symlink("/bin/sh", root.join(".venv/bin/python")).unwrap();
        assert_eq!(run(root, "", "sh", "echo $PATH").await.unwrap(), "/usr/bin:/bin\n");
        let expected = format!("{0}/bin/python {0} {0}/bin:/usr/bin:/bin\n", root.join(".venv").display());
        for keys in ["venv = '.venv'", "venv = '${MUSTER_TEST_UNSET:-.venv}'", "venv = '.venv'\nof_a_later_release = 1"]
        {
            assert_eq!(run(root, keys, "python", "echo $0 $VIRTUAL_ENV $PATH").await.unwrap(), expected);
        }
    }

    #[tokio::test]
    async fn a_broken_one_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        fs::create_dir_all(root.join(".venv/bin")).unwrap();
        let error = run(root, "venv = '.venv'", "sh", "").await.unwrap_err();
        assert!(error.message().contains("bin/python is missing"), "{error}");

        symlink("/no/such/python3.9", root.join(".venv/bin/python")).unwrap();
        let error = run(root, "venv = '.venv'", "sh", "").await.unwrap_err();
        assert!(error.message().contains("a Python that is gone"), "{error}");
        assert!(error.remedy().unwrap().contains("python3 -m venv"));
    }
}

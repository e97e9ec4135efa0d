//! A command that the manifest names, ready to be run without a shell.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use tokio::process::Command;

use super::env;
use super::project::Project;
use super::variables::BROKER_SETTINGS;
use super::venv::Venv;
use crate::error::{Error, Result};
use crate::process::is_executable;

/// The variables with which a process signs as a Muster identity, or calls the HTTP API. No user's command inherits
/// them.
const OWN_CREDENTIALS: [&str; 2] = ["MUSTER_KEY_FILE", "MUSTER_TOKEN"];

/// A command of the user's, with its variables expanded and its program found.
pub(crate) struct UserCommand {
    words: Vec<String>,
    path: PathBuf,
    dir: PathBuf,
    env: BTreeMap<String, String>,
    venv: Option<Venv>,
    /// The variables that hold the secrets of other identities. A host that was started by hand may have inherited
    /// them, so they are removed from the command's environment.
    hidden: Vec<String>,
}

impl UserCommand {
    /// Expands the variables and finds the program now, so that a wrong command stops the host at its start instead of
    /// failing tasks.
    pub fn new(project: &Project, words: &[String], variables: &BTreeMap<String, String>) -> Result<Self> {
        let words = words.iter().map(|word| env::expand(word)).collect::<Result<Vec<_>>>()?;
        let env = env::expand_all(variables)?;
        let program = words.first().map_or("", String::as_str);
        let search = env.get("PATH").cloned().or_else(|| env::var("PATH")).unwrap_or_default();
        let venv = Venv::choose(project, &search)?;
        let search = venv.as_ref().map_or_else(|| OsString::from(search), |venv| venv.search_path.clone());
        let folders: Vec<PathBuf> =
            if program.contains('/') { vec![PathBuf::new()] } else { std::env::split_paths(&search).collect() };
        let path =
            folders.iter().map(|folder| project.root.join(folder).join(program)).find(|path| is_executable(path));
        let path = path.ok_or_else(|| {
            Error::usage(format!("there is no program `{program}` to run")).help(
                "write the program and each argument as a string of its own; a file in the project needs `./` and the execute bit",
            )
        })?;
        let hidden = project.secrets_hidden_from(&project.identity);
        Ok(Self { words, path, dir: project.root.clone(), env, venv, hidden })
    }

    pub fn program(&self) -> &str {
        &self.words[0]
    }

    /// Builds the process, which runs in the project's folder and without Muster's credentials.
    pub fn build(&self) -> Command {
        let mut command = Command::new(&self.path);
        for name in OWN_CREDENTIALS.into_iter().chain(BROKER_SETTINGS).chain(self.hidden.iter().map(String::as_str)) {
            command.env_remove(name);
        }
        command.args(&self.words[1..]).current_dir(&self.dir).envs(&self.env);
        if let Some(venv) = &self.venv {
            venv.activate(&mut command);
        }
        command
    }
}

//! A command that the manifest names, ready to be run without a shell.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use tokio::process::Command;

use super::{Project, env};
use crate::error::{Error, Result};

/// What lets a process speak as Muster, to Muster or to its broker. No user's command inherits these.
const WITHHELD: [&str; 10] = [
    "MUSTER_KEY_FILE",
    "NATS_URL",
    "MUSTER_TOKEN",
    "NATS_CREDS",
    "NATS_NKEY",
    "NATS_USER",
    "NATS_PASSWORD",
    "NATS_TOKEN",
    "NATS_CERT",
    "NATS_KEY",
];

pub(crate) struct UserCommand {
    words: Vec<String>,
    path: PathBuf,
    dir: PathBuf,
    env: BTreeMap<String, String>,
}

impl UserCommand {
    /// Expands the variables and finds the program now, so that a mistake stops the host and fails no task.
    pub fn new(project: &Project, words: &[String], variables: &BTreeMap<String, String>) -> Result<Self> {
        let words = words.iter().map(|word| env::expand(word)).collect::<Result<Vec<_>>>()?;
        let env = env::expand_all(variables)?;
        let program = words.first().map_or("", String::as_str);
        let search = env.get("PATH").cloned().or_else(|| env::var("PATH")).unwrap_or_default();
        let folders: Vec<PathBuf> =
            if program.contains('/') { vec![PathBuf::new()] } else { std::env::split_paths(&search).collect() };
        let path =
            folders.iter().map(|folder| project.root.join(folder).join(program)).find(|path| is_executable(path));
        let path = path.ok_or_else(|| {
            Error::usage(format!("there is no program `{program}` to run")).help(
                "write the program and each argument as a string of its own; a file in the project needs `./` and the execute bit",
            )
        })?;
        Ok(Self { words, path, dir: project.root.clone(), env })
    }

    pub fn program(&self) -> &str {
        &self.words[0]
    }

    pub fn build(&self) -> Command {
        let mut command = Command::new(&self.path);
        for name in WITHHELD {
            command.env_remove(name);
        }
        command.args(&self.words[1..]).current_dir(&self.dir).envs(&self.env);
        command
    }
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

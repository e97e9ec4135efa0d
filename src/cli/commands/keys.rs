//! `muster keys`: makes, rotates and retires the keys of identities.

use clap::Subcommand;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, print_json, print_line};
use crate::error::Result;
use crate::manifest::{Project, display_path};

#[derive(Subcommand)]
pub(crate) enum KeysCommand {
    /// Write the missing private keys to .muster/keys/, and the public ones to identities.toml
    Init,
    /// Make new keys and list them beside the old ones; once that is deployed, --switch signs with them
    Rotate {
        /// Agents, `leader` or `operator` [default: all]
        names: Vec<String>,
        /// Sign with the new keys from now on
        #[arg(long)]
        switch: bool,
    },
    /// Stop trusting the keys that were switched away from, except for what they have signed so far
    Retire {
        /// Agents, `leader` or `operator` [default: all]
        names: Vec<String>,
        /// Retire this public key instead, such as one that is lost or somebody else's
        #[arg(long, value_name = "PUBLIC_KEY", conflicts_with = "names")]
        key: Option<String>,
    },
}

pub(crate) fn keys(globals: &Globals, command: KeysCommand) -> Result<Exit> {
    let project = globals.project()?;
    let (json_field, names, what_happened, next_step) = match command {
        KeysCommand::Init => return init(globals, &project),
        KeysCommand::Rotate { names, switch: false } => (
            "added",
            project.stage_keys(&names)?,
            "New keys are listed, and not used yet, for",
            "Deploy to the broker and to every process. Then: muster keys rotate --switch",
        ),
        KeysCommand::Rotate { names, switch: true } => (
            "switched",
            project.switch_keys(&names)?,
            "Switched to the new keys of",
            "Deploy them. Once no process is left with an old key: muster keys retire",
        ),
        KeysCommand::Retire { names, key } => (
            "retired",
            key.map_or_else(|| project.retire_keys(&names), |key| project.retire_key(&key))?,
            "Retired the old keys of",
            "Commit identities.toml, and deploy to the broker and to every process.",
        ),
    };
    if globals.json {
        print_json(&json!({json_field: names, "identities": project.identities_file()}));
    } else {
        print_line(format_args!("{what_happened} {}.\n{next_step}", names.join(", ")));
    }
    Ok(Exit::Success)
}

fn init(globals: &Globals, project: &Project) -> Result<Exit> {
    let added = project.init_keys()?;
    let (public, private) = (project.identities_file(), project.root.join(".muster/keys"));
    if globals.json {
        print_json(&json!({"added": added, "identities": public, "keys": private}));
    } else if added.is_empty() {
        print_line("Every identity has its key.");
    } else {
        print_line(format_args!(
            "New keys for {}.\nCommit {}. Keep {} secret.",
            added.join(", "),
            display_path(&public),
            display_path(&private)
        ));
    }
    Ok(Exit::Success)
}

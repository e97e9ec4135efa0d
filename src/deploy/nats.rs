//! Generates the broker's configuration. It has a user for each identity, who logs in with that identity's key.

use serde_json::Value;

use super::deployment::Deployment;
use super::files::{FileKind, Files};
use crate::bus::Permissions;

/// The users get an account of their own, because on some versions of nats-server, a client can bypass the login of the
/// default account (CVE-2023-47090).
pub(super) const ACCOUNT: &str = "MUSTER";

pub(crate) fn files(deployment: &Deployment) -> Files {
    let mut files = Files::default();
    add(deployment, &mut files, "", "port: 4222\njetstream { store_dir: \"./data\" }\n");
    files
}

/// Adds the configuration files under `folder`. `server` is the part that depends on where the broker runs.
pub(super) fn add(deployment: &Deployment, files: &mut Files, folder: &str, server: &str) {
    let main = format!(
        "{server}\n# `muster deploy` writes this file once every identity has a key in identities.toml.\ninclude \"users.conf\"\n"
    );
    files.add(format!("{folder}nats.conf"), main, FileKind::Generated);
    files.add(format!("{folder}permissions.conf"), permissions(deployment), FileKind::Generated);
    if deployment.identities_without_public_key().is_empty() {
        files.add(format!("{folder}users.conf"), users(deployment), FileKind::Generated);
    }
}

/// Subjects are quoted, or the server would take `$JS` for a variable.
fn permissions(deployment: &Deployment) -> String {
    let system = &deployment.project.system;
    let list = |subjects: &[String]| -> String {
        subjects.iter().map(|subject| format!("    {}\n", Value::from(subject.as_str()))).collect()
    };
    let block = |identity: &str| {
        let Permissions { publish, subscribe, .. } = Permissions::of(system, identity);
        let publish = list(&publish);
        let subscribe = list(&subscribe);
        format!("\nallowed_{identity} = {{\n  publish: [\n{publish}  ]\n  subscribe: [\n{subscribe}  ]\n}}\n")
    };
    system.identities().map(block).collect()
}

/// During a rotation an identity has two keys, and so two users.
fn users(deployment: &Deployment) -> String {
    let users = deployment.project.system.identities().flat_map(|identity| {
        let user = move |key| format!("      {{ nkey: \"{key}\", permissions: $allowed_{identity} }}\n");
        deployment.public_keys[identity].iter().map(user)
    });
    format!(
        "include \"permissions.conf\"\n\naccounts {{\n  {ACCOUNT} {{\n    jetstream: enabled\n    users: [\n{}    ]\n  }}\n}}\n",
        users.collect::<String>()
    )
}

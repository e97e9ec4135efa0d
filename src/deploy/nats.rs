//! Generates the broker's configuration. It has a user for each identity, who logs in with that identity's key.

use serde_json::Value;

use super::deployment::Deployment;
use super::files::{FileKind, Files};
use super::options::BrokerSize;
use crate::bus::Permissions;

/// The users get an account of their own, because on some versions of nats-server, a client can bypass the login of the
/// default account (CVE-2023-47090).
pub(super) const ACCOUNT: &str = "MUSTER";

/// How long a broker may take to stop. It is the configuration's `lame_duck_duration`, and as much again to shut down.
pub(super) const GRACE_SECONDS: u32 = 60;

/// The broker's own duration is two minutes, and it takes none below 30 s. It stops sooner if it has few clients.
const LAME_DUCK: &str = "\
# On SIGUSR2 the broker hands its streams to other nodes, if there are any, and closes its clients one by one.
lame_duck_grace_period: \"2s\"
lame_duck_duration: \"30s\"
";

pub(crate) fn files(deployment: &Deployment) -> Files {
    let mut files = Files::default();
    if let Some(size) = deployment.generated_broker() {
        add(deployment, &mut files, "", &format!("port: 4222\n{}", jetstream("./data", size)));
    }
    files
}

/// Returns the settings of the store. Without a limit, a broker before 2.15 takes three quarters of the space that is
/// free when it starts, and so refuses every write after a restart on a volume that is half full.
pub(super) fn jetstream(folder: &str, size: BrokerSize) -> String {
    format!(
        "jetstream {{\n  store_dir: \"{folder}\"\n  # Four fifths of a volume of {}, which --volume-size sets.\n  \
         max_file_store: {}\n}}\n",
        size.volume,
        size.store_limit().0
    )
}

/// Adds the configuration files under `folder`. `server` is the part that depends on where the broker runs.
pub(super) fn add(deployment: &Deployment, files: &mut Files, folder: &str, server: &str) {
    let main = format!(
        "{server}\n{LAME_DUCK}\n\
         # `muster deploy` writes this file once every identity has a key in identities.toml.\ninclude \"users.conf\"\n"
    );
    files.add(format!("{folder}nats.conf"), main, FileKind::Generated);
    files.add(format!("{folder}permissions.conf"), permissions(deployment), FileKind::Generated);
    if deployment.identities_without_public_key().is_empty() {
        files.add(format!("{folder}users.conf"), users(deployment), FileKind::Generated);
    }
}

/// Removes the files of [`add`], for a deployment that no longer has a broker of its own.
pub(super) fn remove(files: &mut Files, folder: &str) {
    for name in ["nats.conf", "permissions.conf", "users.conf"] {
        files.remove(format!("{folder}{name}"));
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

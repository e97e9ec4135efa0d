//! The secrets with which a process reaches the broker and the collector: files to mount, and variables to fill in.

use std::path::{Path, PathBuf};

use super::deployment::Deployment;
use super::options::{Broker, ExistingBroker, Login, Options};
use crate::error::{Error, Result};
use crate::manifest::{Project, Variables, display_path};
use crate::protocol::OPERATOR;

/// A file that only the replicas of one service may read.
pub(super) struct SecretFile {
    pub(super) kind: SecretKind,
    pub(super) source: PathBuf,
}

#[derive(Clone, Copy)]
pub(super) struct SecretKind {
    /// What tells its copy from the service's other files.
    pub(super) suffix: &'static str,
    /// Its name in a container. It cannot clash with a variable in a Secret, because no variable has a dot in its name.
    pub(super) name: &'static str,
}

pub(super) const KEY: SecretKind = SecretKind { suffix: "key", name: "identity.key" };
pub(super) const CREDENTIALS: SecretKind = SecretKind { suffix: "creds", name: "broker.creds" };
pub(super) const AUTHORITY: SecretKind = SecretKind { suffix: "ca", name: "broker-ca.pem" };

impl SecretKind {
    /// Where a container finds the file.
    pub(super) fn path(self) -> String {
        format!("/run/secrets/{}", self.name)
    }
}

/// The identity's key, and the files with which it connects to an existing broker.
pub(super) fn secret_files(project: &Project, options: &Options, identity: &str) -> Result<Vec<SecretFile>> {
    let mut files = vec![SecretFile { kind: KEY, source: project.key_file(identity) }];
    let Broker::Existing(broker) = &options.broker else { return Ok(files) };
    if let Login::Credentials(path) = &broker.login {
        let source = if path.is_dir() { path.join(format!("{identity}.creds")) } else { path.clone() };
        require_file(&source, "give --broker-creds a file, or a folder that has IDENTITY.creds for every identity")?;
        files.push(SecretFile { kind: CREDENTIALS, source });
    }
    if let Some(source) = &broker.authority {
        require_file(source, "give --broker-ca the PEM file of the authority that signed the broker's certificate")?;
        files.push(SecretFile { kind: AUTHORITY, source: source.clone() });
    }
    Ok(files)
}

fn require_file(path: &Path, remedy: &str) -> Result<()> {
    if path.is_file() {
        Ok(())
    } else {
        Err(Error::usage(format!("{} is not a file", display_path(path))).help(remedy))
    }
}

/// The secrets of an existing broker and collector, which the operator fills in.
pub(super) fn supplied_variables(options: &Options, identity: &str) -> Variables {
    let login: &[&str] = match &options.broker {
        Broker::Existing(ExistingBroker { login: Login::Password, .. }) => &["NATS_USER", "NATS_PASSWORD"],
        Broker::Existing(ExistingBroker { login: Login::Token, .. }) => &["NATS_TOKEN"],
        _ => &[],
    };
    let mut variables: Variables = login.iter().map(|name| ((*name).to_owned(), true)).collect();
    // The web server exports no spans.
    if options.collector.is_some() && identity != OPERATOR {
        variables.insert("OTEL_EXPORTER_OTLP_HEADERS".to_owned(), false);
    }
    variables
}

impl Deployment<'_> {
    /// The credentials of an existing broker, if they are among the files from which the image is built.
    pub(crate) fn credentials_in_project(&self) -> Option<&Path> {
        let Broker::Existing(ExistingBroker { login: Login::Credentials(path), .. }) = &self.options.broker else {
            return None;
        };
        let (root, file) = (self.project.root.canonicalize().ok()?, path.canonicalize().ok()?);
        (file.starts_with(&root) && !file.starts_with(root.join(".muster"))).then_some(path)
    }
}

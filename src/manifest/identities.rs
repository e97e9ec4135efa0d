//! Key files: the public keys in `identities.toml`, and each identity's private key.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::document::Document;
use super::env;
use super::files::{display_path, read_text, write_atomically};
use super::project::Project;
use crate::error::{Error, Result};
use crate::protocol::{Keyring, Signer, Timestamp};

const FORMAT: u32 = 1;
const HEADER: &str =
    "# Public keys, written by `muster keys init`. Commit this file, and deploy it with every process.\n";

/// The contents of `identities.toml`.
#[derive(Serialize, Deserialize)]
pub(super) struct Identities {
    format: u32,
    #[serde(default)]
    pub identities: BTreeMap<String, Identity>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Identity {
    /// The public keys with which the identity may sign now.
    pub keys: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retired: Vec<Retired>,
}

/// A public key that is trusted only for what was stored up to the time `at`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Retired {
    pub key: String,
    pub at: Timestamp,
}

/// The files that a process needs to sign as one identity, and to check the signatures of all the others.
pub(crate) struct KeyFiles {
    name: String,
    private: PathBuf,
    pub public: PathBuf,
}

impl KeyFiles {
    /// Reads the public keys of all identities, including the retired keys.
    pub fn keyring(&self) -> Result<Keyring> {
        let mut keyring = Keyring::default();
        for (owner, identity) in read_identities(&self.public)?.identities {
            let retired = identity.retired.iter().map(|retired| (&retired.key, Some(retired.at)));
            for (key, at) in identity.keys.iter().map(|key| (key, None)).chain(retired) {
                keyring.trust(&owner, key, at).map_err(|cause| Error::usage(format!("identities.toml: {cause}")))?;
            }
        }
        Ok(keyring)
    }

    /// Reads the private key. It refuses a key that `keyring` does not list, since other processes would reject its
    /// signatures.
    pub fn signer(&self, keyring: &Keyring) -> Result<Signer> {
        let signer = read_signer(&self.name, &self.private)?;
        if !keyring.accepts(&signer) {
            let cause =
                format!("identities.toml does not list {} as a key of `{}`", display_path(&self.private), self.name);
            return Err(Error::usage(cause)
                .help("give this process its own key through MUSTER_KEY_FILE, or run `muster keys init`"));
        }
        Ok(signer)
    }
}

impl Project {
    pub fn key_file(&self, name: &str) -> PathBuf {
        self.root.join(".muster/keys").join(format!("{name}.key"))
    }

    pub fn identities_file(&self) -> PathBuf {
        self.root.join("identities.toml")
    }

    /// Names the key files of an identity. The private key is at `MUSTER_KEY_FILE`, or else it is the project's own key
    /// for `name`.
    pub fn key_files(&self, name: &str) -> KeyFiles {
        let private = env::var("MUSTER_KEY_FILE").map_or_else(|| self.key_file(name), PathBuf::from);
        KeyFiles { name: name.to_owned(), private, public: self.identities_file() }
    }

    /// Makes the missing private keys, and adds their public halves to `identities.toml`. No key is ever removed
    /// or replaced. Returns the names that got a key.
    pub fn init_keys(&self) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        let mut public = self.read_identities()?;
        let mut added = Vec::new();
        for name in self.system.identities() {
            let key = self.ensure_key(name, &self.key_file(name))?;
            if public.identities.entry(name.to_owned()).or_default().add(key) {
                added.push(name.to_owned());
            }
        }
        if !added.is_empty() {
            self.write_identities(&public)?;
        }
        Ok(added)
    }

    /// Returns the keys with which each identity may sign now.
    pub fn public_keys(&self) -> Result<BTreeMap<String, Vec<String>>> {
        Ok(self.read_identities()?.identities.into_iter().map(|(name, identity)| (name, identity.keys)).collect())
    }

    /// Creates the folder of the keys, and locks it against other commands until the returned file is dropped.
    pub(super) fn lock_keys(&self) -> Result<File> {
        let folder = self.root.join(".muster");
        let locked = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder.join("keys"))?;
            let lock = File::create(folder.join("keys.lock"))?;
            lock.lock()?;
            if !folder.join(".gitignore").exists() {
                fs::write(folder.join(".gitignore"), "*\n")?;
            }
            Ok(lock)
        };
        locked().map_err(|error| self.write_error(error))
    }

    /// Returns the public half of the private key in `file`, and first creates that key if it is missing.
    pub(super) fn ensure_key(&self, name: &str, file: &Path) -> Result<String> {
        if !file.exists() {
            write_atomically(file, &format!("{}\n", Signer::new_seed()), 0o600)
                .map_err(|error| self.write_error(error))?;
        }
        Ok(read_signer(name, file)?.public_key().to_owned())
    }

    pub(super) fn read_identities(&self) -> Result<Identities> {
        read_identities(&self.identities_file())
    }

    pub(super) fn write_identities(&self, public: &Identities) -> Result<()> {
        let text = toml::to_string(public).map_err(|error| Error::system(error.to_string()))?;
        write_atomically(&self.identities_file(), &format!("{HEADER}{text}"), 0o644)
            .map_err(|error| self.write_error(error))
    }

    pub(super) fn write_error(&self, error: io::Error) -> Error {
        Error::system(format!("cannot write keys in {}: {error}", display_path(&self.root)))
            .help("make the folder writable")
    }
}

impl Identity {
    /// Lists a key, unless it is listed or retired already. Returns whether the key was added.
    pub fn add(&mut self, key: String) -> bool {
        let is_new = !self.keys.contains(&key) && self.retired.iter().all(|retired| retired.key != key);
        if is_new {
            self.keys.push(key);
        }
        is_new
    }
}

fn read_identities(file: &Path) -> Result<Identities> {
    if !file.exists() {
        return Ok(Identities { format: FORMAT, identities: BTreeMap::new() });
    }
    let identities: Identities = Document::read(file)?.parse()?;
    if identities.format > FORMAT {
        let cause = format!("{} has format {}, and this release reads {FORMAT}", display_path(file), identities.format);
        return Err(Error::usage(cause).help("upgrade Muster"));
    }
    Ok(identities)
}

pub(super) fn read_signer(name: &str, file: &Path) -> Result<Signer> {
    let remedy = "run `muster keys init`; a deployed process gets its key through MUSTER_KEY_FILE";
    let seed = read_text(file).map_err(|error| {
        Error::usage(format!("no key for `{name}`: {}", error.message())).help(remedy).caused_by(error)
    })?;
    Signer::from_seed(name, seed.trim())
        .ok_or_else(|| Error::usage(format!("{} does not hold an nkey seed", display_path(file))).help(remedy))
}

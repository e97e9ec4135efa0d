//! Key files: the public keys in `identities.toml`, and each identity's private key.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::document::Document;
use super::{Project, env, read_text, shown};
use crate::error::{Error, Result};
use crate::protocol::{Keyring, Signer, Timestamp};

const FORMAT: u32 = 1;
const HEADER: &str =
    "# Public keys, written by `muster keys init`. Commit this file, and deploy it with every process.\n";

#[derive(Serialize, Deserialize)]
pub(super) struct Identities {
    format: u32,
    #[serde(default)]
    pub identities: BTreeMap<String, Identity>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Identity {
    pub keys: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retired: Vec<Retired>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Retired {
    pub key: String,
    pub at: Timestamp,
}

/// What a process needs to speak as one identity and to check everyone else.
pub(crate) struct KeyFiles {
    name: String,
    private: PathBuf,
    pub public: PathBuf,
}

impl KeyFiles {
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

    /// Refuses a key that those who hold `keyring` would not believe.
    pub fn signer(&self, keyring: &Keyring) -> Result<Signer> {
        let signer = read_signer(&self.name, &self.private)?;
        if !keyring.accepts(&signer) {
            let cause = format!("identities.toml does not list {} as a key of `{}`", shown(&self.private), self.name);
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

    /// The private key is at `MUSTER_KEY_FILE`, else it is the project's own key for `name`.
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

    /// The keys with which each identity may sign now.
    pub fn public_keys(&self) -> Result<BTreeMap<String, Vec<String>>> {
        Ok(self.read_identities()?.identities.into_iter().map(|(name, identity)| (name, identity.keys)).collect())
    }

    /// Makes the folder of the keys, and keeps other commands out of it until the file is dropped.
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
        locked().map_err(|error| self.unwritable(error))
    }

    /// The public half of the key in a file, which is made if it is missing.
    pub(super) fn ensure_key(&self, name: &str, file: &Path) -> Result<String> {
        if !file.exists() {
            replace(file, &format!("{}\n", Signer::new_seed()), 0o600).map_err(|error| self.unwritable(error))?;
        }
        Ok(read_signer(name, file)?.public_key().to_owned())
    }

    pub(super) fn read_identities(&self) -> Result<Identities> {
        read_identities(&self.identities_file())
    }

    pub(super) fn write_identities(&self, public: &Identities) -> Result<()> {
        let text = toml::to_string(public).map_err(|error| Error::system(error.to_string()))?;
        replace(&self.identities_file(), &format!("{HEADER}{text}"), 0o644).map_err(|error| self.unwritable(error))
    }

    pub(super) fn unwritable(&self, error: io::Error) -> Error {
        Error::system(format!("cannot write keys in {}: {error}", shown(&self.root))).help("make the folder writable")
    }
}

impl Identity {
    /// Lists a key, unless it is listed or retired already.
    pub fn add(&mut self, key: String) -> bool {
        let is_new = !self.keys.contains(&key) && self.retired.iter().all(|retired| retired.key != key);
        self.keys.extend(is_new.then_some(key));
        is_new
    }
}

fn read_identities(file: &Path) -> Result<Identities> {
    if !file.exists() {
        return Ok(Identities { format: FORMAT, identities: BTreeMap::new() });
    }
    let identities: Identities = Document::read(file)?.parse()?;
    if identities.format > FORMAT {
        let cause = format!("{} has format {}, and this release reads {FORMAT}", shown(file), identities.format);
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
        .ok_or_else(|| Error::usage(format!("{} does not hold an nkey seed", shown(file))).help(remedy))
}

/// Writes a file so that a reader, or a crash, finds either all of it or none.
pub(crate) fn replace(file: &Path, text: &str, mode: u32) -> io::Result<()> {
    let draft = file.with_extension(format!("{}.tmp", std::process::id()));
    let mut out = File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    out.write_all(text.as_bytes())?;
    out.sync_all()?;
    fs::rename(draft, file)
}

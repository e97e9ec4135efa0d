//! The keys with which a process signs and verifies. They are reloaded when `identities.toml` changes.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use crate::bus::Bus;
use crate::bus::nats::streams::Raw;
use crate::error::{Error, Result};
use crate::manifest::identities::KeyFiles;
use crate::protocol::{Cause, Domain, Keyring, LEADER, Refusal, Sealed, Signer};
use crate::sync::lock;

pub(in crate::bus) struct Keys {
    files: KeyFiles,
    current: Mutex<Current>,
}

struct Current {
    signer: Arc<Signer>,
    keyring: Arc<Keyring>,
    /// The version of `identities.toml` that was read last.
    version: Option<FileVersion>,
    /// Whether the warning about an unknown key has been logged for this keyring.
    has_warned: bool,
}

/// Differs whenever a file has been edited or replaced.
#[derive(Clone, Copy, PartialEq)]
struct FileVersion {
    inode: u64,
    size: u64,
    changed_at: (i64, i64),
}

fn version_of(files: &KeyFiles) -> Option<FileVersion> {
    let file = std::fs::metadata(&files.public).ok()?;
    Some(FileVersion { inode: file.ino(), size: file.size(), changed_at: (file.ctime(), file.ctime_nsec()) })
}

impl Keys {
    pub fn load(files: KeyFiles) -> Result<Self> {
        let version = version_of(&files);
        let keyring = Arc::new(files.keyring()?);
        let signer = Arc::new(files.signer(&keyring)?);
        Ok(Self { files, current: Mutex::new(Current { signer, keyring, version, has_warned: false }) })
    }

    /// Reads `identities.toml` again if it has changed. If the file is missing or invalid, the keys stay as they are.
    fn reload(&self) {
        let version = version_of(&self.files);
        let mut current = lock(&self.current);
        if version.is_none() || version == current.version {
            return;
        }
        current.version = version;
        match self.files.keyring() {
            Ok(keyring) => {
                current.keyring = Arc::new(keyring);
                current.has_warned = false;
            }
            Err(error) => tracing::warn!("going on with the keys that were loaded before: {}", error.message()),
        }
    }
}

impl Bus {
    pub(in crate::bus) fn signer(&self) -> Arc<Signer> {
        lock(&self.keys.current).signer.clone()
    }

    pub fn keyring(&self) -> Arc<Keyring> {
        lock(&self.keys.current).keyring.clone()
    }

    pub fn public_key(&self) -> String {
        self.signer().public_key().to_owned()
    }

    /// Reloads `identities.toml` if it has changed. If this process's key is now retired, the process switches to the
    /// key that is in its key file. An error means that it has no key that other processes would trust.
    pub fn refresh_keys(&self) -> Result<()> {
        self.keys.reload();
        let keyring = self.keyring();
        if !keyring.accepts(&self.signer()) {
            let signer = self.keys.files.signer(&keyring)?;
            lock(&self.keys.current).signer = Arc::new(signer);
        }
        Ok(())
    }

    /// Verifies a message's signature. An unknown key may have been added a moment ago, so the keys are reloaded before
    /// the message is refused for that.
    pub(in crate::bus) fn unseal(&self, domain: Domain, raw: &Raw) -> Result<Sealed, Refusal> {
        let open = || Sealed::open(&self.keyring(), domain, &raw.subject, &raw.payload, raw.time);
        match open() {
            Err(refusal) if refusal.cause == Cause::UnknownKey => {
                self.keys.reload();
                open().inspect_err(|refusal| self.warn_of_lost_key(raw, refusal))
            }
            opened => opened,
        }
    }

    /// Warns that lists omit the runs whose records cannot be verified, once for each version of `identities.toml`.
    fn warn_of_lost_key(&self, raw: &Raw, refusal: &Refusal) {
        let has_warned = lock(&self.keys.current).has_warned;
        if !has_warned && let Err(error) = self.check_for_lost_key(raw, refusal, LEADER, "some runs") {
            lock(&self.keys.current).has_warned = true;
            tracing::warn!("{}. Lists leave them out; {UNKNOWN_KEY_REMEDY}", error.message());
        }
    }

    /// Fails if a refused record claims to be from `writer`, and is correctly signed with a key that is unknown here.
    ///
    /// Such a record may be a forgery, or a real one whose key was removed. Stores that keep records forever call this
    /// before they skip junk, because skipping a real record would lose data silently. `what` names the data in the
    /// error.
    pub(in crate::bus) fn check_for_lost_key(
        &self,
        raw: &Raw,
        refusal: &Refusal,
        writer: &str,
        what: &str,
    ) -> Result<()> {
        let claims_writer = || {
            Sealed::self_signed(Domain::Record, &raw.subject, &raw.payload)
                .is_some_and(|sealed| sealed.signer == writer)
        };
        if refusal.cause == Cause::UnknownKey && claims_writer() {
            return Err(Error::unreadable(format!("cannot read {what}: {}", refusal.detail)).help(UNKNOWN_KEY_REMEDY));
        }
        Ok(())
    }
}

pub(in crate::bus) const UNKNOWN_KEY_REMEDY: &str = "if the key is new, deploy identities.toml to this process; \
    if it was removed, put it back under `retired`; \
    if it was never yours, list it there with `at = \"1970-01-01T00:00:00Z\"`";

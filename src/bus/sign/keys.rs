//! The keys that a process signs and checks with. It follows `identities.toml` as that changes.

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
    /// Tells this version of the file from the next.
    stamp: Option<[i64; 4]>,
    has_warned: bool,
}

fn stamp(files: &KeyFiles) -> Option<[i64; 4]> {
    let file = std::fs::metadata(&files.public).ok()?;
    Some([file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()])
}

impl Keys {
    pub fn load(files: KeyFiles) -> Result<Self> {
        let stamp = stamp(&files);
        let keyring = Arc::new(files.keyring()?);
        let signer = Arc::new(files.signer(&keyring)?);
        Ok(Self { files, current: Mutex::new(Current { signer, keyring, stamp, has_warned: false }) })
    }

    /// Says whether the file had changed. One that is missing or cannot be read changes nothing.
    fn reload(&self) -> bool {
        let stamp = stamp(&self.files);
        let mut current = lock(&self.current);
        if stamp.is_none() || std::mem::replace(&mut current.stamp, stamp) == stamp {
            return false;
        }
        match self.files.keyring() {
            Ok(keyring) => (current.keyring, current.has_warned) = (Arc::new(keyring), false),
            Err(error) => tracing::warn!("going on with the keys that were loaded before: {}", error.message()),
        }
        true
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

    /// Takes in a changed `identities.toml`. If that has retired this process's key, it goes on with the one that is
    /// now in its key file; the error says that there is none that others would believe.
    pub fn refresh_keys(&self) -> Result<()> {
        self.keys.reload();
        let keyring = self.keyring();
        if !keyring.accepts(&self.signer()) {
            let signer = self.keys.files.signer(&keyring)?;
            lock(&self.keys.current).signer = Arc::new(signer);
        }
        Ok(())
    }

    /// A key that is unknown may have been added a moment ago.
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

    /// Lists leave out the runs whose records they cannot verify. Said once for each version of `identities.toml`.
    fn warn_of_lost_key(&self, raw: &Raw, refusal: &Refusal) {
        let has_warned = lock(&self.keys.current).has_warned;
        if !has_warned && let Err(error) = self.check_for_lost_key(raw, refusal, LEADER, "some runs") {
            lock(&self.keys.current).has_warned = true;
            tracing::warn!("{}. Lists leave them out; {UNKNOWN_KEY_REMEDY}", error.message());
        }
    }

    /// A record that its rightful writer signed with a key that is unknown here cannot be told from a forgery. Where
    /// records are kept for good, to step over it would lose data in silence, so this makes it an error.
    pub(in crate::bus) fn check_for_lost_key(
        &self,
        raw: &Raw,
        refusal: &Refusal,
        writer: &str,
        what: &str,
    ) -> Result<()> {
        let claims =
            || Sealed::self_signed(Domain::Record, &raw.subject, &raw.payload).is_some_and(|s| s.signer == writer);
        if refusal.cause == Cause::UnknownKey && claims() {
            return Err(Error::unreadable(format!("cannot read {what}: {}", refusal.detail)).help(UNKNOWN_KEY_REMEDY));
        }
        Ok(())
    }
}

pub(in crate::bus) const UNKNOWN_KEY_REMEDY: &str = "if the key is new, deploy identities.toml to this process; if it was removed, \
    put it back under `retired`; if it was never yours, list it there with `at = \"1970-01-01T00:00:00Z\"`";

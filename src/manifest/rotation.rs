//! Replacing keys in three phases, with a deploy after each: trust the new key, sign with it, retire the old one.
//!
//! At no point does a process sign with a key that another does not trust. A phase that is interrupted can be repeated.

use std::fs;
use std::path::PathBuf;

use super::identities::{Identities, Retired, read_signer};
use super::project::Project;
use crate::error::{Error, Result};
use crate::protocol::Timestamp;
use crate::text::suggest;

/// Marks the file of a new key that is trusted but not used yet: `<name>.next.key`.
const NEXT: &str = "next";
/// Marks the file of a key that is no longer used but not retired yet: `<name>.old.key`.
const OLD: &str = "old";

/// Each phase takes the names of the identities to change, or an empty list for all. It returns the names that it has
/// changed.
impl Project {
    /// The first phase: creates a new key for each identity, and lists it beside the current one.
    pub fn stage_keys(&self, names: &[String]) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        let names = self.select_identities(names)?;
        let mut public = self.read_identities()?;
        for name in &names {
            read_signer(name, &self.key_file(name))?;
            if self.spare_key_file(name, OLD).exists() {
                return Err(Error::usage(format!("the last rotation of `{name}` is not finished"))
                    .help("once its new key is deployed, run `muster keys retire`"));
            }
        }
        for name in &names {
            let key = self.ensure_key(name, &self.spare_key_file(name, NEXT))?;
            public.identities.entry(name.clone()).or_default().add(key);
        }
        self.write_identities(&public)?;
        Ok(names)
    }

    /// The second phase: makes the new key the one that each identity signs with.
    pub fn switch_keys(&self, names: &[String]) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        let remedy = "run `muster keys rotate`, and deploy that first";
        let names = self.select_with_spare_key(names, NEXT, "no new key to switch to", remedy)?;
        let listed = self.public_keys()?;
        for name in &names {
            let key = read_signer(name, &self.spare_key_file(name, NEXT))?.public_key().to_owned();
            if !listed.get(name).is_some_and(|keys| keys.contains(&key)) {
                return Err(Error::usage(format!("identities.toml does not list the new key of `{name}`")).help(remedy));
            }
        }
        for name in &names {
            let current = self.key_file(name);
            let old = self.spare_key_file(name, OLD);
            // The old key is linked instead of moved, so that the identity has a key file at every moment.
            if !old.exists() {
                fs::hard_link(&current, old).map_err(|error| self.write_error(error))?;
            }
            fs::rename(self.spare_key_file(name, NEXT), current).map_err(|error| self.write_error(error))?;
        }
        Ok(names)
    }

    /// The third phase: retires the old key of each identity, and deletes its file.
    pub fn retire_keys(&self, names: &[String]) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        let remedy = "run `muster keys rotate --switch` and deploy that first, or name a public key with --key";
        let names = self.select_with_spare_key(names, OLD, "no old key to retire", remedy)?;
        let mut public = self.read_identities()?;
        for name in &names {
            self.retire(&mut public, name, read_signer(name, &self.spare_key_file(name, OLD))?.public_key())?;
        }
        self.write_identities(&public)?;
        for name in &names {
            fs::remove_file(self.spare_key_file(name, OLD)).map_err(|error| self.write_error(error))?;
        }
        Ok(names)
    }

    /// Retires one public key, whichever identity has it.
    pub fn retire_key(&self, key: &str) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        // The error does not quote `key`, since it may be a private key that was given by mistake.
        let owner = self.public_keys()?.into_iter().find(|(_, keys)| keys.iter().any(|listed| listed == key));
        let (name, _) = owner.ok_or_else(|| {
            Error::usage("identities.toml has no such key in use").help("copy it from a list of `keys` there")
        })?;
        let mut public = self.read_identities()?;
        self.retire(&mut public, &name, key)?;
        self.write_identities(&public)?;
        Ok(vec![name])
    }

    fn retire(&self, public: &mut Identities, name: &str, key: &str) -> Result<()> {
        if read_signer(name, &self.key_file(name)).is_ok_and(|signer| signer.public_key() == key) {
            return Err(Error::usage(format!("`{name}` still signs with that key"))
                .help("replace it first: `muster keys rotate`, and then with --switch"));
        }
        let identity = public.identities.entry(name.to_owned()).or_default();
        identity.keys.retain(|listed| listed != key);
        if identity.retired.iter().all(|retired| retired.key != key) {
            // Stored messages are dated by the broker's clock, which may be ahead of this machine's.
            let at = Timestamp::now() + self.system.limits.clock_skew.0;
            identity.retired.push(Retired { key: key.to_owned(), at });
        }
        Ok(())
    }

    /// The file of an identity's [`NEXT`] or [`OLD`] key.
    fn spare_key_file(&self, name: &str, phase: &str) -> PathBuf {
        self.key_file(name).with_extension(format!("{phase}.key"))
    }

    /// Returns the identities in `names`, or all of them if `names` is empty.
    fn select_identities(&self, names: &[String]) -> Result<Vec<String>> {
        let all: Vec<String> = self.system.identities().map(str::to_owned).collect();
        match names.iter().find(|name| !all.contains(name)) {
            Some(name) => Err(Error::usage(format!("there is no identity `{name}`")).help(suggest(name, all.iter()))),
            None => Ok(all.into_iter().filter(|name| names.is_empty() || names.contains(name)).collect()),
        }
    }

    /// Returns those of the selected identities that have a spare key for `phase`. It fails if none has one, or if an
    /// identity that was named has none.
    fn select_with_spare_key(&self, names: &[String], phase: &str, missing: &str, remedy: &str) -> Result<Vec<String>> {
        let (with, without): (Vec<_>, Vec<_>) =
            self.select_identities(names)?.into_iter().partition(|name| self.spare_key_file(name, phase).exists());
        let named_one_lacks_it = !names.is_empty() && !without.is_empty();
        if with.is_empty() || named_one_lacks_it {
            return Err(Error::usage(format!("there is {missing} for {}", without.join(", "))).help(remedy));
        }
        Ok(with)
    }
}

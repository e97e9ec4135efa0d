//! Replacing keys in three phases, with a deploy after each: trust the new key, sign with it, retire the old one.
//!
//! At no point does a process sign with a key that another does not trust. A phase that is interrupted can be repeated.

use std::fs;
use std::path::PathBuf;

use super::Project;
use super::identities::{Identities, Retired, read_signer};
use crate::error::{Error, Result};
use crate::protocol::Timestamp;
use crate::text::suggest;

const NEXT: &str = "next";
const OLD: &str = "old";

/// Each phase takes the names that it is for, or none for all, and returns those that it has changed.
impl Project {
    pub fn stage_keys(&self, names: &[String]) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        let (names, mut public) = (self.chosen(names)?, self.read_identities()?);
        for name in &names {
            read_signer(name, &self.key_file(name))?;
            if self.spare(name, OLD).exists() {
                return Err(Error::usage(format!("the last rotation of `{name}` is not finished"))
                    .help("once its new key is deployed, run `muster keys retire`"));
            }
        }
        for name in &names {
            public.identities.entry(name.clone()).or_default().add(self.ensure_key(name, &self.spare(name, NEXT))?);
        }
        self.write_identities(&public).map(|()| names)
    }

    pub fn switch_keys(&self, names: &[String]) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        let remedy = "run `muster keys rotate`, and deploy that first";
        let (names, listed) = (self.holding(names, NEXT, "no new key to switch to", remedy)?, self.public_keys()?);
        for name in &names {
            let key = read_signer(name, &self.spare(name, NEXT))?.public_key().to_owned();
            if !listed.get(name).is_some_and(|keys| keys.contains(&key)) {
                return Err(Error::usage(format!("identities.toml does not list the new key of `{name}`")).help(remedy));
            }
        }
        for name in &names {
            // A link, so that there is no moment without a key.
            let (file, old) = (self.key_file(name), self.spare(name, OLD));
            let kept = if old.exists() { Ok(()) } else { fs::hard_link(&file, old) };
            kept.and_then(|()| fs::rename(self.spare(name, NEXT), file)).map_err(|error| self.unwritable(error))?;
        }
        Ok(names)
    }

    pub fn retire_keys(&self, names: &[String]) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        let remedy = "run `muster keys rotate --switch` and deploy that first, or name a public key with --key";
        let (names, mut public) = (self.holding(names, OLD, "no old key to retire", remedy)?, self.read_identities()?);
        for name in &names {
            self.retire(&mut public, name, read_signer(name, &self.spare(name, OLD))?.public_key())?;
        }
        self.write_identities(&public)?;
        let removed = names.iter().try_for_each(|name| fs::remove_file(self.spare(name, OLD)));
        removed.map(|()| names).map_err(|error| self.unwritable(error))
    }

    pub fn retire_key(&self, key: &str) -> Result<Vec<String>> {
        let _lock = self.lock_keys()?;
        // The text is not shown, since it may be a private key that was given by mistake.
        let owner = self.public_keys()?.into_iter().find(|(_, keys)| keys.iter().any(|listed| listed == key));
        let (name, _) = owner.ok_or_else(|| {
            Error::usage("identities.toml has no such key in use").help("copy it from a list of `keys` there")
        })?;
        let mut public = self.read_identities()?;
        self.retire(&mut public, &name, key)?;
        self.write_identities(&public).map(|()| vec![name])
    }

    fn retire(&self, public: &mut Identities, name: &str, key: &str) -> Result<()> {
        if read_signer(name, &self.key_file(name)).is_ok_and(|signer| signer.public_key() == key) {
            return Err(Error::usage(format!("`{name}` still signs with that key"))
                .help("replace it first: `muster keys rotate`, and then with --switch"));
        }
        let identity = public.identities.entry(name.to_owned()).or_default();
        identity.keys.retain(|listed| listed != key);
        if identity.retired.iter().all(|retired| retired.key != key) {
            // The broker's clock dates what was stored, and it may be ahead of this one.
            identity
                .retired
                .push(Retired { key: key.to_owned(), at: Timestamp::now() + self.system.limits.clock_skew.0 });
        }
        Ok(())
    }

    fn spare(&self, name: &str, phase: &str) -> PathBuf {
        self.key_file(name).with_extension(format!("{phase}.key"))
    }

    fn chosen(&self, names: &[String]) -> Result<Vec<String>> {
        let all: Vec<String> = self.system.identities().map(str::to_owned).collect();
        match names.iter().find(|name| !all.contains(name)) {
            Some(name) => Err(Error::usage(format!("there is no identity `{name}`")).help(suggest(name, all.iter()))),
            None => Ok(all.into_iter().filter(|name| names.is_empty() || names.contains(name)).collect()),
        }
    }

    /// Those of the chosen that have a spare key. Each that was named must have one, and at least one must.
    fn holding(&self, names: &[String], phase: &str, lack: &str, remedy: &str) -> Result<Vec<String>> {
        let (with, without): (Vec<_>, Vec<_>) =
            self.chosen(names)?.into_iter().partition(|name| self.spare(name, phase).exists());
        if with.is_empty() || !(names.is_empty() || without.is_empty()) {
            return Err(Error::usage(format!("there is {lack} for {}", without.join(", "))).help(remedy));
        }
        Ok(with)
    }
}

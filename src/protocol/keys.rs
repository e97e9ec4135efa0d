//! Ed25519 keys, written as NATS nkeys.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, ParsedPublicKey};

use super::Timestamp;
use crate::sync::lock;

/// One identity's private key.
pub(crate) struct Signer {
    name: String,
    public: String,
    pair: Ed25519KeyPair,
}

impl Signer {
    /// A new private key, as an nkey seed.
    pub fn new_seed() -> String {
        nkeys::KeyPair::new_user().seed().expect("a new pair has its seed")
    }

    /// `None` if the text is not an nkey seed. The reason is withheld, since it could quote the secret.
    pub fn from_seed(name: &str, seed: &str) -> Option<Self> {
        let (_, raw) = nkeys::decode_seed(seed).ok()?;
        let public = nkeys::KeyPair::from_seed(seed).ok()?.public_key();
        Some(Self { name: name.to_owned(), public, pair: Ed25519KeyPair::from_seed_unchecked(&raw).ok()? })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn public_key(&self) -> &str {
        &self.public
    }

    pub(super) fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.pair.sign(message).as_ref().to_vec()
    }
}

/// The public keys that a process was deployed with.
#[derive(Default)]
pub(crate) struct Keyring {
    keys: HashMap<String, TrustedKey>,
}

pub(super) struct TrustedKey {
    pub name: String,
    /// A retired key is good for what was stored before this time.
    pub retired: Option<Timestamp>,
    verifier: ParsedPublicKey,
    /// The shared signatures that were verified most recently. Each entry is the message followed by its signature.
    verified: Mutex<VecDeque<Vec<u8>>>,
}

impl TrustedKey {
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        self.verifier.verify_sig(message, signature).is_ok()
    }

    /// Like [`Self::has_signed`], with a cache for a signature that several frames share. Every `message` must have the
    /// same length, because the cache joins it to the signature. The signature is a part of the cache's key, so that
    /// the answer never depends on what this process has seen before.
    pub fn has_signed_shared(&self, message: &[u8], signature: &[u8]) -> bool {
        const CACHE_SIZE: usize = 64;
        let both = [message, signature].concat();
        if lock(&self.verified).contains(&both) {
            return true;
        }
        let is_valid = self.has_signed(message, signature);
        if is_valid {
            let mut verified = lock(&self.verified);
            verified.truncate(CACHE_SIZE - 1);
            verified.push_front(both);
        }
        is_valid
    }
}

impl Keyring {
    pub fn trust(&mut self, name: &str, key: &str, retired: Option<Timestamp>) -> Result<(), String> {
        let verifier = nkeys::from_public_key(key)
            .ok()
            .and_then(|(_, raw)| ParsedPublicKey::new(&ED25519, raw).ok())
            .ok_or_else(|| format!("a key of `{name}` is not a public nkey"))?;
        let trusted = TrustedKey { name: name.to_owned(), retired, verifier, verified: Mutex::default() };
        match self.keys.insert(key.to_owned(), trusted) {
            Some(other) => Err(format!("key {key} is listed twice, for `{}` and for `{name}`", other.name)),
            None => Ok(()),
        }
    }

    /// Whether a process with this keyring will accept what `signer` signs from now on.
    pub fn accepts(&self, signer: &Signer) -> bool {
        self.get(signer.public_key()).is_some_and(|key| key.name == signer.name && key.retired.is_none())
    }

    /// The keys with which an identity may sign now.
    pub fn keys_of(&self, name: &str) -> Vec<String> {
        let current = self.keys.iter().filter(|(_, key)| key.name == name && key.retired.is_none());
        current.map(|(public, _)| public.clone()).collect()
    }

    pub(super) fn get(&self, key: &str) -> Option<&TrustedKey> {
        self.keys.get(key)
    }
}

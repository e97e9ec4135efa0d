//! The signed wrapper around every frame and every stored record.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::keys::TrustedKey;
use super::{Keyring, Signer, Timestamp, codec, tree};
use crate::text::clip;

/// What a signature is for. One made for one domain never verifies in another.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Domain {
    Frame,
    Log,
    Record,
}

impl Domain {
    fn message<'a>(self, subject: &'a str, bytes: &'a [u8]) -> [&'a [u8]; 5] {
        let tag = match self {
            Self::Frame => "muster/frame/1",
            Self::Log => "muster/log/1",
            Self::Record => "muster/record/1",
        };
        [tag.as_bytes(), b"\0", subject.as_bytes(), b"\0", bytes]
    }
}

/// Comes before the root of a tree, in what several messages' shared signature is made over.
const TREE_TAG: &[u8] = b"muster/tree/1\0";

pub(crate) struct Unsealed {
    pub domain: Domain,
    pub subject: String,
    pub bytes: Vec<u8>,
}

/// The signed bytes stay as they were written, since map order in MessagePack is not canonical.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sealed {
    pub signer: String,
    pub key: String,
    #[serde(with = "serde_bytes")]
    signature: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// For a signature that is shared: the way from this message to the root that was signed.
    #[serde(default, with = "serde_bytes", skip_serializing_if = "Vec::is_empty")]
    path: Vec<u8>,
}

impl Sealed {
    /// Signs `bytes` for one subject, and returns the NATS payload.
    pub fn seal(signer: &Signer, domain: Domain, subject: &str, bytes: Vec<u8>) -> Vec<u8> {
        Self::wrap(signer, signer.sign(&domain.message(subject, &bytes).concat()), bytes, Vec::new())
    }

    /// Returns the NATS payload of each message, for the price of one signature.
    pub fn seal_together(signer: &Signer, messages: Vec<Unsealed>) -> Vec<Vec<u8>> {
        if messages.len() < 2 {
            return messages.into_iter().map(|one| Self::seal(signer, one.domain, &one.subject, one.bytes)).collect();
        }
        let (root, paths) =
            tree::grow(messages.iter().map(|one| tree::leaf(&one.domain.message(&one.subject, &one.bytes))).collect());
        let signature = signer.sign(&[TREE_TAG, &root].concat());
        messages
            .into_iter()
            .zip(paths)
            .map(|(one, path)| Self::wrap(signer, signature.clone(), one.bytes, path))
            .collect()
    }

    fn wrap(signer: &Signer, signature: Vec<u8>, bytes: Vec<u8>, path: Vec<u8>) -> Vec<u8> {
        let (signer, key) = (signer.name().to_owned(), signer.public_key().to_owned());
        codec::encode_about(bytes.len() + path.len() + 256, &Self { signer, key, signature, bytes, path })
    }

    fn is_signed_by(&self, key: &TrustedKey, domain: Domain, subject: &str) -> bool {
        let message = domain.message(subject, &self.bytes);
        if self.path.is_empty() {
            return key.has_signed(&message.concat(), &self.signature);
        }
        tree::climb(tree::leaf(&message), &self.path)
            .is_some_and(|root| key.has_signed_shared(&[TREE_TAG, &root].concat(), &self.signature))
    }

    /// Unwraps a NATS payload without believing it.
    pub fn unverified(payload: &[u8]) -> Result<Self, Refusal> {
        codec::decode(payload).map_err(|refusal| match refusal.cause {
            Cause::Malformed => Refusal::new(Cause::Unsigned, format!("not a signed message: {}", refusal.detail)),
            _ => refusal,
        })
    }

    /// Unwraps a NATS payload whose signature holds under the key that it names, which nobody has vouched for.
    pub fn self_signed(domain: Domain, subject: &str, payload: &[u8]) -> Option<Self> {
        let (sealed, mut keyring) = (Self::unverified(payload).ok()?, Keyring::default());
        keyring.trust(&sealed.signer, &sealed.key, None).ok()?;
        sealed.is_signed_by(keyring.get(&sealed.key)?, domain, subject).then_some(sealed)
    }

    /// Unwraps a NATS payload that the broker stored, or that arrived, at `stored`.
    pub fn open(
        keyring: &Keyring,
        domain: Domain,
        subject: &str,
        payload: &[u8],
        stored: Timestamp,
    ) -> Result<Self, Refusal> {
        let sealed = Self::unverified(payload)?;
        let Self { signer, key, .. } = &sealed;
        let Some(trusted) = keyring.get(key) else {
            let detail = format!("key {key}, said to be of `{signer}`, is not in identities.toml");
            return Err(Refusal::new(Cause::UnknownKey, detail));
        };
        if trusted.name != *signer {
            return Err(Refusal::new(Cause::Forged, format!("the key is of `{}`, not of `{signer}`", trusted.name)));
        }
        if !sealed.is_signed_by(trusted, domain, subject) {
            let detail = format!("the signature of `{signer}` does not match these bytes on this subject");
            return Err(Refusal::new(Cause::Forged, detail));
        }
        match trusted.retired {
            Some(retired) if stored >= retired => {
                Err(Refusal::new(Cause::RetiredKey, format!("key {key} of `{signer}` was retired at {retired}")))
            }
            _ => Ok(sealed),
        }
    }
}

/// Why a message was not acted on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Unsigned,
    UnknownKey,
    RetiredKey,
    Forged,
    NotAllowed,
    Stale,
    Malformed,
    TooDeep,
    TooLarge,
    UnknownVersion,
    UnknownMethod,
    Unreadable,
    Conflict,
    CrashLoop,
    Undelivered,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{cause}: {detail}")]
pub(crate) struct Refusal {
    pub cause: Cause,
    pub detail: String,
}

impl Refusal {
    /// The detail may quote a stranger's bytes, so it is kept short.
    pub fn new(cause: Cause, detail: impl AsRef<str>) -> Self {
        Self { cause, detail: clip(detail.as_ref(), 600) }
    }
}

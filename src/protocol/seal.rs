//! The signed wrapper around every frame and every stored record.

use serde::{Deserialize, Serialize};

use super::keys::TrustedKey;
use super::{Cause, Keyring, Refusal, Signer, Timestamp, codec, tree};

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

/// A shared signature is made over this tag followed by the root of the tree.
const TREE_TAG: &[u8] = b"muster/tree/1\0";

/// A message that has yet to be signed.
pub(crate) struct Unsealed {
    pub domain: Domain,
    pub subject: String,
    pub bytes: Vec<u8>,
}

/// Bytes with their signature, which is what every NATS payload of Muster's holds.
///
/// A writer calls [`Sealed::seal`] or [`Sealed::seal_together`]. A reader calls [`Sealed::open`], and only then decodes
/// `bytes`. The bytes are kept exactly as they were signed, because the order of a map in MessagePack is not canonical.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sealed {
    pub signer: String,
    pub key: String,
    #[serde(with = "serde_bytes")]
    signature: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// For a shared signature: the path in the hash tree from this message to the root that was signed.
    #[serde(default, with = "serde_bytes", skip_serializing_if = "Vec::is_empty")]
    path: Vec<u8>,
}

impl Sealed {
    /// Signs `bytes` for one subject, and returns the NATS payload.
    pub fn seal(signer: &Signer, domain: Domain, subject: &str, bytes: Vec<u8>) -> Vec<u8> {
        Self::wrap(signer, signer.sign(&domain.message(subject, &bytes).concat()), bytes, Vec::new())
    }

    /// Signs all the messages with one signature, and returns the NATS payload of each.
    pub fn seal_together(signer: &Signer, messages: Vec<Unsealed>) -> Vec<Vec<u8>> {
        if messages.len() < 2 {
            return messages
                .into_iter()
                .map(|message| Self::seal(signer, message.domain, &message.subject, message.bytes))
                .collect();
        }
        let leaf = |message: &Unsealed| tree::leaf(&message.domain.message(&message.subject, &message.bytes));
        let (root, paths) = tree::build(messages.iter().map(leaf).collect());
        let signature = signer.sign(&[TREE_TAG, &root].concat());
        messages
            .into_iter()
            .zip(paths)
            .map(|(message, path)| Self::wrap(signer, signature.clone(), message.bytes, path))
            .collect()
    }

    fn wrap(signer: &Signer, signature: Vec<u8>, bytes: Vec<u8>, path: Vec<u8>) -> Vec<u8> {
        let size = bytes.len() + path.len() + 256;
        let key = signer.public_key().to_owned();
        codec::encode_with_capacity(size, &Self { signer: signer.name().to_owned(), key, signature, bytes, path })
    }

    fn is_signed_by(&self, key: &TrustedKey, domain: Domain, subject: &str) -> bool {
        let message = domain.message(subject, &self.bytes);
        if self.path.is_empty() {
            return key.has_signed(&message.concat(), &self.signature);
        }
        tree::root_from_path(tree::leaf(&message), &self.path)
            .is_some_and(|root| key.has_signed_shared(&[TREE_TAG, &root].concat(), &self.signature))
    }

    /// Unwraps a NATS payload without checking its signature.
    pub fn unverified(payload: &[u8]) -> Result<Self, Refusal> {
        codec::decode(payload).map_err(|refusal| match refusal.cause {
            Cause::Malformed => Refusal::new(Cause::Unsigned, format!("not a signed message: {}", refusal.detail)),
            _ => refusal,
        })
    }

    /// Unwraps a NATS payload if its signature is valid for the key that it names. That key need not be trusted, so
    /// this does not prove who wrote the payload.
    pub fn self_signed(domain: Domain, subject: &str, payload: &[u8]) -> Option<Self> {
        let sealed = Self::unverified(payload).ok()?;
        let mut keyring = Keyring::default();
        keyring.trust(&sealed.signer, &sealed.key, None).ok()?;
        sealed.is_signed_by(keyring.get(&sealed.key)?, domain, subject).then_some(sealed)
    }

    /// Unwraps a NATS payload, and checks that a trusted key signed it for this domain and subject. `stored` is when
    /// the broker stored it, or when it arrived, and must be before the key was retired.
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

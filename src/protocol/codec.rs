//! MessagePack with named keys, and the guards that its decoder lacks.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::{Cause, Refusal};

/// Room for the deepest payload that `limits.depth` can allow, inside the deepest envelope.
const MAX_DEPTH: usize = 120;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    encode_about(1000, value)
}

/// `size` is a guess, which saves moving the bytes as they grow.
pub(super) fn encode_about(size: usize, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size);
    rmp_serde::encode::write_named(&mut bytes, value).expect("writing to memory cannot fail");
    bytes
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    check_shape(bytes)?;
    decode_checked(bytes)
}

/// Decodes bytes that have passed [`decode`] as another type.
pub(crate) fn decode_checked<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    rmp_serde::from_slice(bytes).map_err(malformed)
}

/// A typed decode does not count the nesting of enums and ignores trailing bytes, so both are checked first.
fn check_shape(bytes: &[u8]) -> Result<(), Refusal> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_DEPTH);
    IgnoredAny::deserialize(&mut decoder).map_err(malformed)?;
    // This decoder does not say where it stands, but only at the end is there no marker to read.
    match u8::deserialize(&mut decoder) {
        Err(rmp_serde::decode::Error::InvalidMarkerRead(_)) => Ok(()),
        _ => Err(Refusal::new(Cause::Malformed, "bytes follow the MessagePack value")),
    }
}

fn malformed(error: rmp_serde::decode::Error) -> Refusal {
    match error {
        rmp_serde::decode::Error::DepthLimitExceeded => {
            Refusal::new(Cause::TooDeep, format!("nested more than {MAX_DEPTH} levels deep"))
        }
        error => Refusal::new(Cause::Malformed, error.to_string()),
    }
}

//! Encodes and decodes MessagePack with named keys, and adds the checks that `rmp_serde` lacks.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::{Cause, Refusal};

/// Enough for the deepest payload that `limits.depth` can allow, inside the deepest envelope.
const MAX_DEPTH: usize = 120;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    encode_with_capacity(1000, value)
}

/// `size` is an estimate of the encoded length. A good one saves reallocations.
pub(super) fn encode_with_capacity(size: usize, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size);
    rmp_serde::encode::write_named(&mut bytes, value).expect("writing to memory cannot fail");
    bytes
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    check_structure(bytes)?;
    decode_checked(bytes)
}

/// Decodes without the checks, for bytes that [`decode`] has already accepted as another type.
pub(crate) fn decode_checked<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    rmp_serde::from_slice(bytes).map_err(malformed)
}

/// A typed decode does not count the nesting of enums and ignores trailing bytes, so both are checked first.
fn check_structure(bytes: &[u8]) -> Result<(), Refusal> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_DEPTH);
    IgnoredAny::deserialize(&mut decoder).map_err(malformed)?;
    // The decoder does not expose its position. So read once more: only at the end is there no marker to read.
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

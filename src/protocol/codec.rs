//! MessagePack with named keys, and the guards that its decoder lacks.

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{Cause, Refusal};

/// Room for the deepest payload that `limits.depth` can allow, inside the deepest envelope.
const MAX_DEPTH: usize = 120;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("writing to memory cannot fail")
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
fn check_shape(mut bytes: &[u8]) -> Result<(), Refusal> {
    let mut decoder = rmp_serde::Deserializer::new(&mut bytes);
    decoder.set_max_depth(MAX_DEPTH);
    <IgnoredAny as serde::Deserialize>::deserialize(&mut decoder).map_err(malformed)?;
    match bytes.len() {
        0 => Ok(()),
        extra => Err(Refusal::new(Cause::Malformed, format!("{extra} bytes follow the MessagePack value"))),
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

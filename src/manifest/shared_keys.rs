//! The keys that mean the same in several tables: `accepts`, `produces`, `timeout` and `max_attempts`.

use std::num::NonZeroU32;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::contract::{AcceptedVersions, Catalog};
use crate::spec::{AttemptPolicy, DefinitionError, HumanDuration, Interface, resolve_contract};

/// Reads a list of strings, or a single string as a list of one.
pub(super) fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(one) => Ok(vec![one]),
        many => Vec::deserialize(many).map_err(|_| serde::de::Error::custom("expected a string, or a list of strings")),
    }
}

/// Fills in the defaults of `timeout` and `max_attempts`.
pub(super) fn attempt_policy(
    timeout: Option<HumanDuration>,
    max_attempts: Option<NonZeroU32>,
) -> Result<AttemptPolicy, DefinitionError> {
    let timeout = timeout.unwrap_or(HumanDuration::secs(300));
    if timeout.0.is_zero() {
        let remedy = "set a `timeout` such as \"5m\"";
        return Err(DefinitionError::new(&["timeout"], "no task can finish in no time", remedy));
    }
    Ok(AttemptPolicy { timeout, max_attempts: max_attempts.map_or(3, NonZeroU32::get) })
}

/// Looks up the contracts that `accepts` and `produces` name. The caller adds the table's `session_state`.
pub(super) fn resolve_interface(
    catalog: &Catalog,
    description: &str,
    accepts: &[String],
    produces: Option<&str>,
) -> Result<Interface, DefinitionError> {
    let resolve = |key: &str, text: &str| resolve_contract(catalog, key, text).cloned();
    let accepted = accepts.iter().map(|text| resolve("accepts", text)).collect::<Result<Vec<_>, _>>()?;
    Ok(Interface {
        description: description.to_owned(),
        accepts: AcceptedVersions::new(catalog, &accepted),
        produces: produces.map(|text| resolve("produces", text)).transpose()?,
        session_state: Map::new(),
        per_key: None,
    })
}

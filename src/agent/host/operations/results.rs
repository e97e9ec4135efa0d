//! Reads the stored result of a call as the contract that its target has today. No I/O.

use serde_json::Value;

use crate::contract::{Catalog, Contract};
use crate::protocol::{ContractId, ErrorClass, Mismatch, Side, TaskError, Violation, code};

/// The error for a result that the handler cannot read. It goes to a person, who can retry after a deploy.
pub(crate) fn unreadable_result(name: &str, violation: Violation) -> TaskError {
    let message = format!("the result of the operation `{name}` cannot be read: {violation}");
    TaskError {
        violation: Some(Box::new(violation)),
        ..TaskError::new(ErrorClass::ContractViolation, code::UNREADABLE_RESULT, message)
    }
}

/// Fills in defaults and applies migrations. `today` is a later version of the contract that `value` was stored as.
pub(crate) fn read_as(
    catalog: &Catalog,
    stored: &ContractId,
    today: &Contract,
    mut value: Value,
) -> Result<Value, Violation> {
    let mut major = stored.version.major;
    while major < today.id.version.major
        && let from = catalog.newest_of(&stored.name, major)
        && let Some(migration) = catalog.migration_from(from.map_or(stored, |from| &from.id))
        && (major + 1..=today.id.version.major).contains(&migration.to)
    {
        if let Some(from) = from {
            from.schema.fill_defaults(&mut value);
        }
        value = (migration.apply)(value).map_err(|why| {
            let expected = format!("a payload that migration {}/{major}-to-{} can lift", stored.name, migration.to);
            Violation::new(Side::Output, Some(&today.id), vec![Mismatch::new("$", expected, why)])
        })?;
        major = migration.to;
    }
    today.schema.fill_defaults(&mut value);
    if stored.version.major != today.id.version.major {
        today.check(Side::Output, &value)?;
    }
    Ok(value)
}

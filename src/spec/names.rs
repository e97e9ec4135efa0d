//! The rules for names in the manifest, and for the names of environment variables.

use super::DefinitionError;

/// Checks the name of `what`, such as "a step". Names become parts of subjects, of stream names and of file names, so
/// they are limited to characters that are safe in all three.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), DefinitionError> {
    let safe = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if safe && (1..=48).contains(&name.len()) && !name.starts_with('-') {
        return Ok(());
    }
    let remedy = "use 1 to 48 letters, digits, `_` and `-`, starting with anything but `-`";
    Err(DefinitionError::new(&[], format!("`{name}` cannot be the name of {what}"), remedy))
}

/// Checks that an entry of `key` is the name of a variable. The error does not quote the entry, since it may be a
/// secret that was written in the wrong place.
pub(crate) fn check_variable(key: &str, name: &str) -> Result<(), DefinitionError> {
    if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Ok(());
    }
    let remedy = "use only letters, digits and `_`; the value of a secret does not belong in the manifest";
    Err(DefinitionError::new(&[key], format!("`{key}` has an entry that is not a variable's name"), remedy))
}

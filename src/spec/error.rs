//! [`DefinitionError`], the error of every check in this module.

use crate::error::Error;

/// An error in a definition, with the keys that lead to it in the manifest.
///
/// A check starts the path at the table that it was given. Each caller puts its own keys in front with
/// [`Self::within`], and the manifest finally turns the whole path into a line number.
#[derive(Debug)]
pub(crate) struct DefinitionError {
    pub path: Vec<String>,
    pub error: Error,
}

impl DefinitionError {
    pub fn new(path: &[&str], cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { path: path.iter().map(|key| (*key).to_owned()).collect(), error: Error::usage(cause).help(remedy) }
    }

    /// Puts the keys of the enclosing tables in front of the path.
    pub fn within(mut self, outer: &[&str]) -> Self {
        self.path.splice(0..0, outer.iter().map(|key| (*key).to_owned()));
        self
    }
}

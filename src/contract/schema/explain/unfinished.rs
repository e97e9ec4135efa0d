//! Tells a match that the regex engine could not finish from one that failed.
//!
//! The engine gives up on a pattern with a lookaround or a backreference after a million backtracking steps. The
//! validator then passes the value only if it would pass either way, and a refusal does not say whether the engine gave
//! up.

use jsonschema::ValidationError;
use jsonschema::error::ValidationErrorKind;
use serde_json::Value;

use super::{MAX_TRIES, Report};
use crate::contract::schema::words::brief;
use crate::contract::schema::{Node, Shape};
use crate::json::{EXCERPT, field_path};
use crate::protocol::Mismatch;
use crate::text::clip;

/// Each method that returns a `bool` says whether it found such a match, and has then reported it.
impl Report<'_> {
    pub(super) fn unfinished_string(&mut self, nodes: &[Node<'_>], text: &Value, path: &str) -> bool {
        let mut errors = nodes.iter().filter_map(|node| node.validator()?.validate(text).err());
        self.schema.0.index.has_patterns && errors.any(|error| self.unfinished_match(&error, None, text, path))
    }

    pub(super) fn unfinished_name(&mut self, shape: &Shape<'_>, name: &str, parent: &str) -> bool {
        let rules = shape.children("propertyNames");
        if !shape.has_patterned_fields() && rules.is_empty() {
            return false;
        }
        let path = field_path(parent, name);
        let name = Value::from(name);
        for (pattern, validator) in shape.parts.iter().flat_map(|part| part.name_patterns()) {
            if validator.validate(&name).is_err_and(|error| self.unfinished_match(&error, Some(pattern), &name, &path))
            {
                return true;
            }
        }
        self.unfinished_string(&rules, &name, &path)
    }

    /// Keeps what `explain` reports if unfinished matches are all that it finds.
    pub(super) fn if_only_unfinished(&mut self, explain: impl FnOnce(&mut Self)) -> bool {
        if !self.schema.0.index.has_patterns || self.probes >= MAX_TRIES {
            return false;
        }
        self.probes += 1;
        let mut trial = self.trial();
        explain(&mut trial);
        self.probes = trial.probes;
        let only_unfinished = trial.found.is_empty() && !trial.unfinished.is_empty();
        if only_unfinished {
            self.adopt(trial);
        }
        only_unfinished
    }

    /// Reports `error` if it says that the engine gave up. Without a `pattern`, the message names the one that `error`
    /// points at.
    pub(super) fn unfinished_match(
        &mut self,
        error: &ValidationError<'_>,
        pattern: Option<&str>,
        value: &Value,
        path: &str,
    ) -> bool {
        let ValidationErrorKind::BacktrackLimitExceeded { error: limit } = error.kind() else { return false };
        let place = error.schema_path().as_str();
        let pattern = match pattern.or_else(|| self.schema.json().pointer(place)?.as_str()) {
            Some(pattern) => format!("/{}/", clip(pattern, EXCERPT)),
            None => format!("at #{place}"),
        };
        let expected = format!("a value that the regex engine can check against the pattern {pattern}");
        let actual = format!(
            "{}, which may be right, but the engine reached its limit ({limit}); \
             send less text, or write the pattern without lookarounds and backreferences",
            brief(value)
        );
        self.add_unfinished(Mismatch::new(path, expected, actual));
        true
    }

    pub(super) fn add_unfinished(&mut self, mismatch: Mismatch) {
        if !self.is_full() && !self.unfinished.contains(&mismatch) {
            self.unfinished.push(mismatch);
        }
    }
}

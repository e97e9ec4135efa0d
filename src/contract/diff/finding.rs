//! A finding: one difference between two schemas, with its effect when the reader gets the writer's payloads.

use super::Verdict;
use crate::json::field_path;

/// Where in a payload a difference is.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub(super) path: String,
    /// Which branch of a union the path leads through, such as `kind is "refund"`.
    pub(super) variant: Option<String>,
}

impl Place {
    pub(super) fn root() -> Place {
        Place { path: "$".to_owned(), variant: None }
    }

    pub(super) fn field(&self, name: &str) -> Place {
        Place { path: field_path(&self.path, name), variant: self.variant.clone() }
    }

    pub(super) fn suffixed(&self, suffix: &str) -> Place {
        Place { path: format!("{}{suffix}", self.path), variant: self.variant.clone() }
    }

    pub(super) fn finding(
        &self,
        topic: Topic,
        verdict: Verdict,
        writer: impl ToString,
        reader: impl ToString,
    ) -> Finding {
        Finding {
            place: self.clone(),
            topic,
            verdict,
            writer: writer.to_string(),
            reader: reader.to_string(),
            refused: None,
        }
    }
}

#[derive(Clone)]
pub(super) struct Finding {
    pub(super) place: Place,
    pub(super) topic: Topic,
    pub(super) verdict: Verdict,
    /// What each side says on the topic. The opposite walk uses the same words, which is how findings pair up.
    pub(super) writer: String,
    pub(super) reader: String,
    /// The writer's values that the reader does not take. They are named apart, because `writer` may cut a long list
    /// short.
    pub(super) refused: Option<String>,
}

impl Finding {
    pub(super) fn with_refused(self, refused: String) -> Finding {
        Finding { refused: Some(refused), ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    Type,
    Values,
    /// The writer has an alternative that the reader lacks.
    Variant,
    /// Both declare the field, and only the reader requires it.
    Required,
    /// Only one side declares the field.
    Field {
        owner: Owner,
        required: bool,
        deprecated: bool,
    },
    /// Whether undeclared fields are allowed.
    Openness,
    Bound,
    Pattern,
    Format,
    Default,
    /// Something that is not modelled.
    Rule,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Owner {
    Writer,
    Reader,
}

pub(super) fn worst(findings: &[Finding]) -> Verdict {
    Verdict::worst(findings.iter().map(|finding| finding.verdict))
}

/// Turns `Breaks` into `Undecided`. It is for a comparison that ignored something which might rule out the failing
/// payloads.
pub(super) fn mark_undecided(findings: &mut [Finding]) {
    for finding in findings {
        finding.verdict = finding.verdict.min(Verdict::Undecided);
    }
}

//! The paths in the steps of a migration, such as `claims[].source` and `labels["app.name"]`.

use std::fmt;
use std::ops::Deref;

use serde_json::Value;

use crate::contract::schema::words::brief;
use crate::json::field_path;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Segment {
    Field(String),
    /// `[]`: every item of an array.
    Each,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Path(Vec<Segment>);

impl Path {
    pub(super) fn parse(json: &Value) -> Result<Path, String> {
        json.as_str().and_then(parse_segments).map(Path).ok_or_else(|| {
            format!(
                "{} is not a path; write a string of names joined by dots, with [] for every item of an array \
                 and [\"a.b\"] for a name with a dot, a bracket or a star",
                brief(json)
            )
        })
    }

    pub(super) fn join(head: &[Segment], tail: &[Segment]) -> Path {
        Path([head, tail].concat())
    }

    /// The part up to and including the last `[]`, and the field names after it.
    pub(super) fn split_at_last_each(&self) -> (&[Segment], Vec<&str>) {
        let scope_length = self.iter().rposition(|segment| *segment == Segment::Each).map_or(0, |at| at + 1);
        let (scope, rest) = self.split_at(scope_length);
        (scope, rest.iter().filter_map(Segment::name).collect())
    }
}

impl Segment {
    pub(super) fn name(&self) -> Option<&str> {
        match self {
            Segment::Field(name) => Some(name),
            Segment::Each => None,
        }
    }
}

fn parse_segments(text: &str) -> Option<Vec<Segment>> {
    // A leading `$` is optional, so that a path can be pasted from a diff.
    let text = match text.strip_prefix('$') {
        Some(rest) if rest.is_empty() || rest.starts_with(['.', '[']) => rest.to_owned(),
        _ if text.starts_with('[') => text.to_owned(),
        _ => format!(".{text}"),
    };
    let mut rest = text.as_str();
    let mut segments = Vec::new();
    while !rest.is_empty() {
        if let Some(after) = rest.strip_prefix("[]") {
            segments.push(Segment::Each);
            rest = after;
        } else if let Some(after) = rest.strip_prefix('[') {
            let mut quoted = serde_json::Deserializer::from_str(after).into_iter::<String>();
            segments.push(Segment::Field(quoted.next()?.ok()?));
            rest = after[quoted.byte_offset()..].strip_prefix(']')?;
        } else {
            let after = rest.strip_prefix('.')?;
            let (name, after) = after.split_at(after.find(['.', '[', ']']).unwrap_or(after.len()));
            // Taken as a name, a star that was meant as a wildcard would silently match nothing.
            if name.is_empty() || name == "*" {
                return None;
            }
            segments.push(Segment::Field(name.to_owned()));
            rest = after;
        }
    }
    Some(segments)
}

impl Deref for Path {
    type Target = [Segment];
    fn deref(&self) -> &[Segment] {
        &self.0
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut path = "$".to_owned();
        for segment in self.iter() {
            match segment {
                Segment::Field(name) => path = field_path(&path, name),
                Segment::Each => path.push_str("[]"),
            }
        }
        f.write_str(&path)
    }
}

//! Migration files, which convert a payload from one major version of a contract to another by a list of steps.
//!
//! This file parses them, with `path` for the paths in a step. `apply` runs the steps on a payload, and `lint` checks
//! them against the two schemas. A new operation needs an entry in `OPERATIONS`, an `Action` that `Step::parse` makes,
//! and a case for that action in both `apply` and `lint`.

mod apply;
mod lint;
mod path;

#[cfg(test)]
mod tests;

use std::fmt;

use serde_json::{Map, Value};

use self::path::{Path, Segment};
use super::schema::words::{brief, either, nearest};

/// The version of the file format that this build reads.
const FORMAT: u64 = 1;

/// Each operation, with the other key that it takes.
const OPERATIONS: [(&str, Option<&str>); 5] =
    [("rename", Some("to")), ("move", Some("to")), ("set", Some("value")), ("default", Some("value")), ("drop", None)];

/// A parsed migration file. It is parsed when the manifest is loaded, and then applied to each payload of the old
/// version.
#[derive(Clone, Debug)]
pub(crate) struct DeclarativeMigration {
    steps: Vec<Step>,
}

#[derive(Clone, Debug)]
struct Step {
    /// Its place in the file, counted from 1.
    number: usize,
    operation: &'static str,
    path: Path,
    action: Action,
}

#[derive(Clone, Debug)]
enum Action {
    /// A rename is a move within one object.
    MoveTo(Path),
    Set(Value),
    Default(Value),
    Drop,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} ({} {})", self.number, self.operation, self.path)
    }
}

impl DeclarativeMigration {
    pub(crate) fn parse(json: &Value) -> Result<DeclarativeMigration, String> {
        const EXAMPLE: &str = r#"{"steps": [{"rename": "old", "to": "new"}]}"#;
        let file = json.as_object().ok_or_else(|| format!("a migration looks like {EXAMPLE}, not {}", brief(json)))?;
        // The format comes first, since a newer file may well have keys that are unknown here.
        if let Some(format) = file.get("format") {
            match format.as_u64() {
                Some(FORMAT) => {}
                Some(newer) if newer > FORMAT => {
                    return Err(format!(
                        "the migration has format {newer}, but this Muster reads {FORMAT}; upgrade Muster"
                    ));
                }
                _ => return Err(format!("`format` is {}; write {FORMAT}, or leave it out", brief(format))),
            }
        }
        refuse_unknown(file, &["format", "steps", "description"])?;
        let steps = file.get("steps").and_then(Value::as_array);
        let steps = steps.ok_or_else(|| format!("a migration needs an array `steps`, as in {EXAMPLE}"))?;
        let parse = |(json, number)| Step::parse(json, number).map_err(|cause| format!("step {number}: {cause}"));
        Ok(DeclarativeMigration { steps: steps.iter().zip(1..).map(parse).collect::<Result<_, _>>()? })
    }
}

impl Step {
    fn parse(json: &Value, number: usize) -> Result<Step, String> {
        let step = json.as_object();
        let step =
            step.ok_or_else(|| format!(r#"a step is an object such as {{"drop": "old"}}, not {}"#, brief(json)))?;
        let mut named = OPERATIONS.into_iter().filter(|(operation, _)| step.contains_key(*operation));
        let Some((operation, argument)) = named.next() else {
            let operations = OPERATIONS.map(|(operation, _)| operation);
            refuse_unknown(step, &[&operations[..], &["to", "value", "description"]].concat())?;
            return Err(format!("no operation; add {}", either(operations.map(|name| format!("`{name}`")))));
        };
        if let Some((second, _)) = named.next() {
            return Err(format!("both `{operation}` and `{second}`; give each a step of its own"));
        }
        refuse_unknown(step, &[operation].into_iter().chain(argument).chain(["description"]).collect::<Vec<_>>())?;
        let get = |key: &str| step.get(key).ok_or_else(|| format!("`{operation}` needs `{key}`; add it"));
        let path = Path::parse(get(operation)?)?;
        if operation != "move" && !matches!(path.last(), Some(Segment::Field(_))) {
            return Err(format!(
                "`{operation}` works on a field, and {path} is none; end the path with a field's name"
            ));
        }
        let action = match operation {
            "rename" => move_to(&path, renamed(&path, &Path::parse(get("to")?)?)?)?,
            "move" => move_to(&path, Path::parse(get("to")?)?)?,
            "set" => Action::Set(get("value")?.clone()),
            "default" => Action::Default(get("value")?.clone()),
            _ => Action::Drop,
        };
        Ok(Step { number, operation, path, action })
    }
}

/// The path that `path` has once its last field is called `name`.
fn renamed(path: &Path, name: &Path) -> Result<Path, String> {
    match name[..] {
        [Segment::Field(_)] => Ok(Path::join(&path[..path.len() - 1], name)),
        _ => {
            Err(r#"the `to` of `rename` is one name; use `move` for a path, or ["a.b"] for a name with a dot"#
                .to_owned())
        }
    }
}

fn move_to(from: &Path, to: Path) -> Result<Action, String> {
    if *from == to {
        return Err(format!("{from} would stay where it is; correct `to`, or remove the step"));
    }
    if from.split_at_last_each().0 != to.split_at_last_each().0 {
        return Err(format!(
            "{from} and {to} are not in the same array item; keep both paths alike up to the last `[]`, \
             and move the array itself in a step of its own"
        ));
    }
    Ok(Action::MoveTo(to))
}

fn refuse_unknown(object: &Map<String, Value>, known: &[&str]) -> Result<(), String> {
    let Some(key) = object.keys().find(|key| !known.contains(&key.as_str())) else { return Ok(()) };
    Err(match nearest(key, known.iter().copied()) {
        Some(meant) => format!("unknown key `{key}`; did you mean `{meant}`?"),
        None => format!("unknown key `{key}`; use {}", either(known.iter().map(|key| format!("`{key}`")))),
    })
}

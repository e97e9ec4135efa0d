//! Runs the steps of a migration on a payload.

use serde_json::{Map, Value};

use super::path::Segment;
use super::{Action, DeclarativeMigration, Step};
use crate::contract::schema::words::brief;
use crate::json::field_path;

/// A migration may add as many bytes of memory as the payload takes, plus this many. The limit is needed because a step
/// with `[]` in its path adds its value to every item, so a small payload can grow a thousandfold.
const MAX_ADDED_BYTES: usize = 256 << 20;

impl DeclarativeMigration {
    /// Runs the steps in order. Only `set` and `drop` discard anything. The caller validates the result.
    pub(crate) fn apply(&self, value: Value) -> Result<Value, String> {
        self.apply_within(value, MAX_ADDED_BYTES)
    }

    pub(super) fn apply_within(&self, mut value: Value, max_added_bytes: usize) -> Result<Value, String> {
        let mut bytes_left = max_added_bytes + footprint(&value);
        for step in &self.steps {
            let (scope, names) = step.path.split_at_last_each();
            bytes_left = bytes_left.checked_sub(step.growth(&mut value)).ok_or_else(|| {
                format!(
                    "{step}: it would add more than {} MiB in memory; send fewer items at once",
                    max_added_bytes >> 20
                )
            })?;
            for_each_in_scope(&mut value, scope, "$", &mut |item, at| step.run(item, &names, at))
                .map_err(|cause| format!("{step}: {cause}"))?;
        }
        Ok(value)
    }
}

/// About how many bytes a value takes in memory.
fn footprint(value: &Value) -> usize {
    let inside = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(footprint).sum(),
        Value::Object(fields) => fields.iter().map(|(name, value)| field_footprint(name) + footprint(value)).sum(),
        _ => 0,
    };
    size_of::<Value>() + inside
}

fn field_footprint(name: &str) -> usize {
    size_of::<Value>() + name.len()
}

impl Step {
    /// About how many bytes of memory this step would add. It changes nothing.
    fn growth(&self, payload: &mut Value) -> usize {
        let (Action::Set(value) | Action::Default(value)) = &self.action else { return 0 };
        let (scope, names) = self.path.split_at_last_each();
        let added = footprint(value) + names.iter().map(|name| field_footprint(name)).sum::<usize>();
        let mut total = 0_usize;
        // A path that does not fit the payload is reported when the step runs.
        let _ = for_each_in_scope(payload, scope, "$", &mut |item, _| {
            let present = names.iter().try_fold(&*item, |value, name| value.get(name)).is_some();
            if !present || matches!(self.action, Action::Set(_)) {
                total = total.saturating_add(added);
            }
            Ok(())
        });
        total
    }

    fn run(&self, item: &mut Value, names: &[&str], at: &str) -> Result<(), String> {
        match &self.action {
            Action::MoveTo(to) => move_value(item, names, &to.split_at_last_each().1, at)?,
            Action::Set(value) => {
                if let Some((fields, name)) = parent(item, names, at, IfMissing::Create)? {
                    fields.insert(name.to_owned(), value.clone());
                }
            }
            Action::Default(value) => {
                if let Some((fields, name)) = parent(item, names, at, IfMissing::Skip)? {
                    fields.entry(name).or_insert_with(|| value.clone());
                }
            }
            Action::Drop => {
                if let Some((fields, name)) = parent(item, names, at, IfMissing::Skip)? {
                    fields.shift_remove(name);
                }
            }
        }
        Ok(())
    }
}

/// Calls `run` on every value that `scope` leads to, with its path. Null counts as absent, because generated code
/// writes a missing optional value as null.
fn for_each_in_scope(
    value: &mut Value,
    scope: &[Segment],
    at: &str,
    run: &mut dyn FnMut(&mut Value, &str) -> Result<(), String>,
) -> Result<(), String> {
    match (scope, value) {
        (_, Value::Null) => Ok(()),
        ([], value) => run(value, at),
        ([Segment::Each, rest @ ..], Value::Array(items)) => {
            for (position, item) in items.iter_mut().enumerate() {
                for_each_in_scope(item, rest, &format!("{at}[{position}]"), run)?;
            }
            Ok(())
        }
        ([Segment::Field(name), rest @ ..], Value::Object(fields)) => {
            fields.get_mut(name).map_or(Ok(()), |field| for_each_in_scope(field, rest, &field_path(at, name), run))
        }
        ([Segment::Each, ..], other) => Err(wrong_type(at, "an array", other)),
        (_, other) => Err(wrong_type(at, "an object", other)),
    }
}

/// What to do when an object on the way to a field is absent.
#[derive(Clone, Copy, PartialEq)]
enum IfMissing {
    Create,
    Skip,
}

/// An object, and the name of a field that it may or may not have.
type FieldOf<'v, 'n> = (&'v mut Map<String, Value>, &'n str);

/// The object that holds the last of `names`, and that name.
fn parent<'v, 'n>(
    mut value: &'v mut Value,
    names: &[&'n str],
    at: &str,
    if_missing: IfMissing,
) -> Result<Option<FieldOf<'v, 'n>>, String> {
    for (depth, name) in names.iter().enumerate() {
        let fields = match value {
            Value::Object(fields) => fields,
            Value::Null if if_missing == IfMissing::Skip => break,
            other => return Err(wrong_type(&path_below(at, &names[..depth]), "an object", other)),
        };
        if depth + 1 == names.len() {
            return Ok(Some((fields, name)));
        }
        if if_missing == IfMissing::Skip && !fields.contains_key(*name) {
            break;
        }
        value = fields.entry(*name).or_insert_with(|| Map::new().into());
    }
    Ok(None)
}

/// Moves a value within `item`. It does nothing if the value is absent, and fails rather than overwrite a different
/// one.
fn move_value(item: &mut Value, from: &[&str], to: &[&str], at: &str) -> Result<(), String> {
    let taken = match from {
        [] => Some(std::mem::replace(item, Map::new().into())),
        _ => parent(item, from, at, IfMissing::Skip)?.and_then(|(fields, name)| fields.shift_remove(name)),
    };
    let Some(taken) = taken else { return Ok(()) };
    let target = match parent(item, to, at, IfMissing::Create)? {
        Some((fields, name)) if !fields.contains_key(name) => {
            fields.insert(name.to_owned(), taken);
            return Ok(());
        }
        Some((fields, name)) => &mut fields[name],
        None => item,
    };
    // A move from `a.b` to `a` may replace the object `a`, if `b` was all that it held.
    let emptied = from.strip_prefix(to).is_some_and(|inner| is_empty_wrapper(target, inner));
    if !emptied && *target != taken {
        return Err(format!(
            "{} already holds {}, which {} would overwrite; move or drop that in an earlier step",
            path_below(at, to),
            brief(target),
            brief(&taken)
        ));
    }
    *target = taken;
    Ok(())
}

/// Whether `value` holds nothing but the objects that led to the field `names`, which has been taken out.
fn is_empty_wrapper(value: &Value, names: &[&str]) -> bool {
    let (Value::Object(fields), [next, rest @ ..]) = (value, names) else { return false };
    fields.iter().all(|(name, field)| name == next && is_empty_wrapper(field, rest))
}

/// The path of the field that `names` lead to from the path `at`.
fn path_below(at: &str, names: &[&str]) -> String {
    names.iter().fold(at.to_owned(), |path, name| field_path(&path, name))
}

fn wrong_type(at: &str, needed: &str, found: &Value) -> String {
    format!("the path needs {at} to be {needed}, but it is {}; correct the path or the payload", brief(found))
}

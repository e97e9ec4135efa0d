//! Finds the mistakes in a migration that the two schemas alone reveal. Those that depend on the payload are left out.

use indexmap::IndexSet;

use super::path::{Path, Segment};
use super::{Action, DeclarativeMigration, Step};
use crate::contract::schema::words::nearest;
use crate::contract::schema::{Kinds, Node, Schema, Shape};

/// A limit is needed because definitions that share other definitions have exponentially many paths.
const MAX_PATHS: usize = 10_000;

impl DeclarativeMigration {
    pub(crate) fn lint(&self, from: &Schema, to: &Schema) -> Vec<String> {
        let mut errors = Vec::new();
        self.check_steps(from, to, &mut errors);
        self.check_required(from, to, &mut errors);
        self.check_left_behind(from, to, &mut errors);
        errors
    }

    /// Checks that each step reads a field that can exist, or writes one that the new schema declares.
    fn check_steps(&self, from: &Schema, to: &Schema, errors: &mut Vec<String>) {
        for (done, step) in self.steps.iter().enumerate() {
            if step.reads_its_path() && !may_exist(&step.path, &self.steps[..done], from) {
                errors.push(if may_hold(from, &step.path) {
                    format!("{step}: an earlier step has taken that field away; reorder the steps or correct the path")
                } else {
                    let remedy = spelling_hint(from, &step.path).unwrap_or_else(|| "correct the path".to_owned());
                    format!("{step}: the old schema does not declare that field and no earlier step makes it; {remedy}")
                });
            }
            if !step.reads_its_path()
                && let Some(path) = destination(&step.path, &self.steps[done + 1..])
                && !may_hold(to, &path)
            {
                let remedy = spelling_hint(to, &path).unwrap_or_else(|| "correct the path".to_owned());
                errors.push(format!("{step}: the new schema does not declare {path}; {remedy}"));
            }
        }
    }

    /// Checks that each field that the new schema requires comes from somewhere.
    fn check_required(&self, from: &Schema, to: &Schema, errors: &mut Vec<String>) {
        for Field { path, required } in fields(to) {
            let parent = &path[..path.len() - 1];
            if required && may_exist(parent, &self.steps, from) && !may_exist(&path, &self.steps, from) {
                errors.push(format!(
                    "the new schema requires {path}, but neither the old schema nor a step provides it; \
                     add a rename, move, set or default step"
                ));
            }
        }
    }

    /// Checks that each old field is dropped, or ends up where the new schema declares one.
    fn check_left_behind(&self, from: &Schema, to: &Schema, errors: &mut Vec<String>) {
        let mut reported: Vec<Path> = Vec::new();
        let old = fields(from);
        for Field { path, .. } in &old {
            let Some(end) = destination(path, &self.steps).filter(|end| !may_hold(to, end)) else { continue };
            if reported.iter().any(|parent| path.starts_with(parent)) {
                continue;
            }
            // If the steps move or drop fields of this object, those are checked one by one. The object that is left is
            // reported only if the new schema forbids it.
            let is_taken_out = |inner: &Field| {
                inner.path.starts_with(path)
                    && !destination(&inner.path, &self.steps).is_some_and(|at| at.starts_with(&end))
            };
            if old.iter().any(is_taken_out) && !forbids_undeclared(to, &end) {
                continue;
            }
            let remedy = spelling_hint(to, &end).unwrap_or_else(|| "rename, move or drop it".to_owned());
            errors.push(if end == *path {
                format!(
                    "the new schema does not know the old field {path}, and no step renames, moves or drops it; \
                     {remedy}"
                )
            } else {
                format!("the old field {path} ends up at {end}, which the new schema does not know; {remedy}")
            });
            reported.push(path.clone());
        }
    }
}

impl Step {
    /// Whether the step's path is a source rather than a target.
    fn reads_its_path(&self) -> bool {
        matches!(self.action, Action::MoveTo(_) | Action::Drop)
    }
}

/// Whether some old payload could have something at `path` once `steps` have run.
fn may_exist(path: &[Segment], steps: &[Step], old: &Schema) -> bool {
    let Some((step, earlier)) = steps.split_last() else { return may_hold(old, path) };
    let inside = path.starts_with(&step.path);
    let made = match &step.action {
        Action::MoveTo(to) => match path.strip_prefix(&to[..]) {
            Some(rest) => may_exist(&Path::join(&step.path, rest), earlier, old),
            None => to.starts_with(path),
        },
        Action::Set(_) => inside || step.path.starts_with(path),
        Action::Default(_) => inside,
        Action::Drop => false,
    };
    made || (!inside && may_exist(path, earlier, old))
}

/// Where the value at `path` is after `steps`; `None` when one of them discards it on purpose.
fn destination(path: &Path, steps: &[Step]) -> Option<Path> {
    steps.iter().try_fold(path.clone(), |path, step| match (&step.action, path.strip_prefix(&step.path[..])) {
        (Action::MoveTo(to), Some(rest)) => Some(Path::join(to, rest)),
        // A move from `a.b` to `a` replaces the object `a`.
        (Action::MoveTo(to), None) if path.starts_with(to) && step.path.starts_with(&path) => None,
        (Action::Drop | Action::Set(_), Some(_)) => None,
        _ => Some(path),
    })
}

/// The alternatives that the schema has at `path`; `None` when it leaves that open.
fn shapes_at<'a>(schema: &'a Schema, path: &[Segment]) -> Option<Vec<Shape<'a>>> {
    if schema.unsupported_feature().is_some() {
        return None;
    }
    let mut shapes = Shape::all(&[schema.root()])?;
    for segment in path {
        let mut next = Vec::new();
        for shape in &shapes {
            match segment {
                Segment::Field(name) if shape.kinds.meets(Kinds::OBJECT) => {
                    if shape.names().contains(name.as_str()) || shape.is_map() {
                        next.extend(Shape::all(&shape.field(name))?);
                    } else if shape.rules(Kinds::OBJECT).next().is_some() {
                        return None;
                    }
                }
                Segment::Each if shape.kinds.meets(Kinds::ARRAY) => {
                    for position in 0..=shape.prefix_len() {
                        next.extend(Shape::all(&shape.item(position))?);
                    }
                }
                _ => {}
            }
        }
        if next.len() > MAX_PATHS {
            return None;
        }
        shapes = next;
    }
    Some(shapes)
}

/// Whether the schema declares `path`, or leaves that open.
fn may_hold(schema: &Schema, path: &[Segment]) -> bool {
    shapes_at(schema, path).is_none_or(|shapes| !shapes.is_empty())
}

/// Whether the schema forbids undeclared fields in the object that would hold `path`.
fn forbids_undeclared(schema: &Schema, path: &[Segment]) -> bool {
    let parents = path.split_last().and_then(|(_, parent)| shapes_at(schema, parent));
    parents.is_some_and(|parents| parents.iter().all(|parent| !parent.kinds.meets(Kinds::OBJECT) || parent.is_closed()))
}

fn spelling_hint(schema: &Schema, path: &[Segment]) -> Option<String> {
    let (last, parent) = path.split_last()?;
    let meant = nearest(last.name()?, shapes_at(schema, parent)?.iter().flat_map(Shape::names))?;
    Some(format!("did you mean `{meant}`?"))
}

struct Field {
    path: Path,
    /// Whether every alternative requires it and gives it no default.
    required: bool,
}

/// The declared fields, parents first. A recursive definition is entered once.
fn fields(schema: &Schema) -> Vec<Field> {
    let mut found = Vec::new();
    collect(&[vec![schema.root()]], &Path::default(), &[], &mut found);
    found
}

/// Adds the fields below `path` to `found`. `choices` are the alternatives for the value there, and `trail` holds the
/// ids of the subschemas that are already entered.
fn collect(choices: &[Vec<Node<'_>>], path: &Path, trail: &[usize], found: &mut Vec<Field>) {
    let Some(shapes) = choices.iter().map(|nodes| Shape::all(nodes)).collect::<Option<Vec<_>>>() else { return };
    let shapes = shapes.concat();
    let ids: Vec<_> = shapes.iter().flat_map(|shape| &shape.parts).map(|part| part.id()).collect();
    if ids.is_empty() || ids.iter().any(|id| trail.contains(id)) || found.len() > MAX_PATHS {
        return;
    }
    let trail = [trail, &ids].concat();
    let objects: Vec<_> = shapes.iter().filter(|shape| shape.kinds.meets(Kinds::OBJECT)).collect();
    for name in objects.iter().flat_map(|shape| shape.names()).collect::<IndexSet<_>>() {
        let path = Path::join(path, &[Segment::Field(name.to_owned())]);
        let needs =
            |shape: &&Shape<'_>| shape.required().contains(name) && shape.field_annotation(name, "default").is_none();
        found.push(Field { path: path.clone(), required: objects.iter().all(needs) });
        let declaring = objects.iter().filter(|shape| shape.names().contains(name));
        collect(&declaring.map(|shape| shape.field(name)).collect::<Vec<_>>(), &path, &trail, found);
    }
    let lists = shapes.iter().filter(|shape| shape.kinds.meets(Kinds::ARRAY) && shape.prefix_len() == 0);
    collect(&lists.map(|shape| shape.item(0)).collect::<Vec<_>>(), &Path::join(path, &[Segment::Each]), &trail, found);
}

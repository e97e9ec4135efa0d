//! Faults of a migration that show in the two schemas alone. Whatever depends on the payload is left out.

use indexmap::IndexSet;

use super::path::{Path, Segment};
use super::{Action, DeclarativeMigration, Step};
use crate::contract::schema::words::nearest;
use crate::contract::schema::{Kinds, Node, Schema, Shape};

/// Definitions that share definitions have exponentially many paths.
const MAX_PATHS: usize = 10_000;

impl DeclarativeMigration {
    pub(crate) fn lint(&self, from: &Schema, to: &Schema) -> Vec<String> {
        let mut faults = Vec::new();
        self.check_steps(from, to, &mut faults);
        self.check_required(from, to, &mut faults);
        self.check_left_behind(from, to, &mut faults);
        faults
    }

    fn check_steps(&self, from: &Schema, to: &Schema, faults: &mut Vec<String>) {
        for (done, step) in self.steps.iter().enumerate() {
            if step.takes() && !may_exist(&step.path, &self.steps[..done], from) {
                faults.push(if may_hold(from, &step.path) {
                    format!("{step}: an earlier step has taken that field away; reorder the steps or correct the path")
                } else {
                    let remedy = hint(from, &step.path).unwrap_or_else(|| "correct the path".to_owned());
                    format!("{step}: the old schema does not declare that field and no earlier step makes it; {remedy}")
                });
            }
            let written = destination(&step.path, &self.steps[done + 1..]).filter(|_| !step.takes());
            if let Some(path) = written.filter(|path| !may_hold(to, path)) {
                let remedy = hint(to, &path).unwrap_or_else(|| "correct the path".to_owned());
                faults.push(format!("{step}: the new schema does not declare {path}; {remedy}"));
            }
        }
    }

    fn check_required(&self, from: &Schema, to: &Schema, faults: &mut Vec<String>) {
        for Field { path, required } in fields(to) {
            let parent = &path[..path.len() - 1];
            if required && may_exist(parent, &self.steps, from) && !may_exist(&path, &self.steps, from) {
                faults.push(format!(
                    "the new schema requires {path}, but neither the old schema nor a step provides it; \
                     add a rename, move, set or default step"
                ));
            }
        }
    }

    fn check_left_behind(&self, from: &Schema, to: &Schema, faults: &mut Vec<String>) {
        let mut reported: Vec<Path> = Vec::new();
        let old = fields(from);
        for Field { path, .. } in &old {
            let Some(end) = destination(path, &self.steps).filter(|end| !may_hold(to, end)) else { continue };
            if reported.iter().any(|parent| path.starts_with(parent)) {
                continue;
            }
            // An object that the steps take apart is judged by its fields; its shell matters only where it is refused.
            let leaves = |inner: &Field| {
                inner.path.starts_with(path)
                    && !destination(&inner.path, &self.steps).is_some_and(|at| at.starts_with(&end))
            };
            if old.iter().any(leaves) && !refuses(to, &end) {
                continue;
            }
            let remedy = hint(to, &end).unwrap_or_else(|| "rename, move or drop it".to_owned());
            faults.push(if end == *path {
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
    fn takes(&self) -> bool {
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
        // The wrapper that a value is lifted out of is replaced by it.
        (Action::MoveTo(to), None) if path.starts_with(to) && step.path.starts_with(&path) => None,
        (Action::Drop | Action::Set(_), Some(_)) => None,
        _ => Some(path),
    })
}

/// The alternatives that the schema has at `path`; `None` when it leaves that open.
fn shapes_at<'a>(schema: &'a Schema, path: &[Segment]) -> Option<Vec<Shape<'a>>> {
    let mut shapes = Shape::all(&[schema.root()]).filter(|_| schema.obstacle().is_none())?;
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
        shapes = Some(next).filter(|next| next.len() <= MAX_PATHS)?;
    }
    Some(shapes)
}

fn may_hold(schema: &Schema, path: &[Segment]) -> bool {
    shapes_at(schema, path).is_none_or(|shapes| !shapes.is_empty())
}

fn refuses(schema: &Schema, path: &[Segment]) -> bool {
    let parents = path.split_last().and_then(|(_, parent)| shapes_at(schema, parent));
    parents.is_some_and(|parents| parents.iter().all(|parent| !parent.kinds.meets(Kinds::OBJECT) || parent.is_closed()))
}

fn hint(schema: &Schema, path: &[Segment]) -> Option<String> {
    let (last, parent) = path.split_last()?;
    let meant = nearest(last.name()?, shapes_at(schema, parent)?.iter().flat_map(Shape::names))?;
    Some(format!("did you mean `{meant}`?"))
}

struct Field {
    path: Path,
    /// In every alternative, and with no default to fall back on.
    required: bool,
}

/// The declared fields, parents first. A recursive definition is entered once.
fn fields(schema: &Schema) -> Vec<Field> {
    let mut found = Vec::new();
    collect(&[vec![schema.root()]], &Path::default(), &[], &mut found);
    found
}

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

//! Reading a log that a later release wrote. A reader shows what it understands; an owner never comes this way.

use serde_json::Value;
use serde_path_to_error::Segment;

use crate::protocol::Timestamp;
use crate::run::Run;
use crate::run::event::Event;
use crate::spec::Plan;

impl Run {
    /// Like [`Run::fold`]. The error of `event` is the name of one that could not be decoded.
    pub fn fold_leniently(run: &mut Option<Self>, now: Timestamp, event: Result<&Event, &str>) -> Result<(), String> {
        match (run.as_mut(), event) {
            (Some(run), Ok(event)) => run.apply(now, event).or_else(|why| if run.has_gaps { Ok(()) } else { Err(why) }),
            (Some(run), Err(name)) => {
                run.note_gap(now, &format!("the event `{}`", crate::text::clip(name, 80)));
                Ok(())
            }
            (None, Ok(event @ Event::Started(start))) => Self::fold(run, now, event).or_else(|why| {
                let plan = known_part(start.plan.to_value()).ok_or(why)?;
                run.insert(Self::with_plan((**start).clone(), plan)?).note_gap(now, "a part of the run's definition");
                Ok(())
            }),
            (None, Ok(event)) => Self::fold(run, now, event),
            (None, Err(name)) => Err(format!("its first event, `{name}`, is from a later release")),
        }
    }

    fn note_gap(&mut self, now: Timestamp, what: &str) {
        if !std::mem::replace(&mut self.has_gaps, true) {
            let text = format!("{what} is from a later release, so this report may be incomplete; upgrade Muster");
            self.decisions.push((now, None, text));
        }
    }
}

/// The plan without the keys that this release refuses.
fn known_part(mut plan: Value) -> Option<Plan> {
    loop {
        let error = match serde_path_to_error::deserialize(&plan) {
            Ok(plan) => return Some(plan),
            Err(error) => error,
        };
        let path: Vec<&Segment> = error.path().iter().collect();
        let (Segment::Map { key }, within) = path.split_last()? else { return None };
        let table = within.iter().try_fold(&mut plan, |value, segment| match segment {
            Segment::Map { key } => value.get_mut(key),
            Segment::Seq { index } => value.get_mut(index),
            Segment::Enum { .. } | Segment::Unknown => None,
        })?;
        table.as_object_mut()?.shift_remove(key)?;
    }
}

//! Replays a log that a later release wrote, skipping what this release does not understand. Only readers do this. An
//! owner must understand every event, and uses [`Run::fold`].

use serde_json::Value;
use serde_path_to_error::Segment;

use crate::protocol::Timestamp;
use crate::run::Run;
use crate::run::event::Event;
use crate::spec::Plan;
use crate::text::clip;

impl Run {
    /// Like [`Run::fold`], but tolerates gaps. For an event that could not be decoded, pass its name as the `Err`.
    pub fn fold_leniently(run: &mut Option<Self>, now: Timestamp, event: Result<&Event, &str>) -> Result<(), String> {
        match (run.as_mut(), event) {
            (Some(run), Ok(event)) => match run.apply(now, event) {
                // The event may depend on one that was skipped.
                Err(_) if run.has_gaps => Ok(()),
                Err(why) => Err(why),
                Ok(()) => {
                    #[cfg(feature = "cli")]
                    run.note_in_history(now, event);
                    Ok(())
                }
            },
            (Some(run), Err(name)) => {
                run.note_gap(now, &format!("the event `{}`", clip(name, 80)));
                Ok(())
            }
            (None, Ok(event @ Event::Started(start))) => Self::fold(run, now, event).or_else(|why| {
                let plan = without_unknown_keys(start.plan.to_value()).ok_or(why)?;
                run.insert(Self::with_plan((**start).clone(), plan)?).note_gap(now, "a part of the run's definition");
                Ok(())
            }),
            (None, Ok(event)) => Self::fold(run, now, event),
            (None, Err(name)) => Err(format!("its first event, `{name}`, is from a later release")),
        }
    }

    fn note_gap(&mut self, now: Timestamp, what: &str) {
        if !self.has_gaps {
            self.has_gaps = true;
            let text = format!("{what} is from a later release, so this report may be incomplete; upgrade Muster");
            self.record_decision(now, None, text);
        }
    }
}

/// Parses a plan, removing each key that this release refuses until the rest parses.
fn without_unknown_keys(mut plan: Value) -> Option<Plan> {
    loop {
        let error = match serde_path_to_error::deserialize(&plan) {
            Ok(plan) => return Some(plan),
            Err(error) => error,
        };
        let path: Vec<&Segment> = error.path().iter().collect();
        let (Segment::Map { key }, parents) = path.split_last()? else { return None };
        let table = parents.iter().try_fold(&mut plan, |value, segment| match segment {
            Segment::Map { key } => value.get_mut(key),
            Segment::Seq { index } => value.get_mut(index),
            Segment::Enum { .. } | Segment::Unknown => None,
        })?;
        table.as_object_mut()?.shift_remove(key)?;
    }
}

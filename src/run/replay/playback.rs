//! What a run that replays a task keeps of its recording, and how its TASK frames differ from those of other runs.

use std::collections::{BTreeSet, HashMap};

use super::recording::{Call, RecordedOperation, Recording, UNRECORDED};
use crate::protocol::{Outcome, Payload, Replay, TaskBody, TaskContext};
use crate::run::Run;
use crate::run::event::{Start, UnitId};

#[derive(Debug)]
pub(in crate::run) struct Playback {
    recording: Recording,
    ignored: Vec<String>,
    /// By the digest of a call: the positions of its recorded answers that have not been used.
    unused: HashMap<String, BTreeSet<usize>>,
    /// How many operations have failed for lack of a recording.
    pub unrecorded: usize,
}

impl Playback {
    /// `None` if the run has no recording.
    pub fn of(start: &Start) -> Result<Option<Box<Self>>, String> {
        let Some((replay, stored)) = start.replay.as_ref().zip(start.recording()) else { return Ok(None) };
        let ignored = replay.ignored_arguments.clone();
        let recording = Recording::read(stored)?;
        let mut unused = HashMap::<String, BTreeSet<usize>>::new();
        for (position, operation) in recording.operations.iter().enumerate() {
            unused.entry(operation.call.digest(&ignored)).or_default().insert(position);
        }
        Ok(Some(Box::new(Self { recording, ignored, unused, unrecorded: 0 })))
    }

    /// The next recorded answer to this very call, with its position. Each is used once, so a handler that repeats a
    /// call more often than before is not taken for unchanged.
    pub fn find(&self, call: &Call) -> Option<(usize, &RecordedOperation)> {
        let position = *self.unused.get(&call.digest(&self.ignored))?.first()?;
        Some((position, &self.recording.operations[position]))
    }

    pub fn note_answer(&mut self, position: Option<usize>, outcome: &Outcome) {
        if let Some(position) = position
            && let Some(operation) = self.recording.operations.get(position)
            && let Some(unused) = self.unused.get_mut(&operation.call.digest(&self.ignored))
        {
            unused.remove(&position);
        }
        self.unrecorded += usize::from(outcome.error.as_ref().is_some_and(|error| error.code == UNRECORDED));
    }
}

impl Run {
    /// Tells a task or a nested run that it is a part of a replay. The task that is replayed also gets the context that
    /// the recorded one had.
    pub(in crate::run) fn mark_as_replay(&self, at: UnitId, replay: &Replay, body: &mut TaskBody) {
        let mut notice = Replay { target: body.target.take(), ..replay.notice() };
        if let Some(playback) = self.playback.as_ref().filter(|_| self.operation(at.step).is_none()) {
            let Recording { step, request, stored_request, steps, revision, shared, tools, .. } = &playback.recording;
            body.step.clone_from(step);
            body.shared = shared.as_ref().map(Payload::of);
            body.context = Some(TaskContext {
                request: Payload::new(request.clone()),
                steps: Payload::new(steps.clone()),
                revision: revision.clone().map(Payload::new),
            });
            notice.is_replayed = true;
            notice.request.clone_from(stored_request);
            notice.recording = (!tools.is_empty()).then(|| Payload::of(tools));
        }
        body.replay = Some(Box::new(notice));
    }

    /// The output of the recorded task that this run replays.
    #[cfg(feature = "cli")]
    pub fn recorded_output(&self) -> Option<&serde_json::Value> {
        Some(&self.playback.as_ref()?.recording.output)
    }
}

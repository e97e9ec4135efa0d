//! Turns the stored text of a run's tasks into the updates of a watch.

use std::collections::{HashMap, HashSet};

use super::Update;
use crate::bus::{Bus, Log, StoredBatch, TextPosition, TextReader};
use crate::error::Result;
use crate::run::Run;

pub(super) struct TextFeed {
    bus: Bus,
    root: String,
    pub reader: TextReader,
    /// Whether there may be text that the reader has not seen.
    pub is_due: bool,
    /// By agent and task: the step that `look_up_step` has found, or `None` if the text is not shown.
    looked_up: HashMap<(String, String), Option<String>>,
    /// The tasks that have had text since the reader went back to the start, if it has.
    replayed: Option<HashSet<String>>,
}

impl TextFeed {
    pub fn new(bus: &Bus, root: &str) -> Self {
        Self {
            bus: bus.clone(),
            root: root.to_owned(),
            reader: TextReader::new(bus, root),
            is_due: false,
            looked_up: HashMap::new(),
            replayed: None,
        }
    }

    /// The updates of the next batch, each with the position from which to resume after it, if that has moved. There
    /// are none if all text has been read. Safe to cancel.
    pub async fn next(&mut self, watched_id: &str, watched: &Run) -> Result<Vec<(Update, Option<TextPosition>)>> {
        if self.is_due {
            self.reader.look().await?;
            self.is_due = false;
        }
        while let Some(stored) = self.reader.peek().await? {
            if std::mem::take(&mut self.reader.is_rewound) {
                self.replayed = Some(HashSet::new());
            }
            let step = if stored.run == watched_id && watched.has_task(&stored.task) {
                shown_step(Some(watched), &stored)
            } else {
                self.look_up_step(&stored).await?
            };
            self.reader.advance(stored.position);
            if let Some(updates) = step.map(|step| self.updates(stored, step)).filter(|updates| !updates.is_empty()) {
                return Ok(updates);
            }
        }
        Ok(Vec::new())
    }

    /// For a task of a nested run, or one that is newer than the state of the watched run.
    async fn look_up_step(&mut self, stored: &StoredBatch) -> Result<Option<String>> {
        let key = (stored.agent.clone(), stored.task.clone());
        if !self.looked_up.contains_key(&key) {
            let (_, run) = Log::read(&self.bus, &self.root, &stored.run).await?;
            self.looked_up.insert(key.clone(), shown_step(run.as_ref(), stored));
        }
        Ok(self.looked_up[&key].clone())
    }

    fn updates(&mut self, stored: StoredBatch, step: String) -> Vec<(Update, Option<TextPosition>)> {
        let StoredBatch { run: run_id, agent, task: task_id, batch, position } = stored;
        let mut updates = Vec::new();
        let is_replayed = self.replayed.as_mut().is_some_and(|tasks| tasks.insert(task_id.clone()));
        if batch.replaces || is_replayed {
            let reset = Update::Reset {
                run_id: run_id.clone(),
                step: step.clone(),
                task_id: task_id.clone(),
                agent: agent.clone(),
            };
            updates.push((reset, Some(position).filter(|_| batch.text.is_empty())));
        }
        if !batch.text.is_empty() {
            let chunk = Update::Progress {
                run_id,
                step,
                fraction: None,
                note: None,
                chunk: Some(batch.text),
                task_id: Some(task_id),
                agent: Some(agent),
                offset: Some(batch.offset),
            };
            updates.push((chunk, Some(position)));
        }
        updates
    }
}

fn shown_step(run: Option<&Run>, stored: &StoredBatch) -> Option<String> {
    run?.step_that_streams(&stored.task, &stored.agent).map(str::to_owned)
}

//! Decisions about keys, and about the prelude in which a run waits for its time and its own key.

use super::Decider;
use super::input::{KeyInput, Standing};
use crate::protocol::{EDITION_OF_SCHEDULING, KeyNotice, TaskError, code};
use crate::run::RunStatus;
use crate::run::event::{Event, Handoff, KeyWanted, UnitId};
use crate::run::state::keys::Stage;
use crate::run::state::prelude::Prelude;
use crate::spec::KeySource;

impl Decider<'_> {
    /// Takes the next step of the prelude. Returns false if the run has to wait.
    pub(super) fn advance_prelude(&mut self) -> bool {
        let is_early = self.run.start_timer().is_some_and(|time| self.env.now < time);
        if is_early || self.run.waits_for_key() || self.run.prelude == Prelude::ReadingSession {
            return false;
        }
        match self.own_key_to_ask_for() {
            Ok(Some(wanted)) => self.emit(Event::KeyWanted(Box::new(wanted))),
            Ok(None) => self.emit(Event::Ready {}),
            Err(error) => self.end_run(RunStatus::Failed, error),
        }
        true
    }

    fn own_key_to_ask_for(&self) -> Result<Option<KeyWanted>, TaskError> {
        if self.run.holds_own_key() {
            return Ok(None);
        }
        let start = &self.run.start;
        let key = self.env.system.key_of(&start.target, &start.key_source())?;
        Ok(key.filter(|key| !start.shared_keys.contains(&key.digest)).map(|key| {
            // The submitter's manifest may have given another key.
            let ticket = start.ticket.as_ref().filter(|ticket| ticket.key == key.digest);
            KeyWanted { at: None, target: start.target.clone(), key, sequence: ticket.map(|ticket| ticket.sequence) }
        }))
    }

    /// Asks for the key of a task for `agent`, if it needs one that it does not have. Returns whether the unit now
    /// waits. A nested run asks for its key itself.
    pub(super) fn wait_for_key(&mut self, at: UnitId, agent: &str, handoff: &Handoff) -> Result<bool, TaskError> {
        // The agent that is replayed must not delay, refuse or replace the real work for its key.
        let is_replayed = self.run.playback.is_some() && self.run.operation(at.step).is_none();
        if self.run.plan.is_nested(agent) || is_replayed {
            return Ok(false);
        }
        let source =
            KeySource { input: &handoff.payload, contract: handoff.contract.as_ref(), ..self.run.start.key_source() };
        let key = self.env.system.key_of(agent, &source)?;
        let Some(key) = key.filter(|key| !self.run.keys_over(at).contains(&key.digest)) else { return Ok(false) };
        if self.env.fleet.has_leader_before(EDITION_OF_SCHEDULING) {
            self.explain(at, format!("the `per_key` of `{agent}` does not apply until every leader has been upgraded"));
            return Ok(false);
        }
        let wanted = KeyWanted { at: Some(at), target: agent.to_owned(), key, sequence: None };
        self.emit(Event::KeyWanted(Box::new(wanted)));
        Ok(true)
    }

    pub(super) fn handle_key_input(&mut self, input: KeyInput) {
        let keys = &self.run.keys;
        match input {
            KeyInput::Queued { request, sequence } => {
                let state = &keys.requests[request];
                if state.sequence.is_none() && state.lost != Some(sequence) {
                    self.emit(Event::KeyQueued { request, sequence: Some(sequence) });
                }
            }
            KeyInput::Checked { request, sequence, standing } => {
                if keys.unchecked.contains(&request) && keys.requests[request].sequence == Some(sequence) {
                    self.handle_standing(request, standing);
                }
            }
            KeyInput::Notice(notice) => {
                if self.run.heeds(&notice) {
                    self.handle_notice(notice);
                }
            }
            KeyInput::Left { request } => {
                if keys.leaving.contains(&request) {
                    self.emit(Event::KeyLeft { request });
                }
            }
        }
    }

    fn handle_standing(&mut self, request: usize, standing: Standing) {
        match standing {
            Standing::Missing => self.emit(Event::KeyQueued { request, sequence: None }),
            Standing::Behind => self.emit(Event::KeyBusy { request }),
            Standing::Refused { held_by } => {
                let state = self.run.key_request(request);
                let is_own = held_by == self.run.start.run_id;
                let holder = if is_own { "another task of this run".to_owned() } else { format!("run {held_by}") };
                let cause = format!("{holder} has the key {:?} of `{}`", state.key.text, state.target);
                let error = TaskError::permanent(code::KEY_BUSY, format!("{cause}; try again once it has ended"));
                match state.at {
                    Some(at) => self.fail_unit(at, error),
                    None => self.end_run(RunStatus::Failed, error),
                }
            }
        }
    }

    fn handle_notice(&mut self, KeyNotice { request, replaced_by, .. }: KeyNotice) {
        let state = self.run.key_request(request);
        let (at, is_waiting) = (state.at, state.stage == Stage::Waiting);
        let key = format!("the key {:?} of `{}`", state.key.text, state.target);
        match replaced_by {
            // Nothing stops an undo, so the later run waits for it.
            Some(later) if !self.run.is_ending() => {
                let error = TaskError::permanent(code::REPLACED, format!("run {later} has taken {key}"));
                self.end_run(RunStatus::Cancelled, error);
            }
            _ if is_waiting => {
                self.explain(at, format!("has {key}"));
                self.emit(Event::KeyGranted { request });
            }
            _ => {}
        }
    }
}

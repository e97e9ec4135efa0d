//! The create-only slot of each attempt. The first valid RESULT or CANCEL in it is how the attempt ended.

use async_nats::HeaderMap;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw, refused};
use crate::bus::nats::subjects::Store;
use crate::error::Result;
use crate::protocol::{Address, Body, Cause, Fault, Frame, LEADER, Outcome, Refusal, Timestamp, code};

impl Bus {
    /// What the slot holds. `agent` is who was asked.
    pub async fn read_slot(&self, agent: &str, address: &Address) -> Result<Option<Frame>> {
        if !address.is_in_run() {
            return Ok(None);
        }
        self.first_in_slot(&self.names.result(agent, address)).await
    }

    pub(in crate::bus) async fn first_in_slot(&self, subject: &str) -> Result<Option<Frame>> {
        Ok(self.first_valid(Store::Results, subject, |raw| self.open_slot(raw)).await?.0)
    }

    /// Stores a RESULT or a CANCEL unless the slot has one, and returns the frame that holds the slot.
    pub async fn fill_slot(&self, agent: &str, address: &Address, body: Body) -> Result<Frame> {
        self.spill(&address.root, body.payloads()).await?;
        let subject = self.names.result(agent, address);
        let frame = self.frame(if matches!(body, Body::Cancel(_)) { agent } else { LEADER }, address, body);
        let (payload, mut after) = (self.seal_frame_with_others(&subject, &frame).await, 0);
        while self.put(&subject, payload.clone(), Some(after), HeaderMap::new()).await?.is_none() {
            match Box::pin(self.first_valid(Store::Results, &subject, |raw| self.open_slot(raw))).await? {
                (Some(winner), _) => return Ok(winner),
                (None, last) if last == after => return Err(refused("another write to the slot is under way")),
                (None, last) => after = last,
            }
        }
        Ok(frame)
    }

    /// Only the agent that was asked answers, and only the leader cancels.
    pub(in crate::bus) fn open_slot(&self, raw: &Raw) -> Result<Frame, Refusal> {
        let frame = self.open(raw)?;
        let agent = match &frame.body {
            Body::Result(_) => &frame.from,
            Body::Cancel(_) if frame.from == LEADER => &frame.to,
            other => {
                return Err(Refusal::new(Cause::NotAllowed, format!("a {} does not end an attempt", other.method())));
            }
        };
        if self.names.result(agent, &frame.address) != raw.subject {
            return Err(Refusal::new(Cause::NotAllowed, format!("`{}` may not fill this slot", frame.from)));
        }
        Ok(frame)
    }

    /// How the frame in a slot ends its attempt. A result that cannot be taken in fails it, with the reason.
    pub async fn outcome(&self, frame: &Frame) -> Result<Outcome> {
        let refusal =
            |why: String| Outcome::failed(Fault::permanent(code::REFUSED, format!("the result was refused: {why}")));
        Ok(match (&frame.body, self.check_limits(frame).await?) {
            (Body::Result(_), Err(why)) => refusal(why.to_string()),
            (Body::Result(outcome), Ok(())) => outcome.check_size().map_or_else(refusal, |()| (**outcome).clone()),
            (Body::Cancel(cancel), _) if cancel.timed_out => {
                Outcome::failed(Fault::retryable(code::TIMEOUT, &cancel.reason))
            }
            (Body::Cancel(cancel), _) => Outcome::failed(Fault::permanent(code::CANCELLED, &cancel.reason)),
            (other, _) => refusal(format!("it is a {}", other.method())),
        })
    }

    /// Why the last message in a slot is not believed.
    pub async fn refusal_in_slot(&self, agent: &str, address: &Address) -> Result<Option<Refusal>> {
        let last = self.get(Store::Results, Query::Last(&self.names.result(agent, address))).await?;
        Ok(last.and_then(|raw| self.open_slot(&raw).err()))
    }

    /// The latest version of this identity's note on an attempt.
    pub async fn note<T: DeserializeOwned + Send>(&self, address: &Address, name: &str) -> Result<Option<T>> {
        let subject = self.note_subject(address, name);
        let open = |raw: &Raw| self.open_record(raw, &[self.identity()]).ok();
        let Some(last) = self.get(Store::Results, Query::Last(&subject)).await? else { return Ok(None) };
        match open(&last) {
            Some(note) => Ok(Some(note)),
            None => Ok(self.scan(Store::Results, &subject, 0, usize::MAX).await?.iter().rev().find_map(open)),
        }
    }

    pub async fn set_note(&self, address: &Address, name: &str, note: &impl Serialize) -> Result<()> {
        self.put_record(&self.note_subject(address, name), note).await
    }

    fn note_subject(&self, address: &Address, name: &str) -> String {
        self.names.note(self.identity(), address, &format!("{name}-{}", address.attempt))
    }

    /// Shows each RESULT stored since a time to `see`, newest first. Large payloads are not loaded.
    pub async fn results_since(&self, since: Timestamp, mut see: impl FnMut(&Frame, Timestamp)) -> Result<()> {
        let state = self.stream(Store::Results).await?.get_info().await.map_err(refused)?.state;
        let sequences = stream::iter((state.first_sequence.max(1)..=state.last_sequence).rev());
        let mut stored = sequences.map(|sequence| self.get(Store::Results, Query::At(sequence))).buffered(64);
        while let Some(found) = stored.try_next().await? {
            match found {
                Some(raw) if raw.time < since => break,
                Some(raw) => self.open_slot(&raw).iter().for_each(|frame| see(frame, raw.time)),
                None => {}
            }
        }
        Ok(())
    }
}

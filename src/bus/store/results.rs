//! The create-only slot of each attempt. The first valid RESULT or CANCEL in it is how the attempt ended.

use async_nats::HeaderMap;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw, refused};
use crate::bus::nats::subjects::Store;
use crate::error::Result;
use crate::protocol::{Address, Body, Cause, Frame, LEADER, Outcome, Refusal, TaskError, Timestamp, code};

/// The result slots of all attempts.
#[derive(Clone, Copy)]
pub(crate) struct Results<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn results(&self) -> Results<'_> {
        Results { bus: self }
    }
}

impl Results<'_> {
    /// What the slot holds. `agent` is who was asked.
    pub async fn get(self, agent: &str, address: &Address) -> Result<Option<Frame>> {
        if !address.is_in_run() {
            return Ok(None);
        }
        self.first_in_slot(&self.bus.names.result(agent, address)).await
    }

    pub(in crate::bus) async fn first_in_slot(self, subject: &str) -> Result<Option<Frame>> {
        Ok(self.bus.streams().first_valid(Store::Results, subject, |raw| self.open_slot(raw)).await?.0)
    }

    /// Stores a RESULT or a CANCEL unless the slot has one, and returns the frame that holds the slot.
    pub async fn create(self, agent: &str, address: &Address, body: Body) -> Result<Frame> {
        self.bus.blobs().store_large(&address.root, body.payloads()).await?;
        let subject = self.bus.names.result(agent, address);
        let frame =
            self.bus.frames().build(if matches!(body, Body::Cancel(_)) { agent } else { LEADER }, address, body);
        let (payload, mut after) = (self.bus.frames().seal(&subject, &frame).await, 0);
        while self.bus.streams().put(&subject, payload.clone(), Some(after), HeaderMap::new()).await?.is_none() {
            match Box::pin(self.bus.streams().first_valid(Store::Results, &subject, |raw| self.open_slot(raw))).await? {
                (Some(winner), _) => return Ok(winner),
                (None, last) if last == after => return Err(refused("another write to the slot is under way")),
                (None, last) => after = last,
            }
        }
        Ok(frame)
    }

    /// Only the agent that was asked answers, and only the leader cancels.
    pub(in crate::bus) fn open_slot(self, raw: &Raw) -> Result<Frame, Refusal> {
        let frame = self.bus.frames().open(raw)?;
        let agent = match &frame.body {
            Body::Result(_) => &frame.from,
            Body::Cancel(_) if frame.from == LEADER => &frame.to,
            other => {
                return Err(Refusal::new(Cause::NotAllowed, format!("a {} does not end an attempt", other.method())));
            }
        };
        if self.bus.names.result(agent, &frame.address) != raw.subject {
            return Err(Refusal::new(Cause::NotAllowed, format!("`{}` may not fill this slot", frame.from)));
        }
        Ok(frame)
    }

    /// How the frame in a slot ends its attempt. A result that cannot be taken in fails it, with the reason.
    pub async fn outcome(self, frame: &Frame) -> Result<Outcome> {
        let refusal = |why: String| {
            Outcome::failed(TaskError::permanent(code::REFUSED, format!("the result was refused: {why}")))
        };
        Ok(match (&frame.body, self.bus.frames().check_limits(frame).await?) {
            (Body::Result(_), Err(why)) => refusal(why.to_string()),
            (Body::Result(outcome), Ok(())) => outcome.check_size().map_or_else(refusal, |()| (**outcome).clone()),
            (Body::Cancel(cancel), _) if cancel.timed_out => {
                Outcome::failed(TaskError::retryable(code::TIMEOUT, &cancel.reason))
            }
            (Body::Cancel(cancel), _) => Outcome::failed(TaskError::permanent(code::CANCELLED, &cancel.reason)),
            (other, _) => refusal(format!("it is a {}", other.method())),
        })
    }

    /// Why the last message in a slot is not believed.
    pub async fn refusal_in_slot(self, agent: &str, address: &Address) -> Result<Option<Refusal>> {
        let last = self.bus.streams().get(Store::Results, Query::Last(&self.bus.names.result(agent, address))).await?;
        Ok(last.and_then(|raw| self.open_slot(&raw).err()))
    }

    /// Shows each RESULT stored since a time to `see`, newest first. Large payloads are not loaded.
    pub async fn for_each_since(self, since: Timestamp, mut see: impl FnMut(&Frame, Timestamp)) -> Result<()> {
        let state = self.bus.streams().stream(Store::Results).await?.get_info().await.map_err(refused)?.state;
        let sequences = stream::iter((state.first_sequence.max(1)..=state.last_sequence).rev());
        let mut stored =
            sequences.map(|sequence| self.bus.streams().get(Store::Results, Query::At(sequence))).buffered(64);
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

/// What an identity has noted about an attempt.
#[derive(Clone, Copy)]
pub(crate) struct Notes<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn notes(&self) -> Notes<'_> {
        Notes { bus: self }
    }
}

impl Notes<'_> {
    /// The latest version of this identity's note on an attempt.
    pub async fn get<T: DeserializeOwned + Send>(self, address: &Address, name: &str) -> Result<Option<T>> {
        let subject = self.subject(address, name);
        let open = |raw: &Raw| self.bus.streams().open_record(raw, &[self.bus.identity()]).ok();
        let Some(last) = self.bus.streams().get(Store::Results, Query::Last(&subject)).await? else { return Ok(None) };
        match open(&last) {
            Some(note) => Ok(Some(note)),
            None => {
                Ok(self.bus.streams().scan(Store::Results, &subject, 0, usize::MAX).await?.iter().rev().find_map(open))
            }
        }
    }

    pub async fn put(self, address: &Address, name: &str, note: &impl Serialize) -> Result<()> {
        self.bus.streams().put_record(&self.subject(address, name), note).await
    }

    fn subject(self, address: &Address, name: &str) -> String {
        self.bus.names.note(self.bus.identity(), address, &format!("{name}-{}", address.attempt))
    }
}

//! Result slots. Each attempt has one, and the first valid RESULT or CANCEL in it decides how the attempt ended.

use async_nats::HeaderMap;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{FirstValid, Query, Raw, broker_error};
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
    /// The frame that has ended an attempt, if there is one. `agent` is the agent to which the task was sent.
    pub async fn get(self, agent: &str, address: &Address) -> Result<Option<Frame>> {
        if !address.is_in_run() {
            return Ok(None);
        }
        self.first_in_slot(&self.bus.subjects.result(agent, address)).await
    }

    pub(in crate::bus) async fn first_in_slot(self, subject: &str) -> Result<Option<Frame>> {
        Ok(self.bus.streams().first_valid(StreamKind::Results, subject, |raw| self.open(raw)).await?.found())
    }

    /// Stores a RESULT or a CANCEL, unless the slot already has one. Returns whichever frame came first.
    pub async fn create(self, agent: &str, address: &Address, body: Body) -> Result<Frame> {
        self.bus.blobs().store_large(&address.root, body.payloads()).await?;
        let subject = self.bus.subjects.result(agent, address);
        let to = if matches!(body, Body::Cancel(_)) { agent } else { LEADER };
        let frame = self.bus.frames().build(to, address, body);
        let payload = self.bus.frames().seal(&subject, &frame).await;
        let mut after = 0;
        while self.bus.streams().put(&subject, payload.clone(), Some(after), HeaderMap::new()).await?.is_none() {
            match Box::pin(self.bus.streams().first_valid(StreamKind::Results, &subject, |raw| self.open(raw))).await? {
                FirstValid::Found(winner) => return Ok(winner),
                FirstValid::Missing { last_sequence } if last_sequence == after => {
                    return Err(broker_error("another write to the slot is under way"));
                }
                FirstValid::Missing { last_sequence } => after = last_sequence,
            }
        }
        Ok(frame)
    }

    /// Opens a message in a result slot. A RESULT must be from the agent to which the task was sent, and a CANCEL from
    /// the leader.
    pub(in crate::bus) fn open(self, raw: &Raw) -> Result<Frame, Refusal> {
        let frame = self.bus.frames().open(raw)?;
        let agent = match &frame.body {
            Body::Result(_) => &frame.from,
            Body::Cancel(_) if frame.from == LEADER => &frame.to,
            other => {
                return Err(Refusal::new(Cause::NotAllowed, format!("a {} does not end an attempt", other.method())));
            }
        };
        if self.bus.subjects.result(agent, &frame.address) != raw.subject {
            return Err(Refusal::new(Cause::NotAllowed, format!("`{}` may not fill this slot", frame.from)));
        }
        Ok(frame)
    }

    /// The outcome that a slot's frame gives its attempt. A result that breaks a limit becomes a failure that says why.
    pub async fn outcome(self, frame: &Frame) -> Result<Outcome> {
        let refusal = |why: String| {
            Outcome::failed(TaskError::permanent(code::REFUSED, format!("the result was refused: {why}")))
        };
        Ok(match (&frame.body, self.bus.frames().check_limits(frame).await?) {
            (Body::Result(_), Err(why)) => refusal(why.to_string()),
            (Body::Result(outcome), _) if outcome.undo.is_some() && frame.from != LEADER => {
                refusal("only a nested run passes on an `undo`".to_owned())
            }
            (Body::Result(outcome), Ok(())) => outcome.check_size().map_or_else(refusal, |()| (**outcome).clone()),
            (Body::Cancel(cancel), _) if cancel.timed_out => {
                Outcome::failed(TaskError::retryable(code::TIMEOUT, &cancel.reason))
            }
            (Body::Cancel(cancel), _) => Outcome::failed(TaskError::permanent(code::CANCELLED, &cancel.reason)),
            (other, _) => refusal(format!("it is a {}", other.method())),
        })
    }

    /// Why the last message in a slot is refused, if it is.
    pub async fn refusal_in_slot(self, agent: &str, address: &Address) -> Result<Option<Refusal>> {
        let last =
            self.bus.streams().get(StreamKind::Results, Query::Last(&self.bus.subjects.result(agent, address))).await?;
        Ok(last.and_then(|raw| self.open(&raw).err()))
    }

    /// Calls `visit` with each RESULT or CANCEL that was stored since a time, newest first. Large payloads are not
    /// loaded.
    pub async fn for_each_since(self, since: Timestamp, mut visit: impl FnMut(&Frame, Timestamp)) -> Result<()> {
        let state = self.bus.streams().info(StreamKind::Results).await?.state;
        let sequences = stream::iter((state.first_sequence.max(1)..=state.last_sequence).rev());
        let mut stored =
            sequences.map(|sequence| self.bus.streams().get(StreamKind::Results, Query::At(sequence))).buffered(64);
        while let Some(found) = stored.try_next().await? {
            match found {
                Some(raw) if raw.time < since => break,
                Some(raw) => {
                    if let Ok(frame) = self.open(&raw) {
                        visit(&frame, raw.time);
                    }
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// For a reader that goes through the stream by sequence, and keeps its position.
#[cfg(feature = "cli")]
impl Results<'_> {
    pub async fn last_sequence(self) -> Result<u64> {
        Ok(self.bus.streams().info(StreamKind::Results).await?.state.last_sequence)
    }

    /// The sequence below which every message was stored before a time. It is found by bisection.
    pub async fn sequence_at(self, time: Timestamp) -> Result<u64> {
        let state = self.bus.streams().info(StreamKind::Results).await?.state;
        let mut low = state.first_sequence.max(1);
        let mut high = state.last_sequence + 1;
        while low < high {
            let middle = low.midpoint(high);
            match self.bus.streams().get(StreamKind::Results, Query::Next(">", middle)).await? {
                Some(raw) if raw.time < time => low = raw.sequence + 1,
                _ => high = middle,
            }
        }
        Ok(low)
    }

    /// When the message with this sequence was stored, and its frame if it is a valid RESULT or CANCEL.
    pub async fn at(self, sequence: u64) -> Result<Option<(Timestamp, Option<Frame>)>> {
        let Some(raw) = self.bus.streams().get(StreamKind::Results, Query::At(sequence)).await? else {
            return Ok(None);
        };
        // The stream holds notes too, whose signatures need not be checked.
        let is_result = raw.subject.starts_with(&self.bus.subjects.prefixed("result."));
        Ok(Some((raw.time, is_result.then(|| self.open(&raw).ok()).flatten())))
    }

    /// False once the message is erased, or the broker is restored from a backup that lacks it.
    pub async fn still_has(self, sequence: u64, time: Timestamp) -> Result<bool> {
        self.bus.streams().still_has(StreamKind::Results, sequence, time).await
    }
}

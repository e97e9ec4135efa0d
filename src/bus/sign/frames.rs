//! Between frames and signed NATS payloads.

use async_nats::HeaderMap;
use bytes::Bytes;

use crate::bus::Bus;
use crate::bus::nats::streams::Raw;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    Address, Body, Cause, Domain, Frame, LEADER, Payload, Refusal, Sealed, TaskBody, Timestamp, new_id,
};

/// Makes, signs and checks frames.
#[derive(Clone, Copy)]
pub(crate) struct Frames<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn frames(&self) -> Frames<'_> {
        Frames { bus: self }
    }
}

impl Frames<'_> {
    /// A frame from this identity, dated now. A sender that had to wait makes a new one.
    pub(in crate::bus) fn build(self, to: &str, address: &Address, body: Body) -> Frame {
        let (from, to) = (self.bus.identity().to_owned(), to.to_owned());
        Frame { message_id: new_id(), from, to, address: address.clone(), timestamp: Timestamp::now(), body }
    }

    pub(in crate::bus) async fn seal(self, subject: &str, frame: &Frame) -> Bytes {
        self.bus.seal_with_others(Domain::Frame, subject, frame.encode()).await
    }

    /// Checks the signature, the form, and that the signer may say this. Large payloads are not loaded yet.
    pub fn open(self, raw: &Raw) -> Result<Frame, Refusal> {
        let sealed = self.bus.unseal(Domain::Frame, raw)?;
        let frame = Frame::decode(&sealed.bytes)?;
        frame.check_authority(&sealed.signer)?;
        Ok(frame)
    }

    /// Opens a frame in this identity's inbox.
    pub fn open_mine(self, raw: &Raw) -> Result<Frame, Refusal> {
        match self.open(raw)? {
            frame if frame.to == self.bus.identity() => Ok(frame),
            frame => Err(Refusal::new(Cause::NotAllowed, format!("it is addressed to `{}`", frame.to))),
        }
    }

    /// Opens a frame in a lane of this identity's inbox that is for tasks.
    pub fn open_task(self, raw: &Raw) -> Result<(Frame, TaskBody), Refusal> {
        let frame = self.open_mine(raw)?;
        match &frame.body {
            Body::Task(task) => {
                let task = (**task).clone();
                Ok((frame, task))
            }
            other => Err(Refusal::new(Cause::NotAllowed, format!("a {} does not belong in this lane", other.method()))),
        }
    }

    /// A copy of a frame verifies as well as the original. What gives it away is the time since it was signed.
    pub fn check_fresh(self, frame: &Frame, raw: &Raw) -> Result<(), Refusal> {
        let apart = raw.time.since(frame.timestamp).max(frame.timestamp.since(raw.time));
        if apart <= self.bus.limits.clock_skew.0 {
            return Ok(());
        }
        let (signed, came, limit) = (frame.timestamp, raw.time, self.bus.limits.clock_skew);
        Err(Refusal::new(
            Cause::Stale,
            format!("signed at {signed} but came at {came}, and `limits.clock_skew` is {limit}"),
        ))
    }

    /// Holds what users supply in a frame to the limits, and leaves it unloaded. The inner error is final.
    pub async fn check_limits(self, frame: &Frame) -> Result<Result<(), Refusal>> {
        let limited: Option<&Payload> = match &frame.body {
            Body::Task(task) => Some(&task.input),
            Body::Result(outcome) => Some(&outcome.output),
            Body::Answer(answer) => answer.payload.as_ref(),
            _ => None,
        };
        let past = |cause, why| Refusal::new(cause, format!("the payload {why}"));
        if let Some(Err(why)) = limited.map(|payload| self.bus.limits.admit_size(payload.size())) {
            return Ok(Err(past(Cause::TooLarge, why)));
        }
        let root = &frame.address.root;
        // A result's changes become a part of its run's state.
        let changes = if let Body::Result(outcome) = &frame.body { outcome.changes.as_ref() } else { None };
        let measured = async {
            self.bus.blobs().measure(root, limited.into_iter().collect()).await?;
            self.bus.blobs().load(root, changes.into_iter().collect()).await?;
            // The leader sends only what has passed here.
            for payload in limited.into_iter().chain(changes).filter(|_| frame.from != LEADER) {
                if let Some(unkept) = self.bus.blobs().find_lossy_value(root, payload).await? {
                    return Ok(Some(unkept));
                }
            }
            Ok::<_, Error>(None)
        };
        match measured.await {
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                Ok(Err(Refusal::new(Cause::Unreadable, error.message())))
            }
            Err(error) => Err(error),
            Ok(Some(unkept)) => Ok(Err(past(Cause::Unreadable, format!("cannot be kept as it is: {unkept}")))),
            Ok(None) => Ok(limited
                .map_or(Ok(()), |payload| self.bus.limits.admit(payload))
                .map_err(|why| past(Cause::TooDeep, why))),
        }
    }

    /// Sends a frame that is not stored, unless the broker is away: such frames are only of use at once.
    pub(in crate::bus) async fn publish(self, subject: String, to: &str, address: &Address, body: Body) {
        if self.bus.link().up {
            // Signed alone: to look for company is to yield, and a caller that is cut off then would lose the frame.
            let bytes = self.build(to, address, body).encode();
            let payload = Sealed::seal(&self.bus.signer(), Domain::Frame, &subject, bytes);
            if let Err(error) = self.bus.client.publish(subject, payload.into()).await {
                tracing::debug!("a live frame was not sent: {error}");
            }
        }
    }
}

pub(in crate::bus) fn trace_headers(trace: Option<&str>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Some(trace) = trace {
        headers.insert("traceparent", trace);
    }
    headers
}

impl From<&async_nats::Message> for Raw {
    fn from(message: &async_nats::Message) -> Self {
        Self {
            subject: message.subject.to_string(),
            sequence: 0,
            payload: message.payload.clone(),
            time: Timestamp::now(),
        }
    }
}

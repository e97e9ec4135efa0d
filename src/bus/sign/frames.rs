//! Building and signing the frames that a process sends, and checking those that it receives.

use async_nats::HeaderMap;
use bytes::Bytes;

use crate::bus::Bus;
use crate::bus::nats::streams::Raw;
use crate::error::{ErrorKind, Result};
use crate::json::LossyValue;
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
    /// A frame from this identity, with the current time. A sender that has had to wait must build a new one, or the
    /// reader may find it stale.
    pub(in crate::bus) fn build(self, to: &str, address: &Address, body: Body) -> Frame {
        let (from, to) = (self.bus.identity().to_owned(), to.to_owned());
        Frame { message_id: new_id(), from, to, address: address.clone(), timestamp: Timestamp::now(), body }
    }

    pub(in crate::bus) async fn seal(self, subject: &str, frame: &Frame) -> Bytes {
        self.bus.seal_in_batch(Domain::Frame, subject, frame.encode()).await
    }

    /// Checks the signature and the format, and that the signer may send such a frame. Large payloads are not loaded.
    pub fn open(self, raw: &Raw) -> Result<Frame, Refusal> {
        let sealed = self.bus.unseal(Domain::Frame, raw)?;
        let frame = Frame::decode(&sealed.bytes)?;
        frame.check_authority(&sealed.signer)?;
        Ok(frame)
    }

    /// Opens a frame, and checks that it is addressed to this identity.
    pub fn open_mine(self, raw: &Raw) -> Result<Frame, Refusal> {
        match self.open(raw)? {
            frame if frame.to == self.bus.identity() => Ok(frame),
            frame => Err(Refusal::new(Cause::NotAllowed, format!("it is addressed to `{}`", frame.to))),
        }
    }

    /// Opens a frame, and checks that it is a TASK for this identity.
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

    /// Refuses a replayed frame. A copy has a valid signature, so only the time between signing and arrival shows that
    /// it is one.
    pub fn check_fresh(self, frame: &Frame, raw: &Raw) -> Result<(), Refusal> {
        let apart = raw.time.since(frame.timestamp).max(frame.timestamp.since(raw.time));
        if apart <= self.bus.limits.clock_skew.0 {
            return Ok(());
        }
        let (signed, came) = (frame.timestamp, raw.time);
        let limit = self.bus.limits.clock_skew;
        Err(Refusal::new(
            Cause::Stale,
            format!("signed at {signed} but came at {came}, and `limits.clock_skew` is {limit}"),
        ))
    }

    /// Checks the payload that a user or an agent has put into a frame against the limits, without loading it.
    ///
    /// The outer error means that the check could not be made, and may be retried. The inner one is the verdict that
    /// the frame must be refused.
    pub async fn check_limits(self, frame: &Frame) -> Result<Result<(), Refusal>> {
        let payload: Option<&Payload> = match &frame.body {
            Body::Task(task) => Some(&task.input),
            Body::Result(outcome) => Some(&outcome.output),
            Body::Answer(answer) => answer.payload.as_ref(),
            Body::Signal(signal) => signal.payload(),
            _ => None,
        };
        let refuse = |cause, why: String| Ok(Err(Refusal::new(cause, format!("the payload {why}"))));
        if let Some(payload) = payload
            && let Err(why) = self.bus.limits.admit_size(payload.size())
        {
            return refuse(Cause::TooLarge, why);
        }
        match self.inspect_payloads(frame, payload).await {
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                return Ok(Err(Refusal::new(Cause::Unreadable, error.message())));
            }
            Err(error) => return Err(error),
            Ok(Some(lossy)) => return refuse(Cause::Unreadable, format!("cannot be kept as it is: {lossy}")),
            Ok(None) => {}
        }
        if let Some(payload) = payload
            && let Err(why) = self.bus.limits.admit(payload)
        {
            return refuse(Cause::TooDeep, why);
        }
        Ok(Ok(()))
    }

    /// Measures a frame's payload, and loads the parts of a result that become part of its run's state. Returns the
    /// first value in either that cannot be kept exactly.
    async fn inspect_payloads(self, frame: &Frame, payload: Option<&Payload>) -> Result<Option<LossyValue>> {
        let root = &frame.address.root;
        let outcome = if let Body::Result(outcome) = &frame.body { Some(outcome) } else { None };
        let changes = outcome.and_then(|outcome| outcome.changes.as_ref());
        let undo = outcome.and_then(|outcome| outcome.undo.as_ref()).filter(|_| frame.from == LEADER);
        let reported = outcome.and_then(|outcome| outcome.suspension.as_ref()?.reported.as_ref());
        self.bus.blobs().measure(root, payload.into_iter().chain(reported).collect()).await?;
        self.bus.blobs().load(root, changes.into_iter().chain(undo).collect()).await?;
        // The leader sends only payloads that have passed this check already.
        if frame.from == LEADER {
            return Ok(None);
        }
        for payload in payload.into_iter().chain(changes) {
            if let Some(lossy) = self.bus.blobs().find_lossy_value(root, payload).await? {
                return Ok(Some(lossy));
            }
        }
        Ok(None)
    }

    /// Publishes a frame without waiting for the broker to confirm it. While the connection is down the frame is
    /// dropped, because it would be of no use later.
    pub(in crate::bus) async fn publish(self, subject: String, to: &str, address: &Address, body: Body) {
        if self.bus.link().up {
            // The frame is signed alone. Batch signing yields, so a caller that was cancelled then would lose the
            // frame.
            let bytes = self.build(to, address, body).encode();
            let payload = Sealed::seal(&self.bus.signer(), Domain::Frame, &subject, bytes);
            self.publish_sealed(subject, payload.into()).await;
        }
    }

    /// Like [`Self::publish`], but shares a signature with the other messages that are ready. The frame is lost if the
    /// caller is cancelled.
    pub(in crate::bus) async fn publish_in_batch(self, subject: String, to: &str, address: &Address, body: Body) {
        if self.bus.link().up {
            let payload = self.seal(&subject, &self.build(to, address, body)).await;
            self.publish_sealed(subject, payload).await;
        }
    }

    async fn publish_sealed(self, subject: String, payload: Bytes) {
        if let Err(error) = self.bus.client.publish(subject, payload).await {
            tracing::debug!("a live frame was not sent: {error}");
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

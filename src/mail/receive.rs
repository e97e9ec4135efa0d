//! Receiving a message: checking it again, waiting until it is due, and counting the starts of its handler.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Mailer, MessageEvent, Occasion};
use crate::bus::{MailRecordKind, Raw, retry_forever};
use crate::error::Result;
use crate::protocol::{Body, Cause, Message, Refusal, Timestamp, new_id, owner_of};
use crate::spec::MessageRefusal;
use crate::sync::lock;

/// How often a replica looks at the clock while a message waits for a tick.
const CLOCK_POLL: Duration = Duration::from_millis(50);
/// How often a replica looks for the `queued` event of the question that a reply answers.
const EVENT_POLL: Duration = Duration::from_millis(50);

/// One start of a message's handler.
pub(crate) struct HandlerStart {
    /// Its number among all starts, from 1.
    number: u32,
    /// Its number among the starts that were not handed back.
    pub counted: u32,
}

impl Mailer {
    /// Verifies a frame and returns its message. A refusal gets no event, because the frame's sender is not proven.
    pub fn open(&self, raw: &Raw) -> Result<Message, Refusal> {
        let frame = self.bus.frames().open_mine(raw)?;
        self.bus.frames().check_fresh(&frame, raw)?;
        match frame.body {
            Body::Message(message) if owner_of(&message.id) == Some(&frame.from) => Ok(*message),
            Body::Message(_) => Err(Refusal::new(Cause::Forged, format!("its id is not one of `{}`'s", frame.from))),
            other => Err(Refusal::new(Cause::NotAllowed, format!("a {} does not belong in this lane", other.method()))),
        }
    }

    /// Checks a message against the rules again, since its sender may have skipped them. Returns whether it passes, and
    /// records a `rejected` event if not.
    pub async fn admit(&self, message: &Message, stored: Timestamp, cause: &Occasion) -> Result<bool> {
        let refusal = match self.project.system.admit_message(message).and_then(|()| self.check_rate(message, stored)) {
            Ok(()) => self.check_reply(message).await?,
            Err(refusal) => Some(refusal),
        };
        if let Some(refusal) = &refusal {
            self.record_rejection(message, cause, refusal).await?;
        }
        Ok(refusal.is_none())
    }

    /// Counts the message against its sender's rate, and refuses it only at three times the limit. An honest sender can
    /// store twice its limit in the minute after a quiet one, and delays on the way must not make it look like a flood.
    fn check_rate(&self, message: &Message, stored: Timestamp) -> Result<(), MessageRefusal> {
        let rate = self.project.system.messages.per_minute;
        let minute = stored.since(Timestamp::default()).as_secs() / 60;
        let mut arrivals = lock(&self.arrivals);
        arrivals.retain(|(other, _), _| other.abs_diff(minute) < 5);
        let ids = arrivals.entry((minute, message.sender.clone())).or_default();
        if ids.len() as u64 >= 3 * u64::from(rate.get()) && !ids.contains(&message.id) {
            return Err(("rate_limit", format!("`{}` is far past `messages.per_minute`, {rate}", message.sender)));
        }
        ids.insert(message.id.clone());
        Ok(())
    }

    /// A reply must answer a message that this agent has sent to the sender of the reply.
    async fn check_reply(&self, reply: &Message) -> Result<Option<MessageRefusal>> {
        let Some(id) = &reply.reply_to else { return Ok(None) };
        // A reply can arrive before the `queued` event of its question is stored. If the asking replica died in
        // between, the event comes only once another replica has taken over.
        let deadline = Instant::now() + self.bus.limits.lease.0 * 3;
        while owner_of(id) == Some(self.name()) {
            match self.find_event(id, "queued").await?.and_then(|event| event.message) {
                Some(asked) if asked.recipient != reply.sender => break,
                Some(asked) if reply.hops <= asked.hops => {
                    return Ok(Some(("hop_limit", "a reply has more hops than what it answers".to_owned())));
                }
                Some(_) => return Ok(None),
                None if Instant::now() > deadline => break,
                None => sleep(EVENT_POLL).await,
            }
        }
        Ok(Some(("unknown_reply_to", format!("`reply_to` is not the id of a message that went to `{}`", reply.sender))))
    }

    /// Waits until the logical clock has reached `tick`.
    pub async fn await_tick(&self, tick: u64) {
        let mut clock = self.clock.subscribe();
        // The broker is asked again, because the last reading may be from before it lost its data.
        while clock.wait_for(|now| *now >= tick).await.is_ok() && !self.has_reached(tick).await {
            sleep(CLOCK_POLL).await;
        }
    }

    pub async fn has_reached(&self, tick: u64) -> bool {
        tick == 0 || self.tick().await.is_ok_and(|now| now >= tick)
    }

    /// Polls the logical clock on behalf of all the messages that wait for a tick. It never returns.
    pub async fn follow_clock(&self) {
        loop {
            if !self.clock.is_closed()
                && let Ok(now) = self.bus.logical_clock().now().await
            {
                self.clock.send_if_modified(|known| std::mem::replace(known, now) != now);
            }
            sleep(CLOCK_POLL).await;
        }
    }

    /// Records the message as delivered. If it is a reply, this also stores it where [`Mailer::await_reply`] looks.
    pub async fn deliver(&self, message: &Message, cause: &Occasion) -> Result<()> {
        self.record(MessageEvent::with_message("delivered", message, cause)).await?;
        if let Some(question) = &message.reply_to {
            retry_forever("pass a reply on", || {
                self.bus.mail().create(MailRecordKind::Notes, question, "reply", message.clone())
            })
            .await?;
        }
        Ok(())
    }

    /// Waits for the first reply to one of this agent's messages. The reply may be delivered to any of its replicas.
    pub async fn await_reply(&self, question: &str) -> Result<Message> {
        let mut pause = Duration::from_millis(5);
        loop {
            if let Some(reply) =
                retry_forever("look for a reply", || self.bus.mail().get(MailRecordKind::Notes, question, "reply"))
                    .await?
            {
                return Ok(reply);
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }

    /// Records a start of a message's handler, under the first number that is free. Deliveries cannot be counted
    /// instead, because a message that waits is delivered again whenever the replica that holds it is replaced.
    pub async fn count_start(&self, id: &str) -> Result<HandlerStart> {
        let own_token = new_id();
        let mut start = HandlerStart { number: 1, counted: 1 };
        loop {
            let name = format!("start-{}", start.number);
            let create = || self.bus.mail().create(MailRecordKind::Notes, id, &name, own_token.clone());
            if retry_forever("count a start", create).await? == own_token {
                return Ok(start);
            }
            let name = handed_back_note(start.number);
            let get = || self.bus.mail().get::<bool>(MailRecordKind::Notes, id, &name);
            let was_handed_back = retry_forever("count a start", get).await?.is_some();
            start.number += 1;
            if !was_handed_back {
                start.counted += 1;
            }
        }
    }

    /// Records that a start was cut short by a deploy, so that it counts as neither a failure nor a crash.
    pub async fn record_handed_back_start(&self, id: &str, start: &HandlerStart) -> Result<()> {
        let name = handed_back_note(start.number);
        retry_forever("count a start", || self.bus.mail().create(MailRecordKind::Notes, id, &name, true)).await?;
        Ok(())
    }
}

fn handed_back_note(start_number: u32) -> String {
    format!("handed-back-{start_number}")
}

//! Receiving a message: checking it again, and waiting until it is due.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Mailer, MessageEvent, Occasion};
use crate::bus::{MailRecordKind, Raw, retry_forever};
use crate::error::Result;
use crate::protocol::{Body, Cause, Message, Refusal, Timestamp, owner_of};
use crate::spec::Objection;
use crate::sync::lock;

/// How often a replica looks at the clock while a message waits for a tick.
const CLOCK_POLL: Duration = Duration::from_millis(50);

impl Mailer {
    /// The message in a frame that is sound. What is not has no sender that could be named in an event.
    pub fn open(&self, raw: &Raw) -> Result<Message, Refusal> {
        let frame = self.bus.frames().open_mine(raw)?;
        self.bus.frames().check_fresh(&frame, raw)?;
        match frame.body {
            Body::Message(message) if owner_of(&message.id) == Some(&frame.from) => Ok(*message),
            Body::Message(_) => Err(Refusal::new(Cause::Forged, format!("its id is not one of `{}`'s", frame.from))),
            other => Err(Refusal::new(Cause::NotAllowed, format!("a {} does not belong in this lane", other.method()))),
        }
    }

    /// Holds a message to the rules again, since its sender may not have. Returns whether it passes.
    pub async fn admit(&self, message: &Message, stored: Timestamp, cause: &Occasion) -> Result<bool> {
        let objection = match self.project.system.admit_message(message).and_then(|()| self.count(message, stored)) {
            Ok(()) => self.check_reply(message).await?,
            Err(objection) => Some(objection),
        };
        match objection {
            Some(objection) => self.reject(message, cause, &objection).await.map(|()| false),
            None => Ok(true),
        }
    }

    /// A sender that keeps to its rate can store twice that in one minute, after a quiet one. Only a flood is
    /// refused here, so that no delay on the way can make an honest sender look like one.
    fn count(&self, message: &Message, stored: Timestamp) -> Result<(), Objection> {
        let (rate, minute) =
            (self.project.system.messages.per_minute, stored.since(Timestamp::default()).as_secs() / 60);
        let mut arrivals = lock(&self.arrivals);
        arrivals.retain(|(other, _), _| other.abs_diff(minute) < 5);
        let ids = arrivals.entry((minute, message.sender.clone())).or_default();
        if ids.len() as u64 >= 3 * u64::from(rate.get()) && !ids.contains(&message.id) {
            return Err(("rate_limit", format!("`{}` is far past `messages.per_minute`, {rate}", message.sender)));
        }
        ids.insert(message.id.clone());
        Ok(())
    }

    async fn check_reply(&self, reply: &Message) -> Result<Option<Objection>> {
        let Some(id) = &reply.reply_to else { return Ok(None) };
        // A reply can overtake the `queued` event of its question, by a takeover if the asker died in between.
        let patience = Instant::now() + self.bus.limits.lease.0 * 3;
        while owner_of(id) == Some(self.name()) {
            match self.recorded(id, "queued").await?.and_then(|event| event.message) {
                Some(asked) if asked.recipient != reply.sender => break,
                Some(asked) if reply.hops <= asked.hops => {
                    return Ok(Some(("hop_limit", "a reply has more hops than what it answers".to_owned())));
                }
                Some(_) => return Ok(None),
                None if Instant::now() > patience => break,
                None => sleep(CLOCK_POLL).await,
            }
        }
        Ok(Some(("unknown_reply_to", format!("`reply_to` is not the id of a message that went to `{}`", reply.sender))))
    }

    pub async fn await_tick(&self, tick: u64) {
        let mut clock = self.clock.subscribe();
        // What was read last may be of a broker that has since lost its data.
        while clock.wait_for(|now| *now >= tick).await.is_ok() && !self.has_reached(tick).await {
            sleep(CLOCK_POLL).await;
        }
    }

    pub async fn has_reached(&self, tick: u64) -> bool {
        tick == 0 || self.tick().await.is_ok_and(|now| now >= tick)
    }

    /// One reader of the clock for all the messages that wait for it.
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

    /// From here on the recipient knows of the message, and whoever awaits it as a reply gets it.
    pub async fn deliver(&self, message: &Message, cause: &Occasion) -> Result<()> {
        self.record(MessageEvent::of("delivered", message, cause)).await?;
        if let Some(question) = &message.reply_to {
            retry_forever("pass a reply on", || {
                self.bus.mail().create(MailRecordKind::Notes, question, "reply", message.clone())
            })
            .await?;
        }
        Ok(())
    }

    /// The first reply to one of this agent's messages, once it is delivered to any of its replicas.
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

    /// Counts a start of a message's handler. Deliveries cannot stand in for starts: a
    /// message that waits is delivered anew whenever its holder is replaced.
    pub async fn count_start(&self, id: &str) -> Result<Started> {
        let (own, mut started) = (crate::protocol::new_id(), Started { number: 0, counted: 0 });
        loop {
            (started.number, started.counted) = (started.number + 1, started.counted + 1);
            let name = format!("start-{}", started.number);
            if retry_forever("count a start", || self.bus.mail().create(MailRecordKind::Notes, id, &name, own.clone()))
                .await?
                == own
            {
                return Ok(started);
            }
            let name = format!("handed-back-{}", started.number);
            let excuse =
                retry_forever("count a start", || self.bus.mail().get::<bool>(MailRecordKind::Notes, id, &name))
                    .await?;
            started.counted -= u32::from(excuse.is_some());
        }
    }

    /// A start that a deploy has cut short is neither a failure nor a crash.
    pub async fn excuse_start(&self, id: &str, started: &Started) -> Result<()> {
        let name = format!("handed-back-{}", started.number);
        retry_forever("count a start", || self.bus.mail().create(MailRecordKind::Notes, id, &name, true))
            .await
            .map(drop)
    }
}

pub(crate) struct Started {
    number: u32,
    /// Its number among the starts that were not excused.
    pub counted: u32,
}

//! The records about messages between agents: what happened to each message, and the notes of its handler. They expire
//! after `limits.retention`. The messages themselves travel through inboxes.

use std::fmt::Display;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::nats::subjects::Token;
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) enum MailRecordKind {
    /// What an agent did with a message. Clients read these.
    Events,
    /// What an agent keeps for itself about a message: its handler's starts and checkpoints, and the first reply.
    Notes,
}

/// The records about messages between agents.
#[derive(Clone, Copy)]
pub(crate) struct Mail<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn mail(&self) -> Mail<'_> {
        Mail { bus: self }
    }
}

impl Mail<'_> {
    pub(super) fn subject(self, kind: MailRecordKind, writer: &str, id: &str, name: impl Display) -> String {
        let prefix = match kind {
            MailRecordKind::Events => "mail",
            MailRecordKind::Notes => "mailnote",
        };
        self.bus.subjects.prefixed(format_args!("{prefix}.{writer}.{}.{name}", Token(id)))
    }

    /// Stores a record about a message, unless this identity already has one of that name. Returns whichever came
    /// first.
    pub async fn create<T: Serialize + DeserializeOwned>(
        self,
        kind: MailRecordKind,
        id: &str,
        name: &str,
        record: T,
    ) -> Result<T> {
        let subject = self.subject(kind, self.bus.identity(), id, name);
        self.bus.streams().create_record(StreamKind::Mail, &subject, record).await
    }

    /// This identity's own record about a message.
    pub async fn get<T: DeserializeOwned>(self, kind: MailRecordKind, id: &str, name: &str) -> Result<Option<T>> {
        let streams = self.bus.streams();
        let subject = self.subject(kind, self.bus.identity(), id, name);
        Ok(streams.first_valid(StreamKind::Mail, &subject, |raw| streams.open_owned_record(raw)).await?.found())
    }

    /// All agents' events about a message, oldest first, each with its writer.
    pub async fn events_of<T: DeserializeOwned>(self, id: &str) -> Result<Vec<(String, T)>> {
        let streams = self.bus.streams();
        let filter = self.subject(MailRecordKind::Events, "*", id, "*");
        let stored = streams.scan(StreamKind::Mail, &filter, 0, usize::MAX).await?;
        let open = |raw: &Raw| Some((raw.owner().to_owned(), streams.open_owned_record(raw).ok()?));
        Ok(stored.iter().filter_map(open).collect())
    }

    /// Reads the events of all messages, and keeps what `select` returns.
    pub async fn search_events<E: DeserializeOwned, T>(self, select: impl Fn(E) -> Option<T>) -> Result<Vec<T>> {
        let select_event = |raw: &Raw| {
            let is_event = raw.subject.split('.').nth(2) == Some("mail");
            is_event.then(|| self.bus.streams().open_owned_record(raw).ok()).flatten().and_then(&select)
        };
        self.bus.eraser().search(StreamKind::Mail, select_event).await
    }

    /// Removes all agents' records about a message. The events go last, because the message is found by them.
    pub async fn erase(self, id: &str) -> Result<()> {
        for kind in [MailRecordKind::Notes, MailRecordKind::Events] {
            self.bus.eraser().purge(StreamKind::Mail, &self.subject(kind, "*", id, "*"), None).await?;
        }
        Ok(())
    }

    /// Calls `visit` with the events of all messages, newest first, until it returns false.
    pub async fn visit_recent_events<T: DeserializeOwned>(self, mut visit: impl FnMut(T) -> bool) -> Result<()> {
        let streams = self.bus.streams();
        let state = streams.info(StreamKind::Mail).await?.state;
        let sequences = stream::iter((state.first_sequence.max(1)..=state.last_sequence).rev());
        let mut stored = sequences.map(|sequence| streams.get(StreamKind::Mail, Query::At(sequence))).buffered(32);
        while let Some(found) = stored.try_next().await? {
            if let Some(raw) = found
                && raw.subject.split('.').nth(2) == Some("mail")
                && let Ok(event) = streams.open_owned_record(&raw)
                && !visit(event)
            {
                break;
            }
        }
        Ok(())
    }
}

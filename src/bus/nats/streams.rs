//! Reading and writing messages and signed records on any stream.
//!
//! Reads go to the node that leads the stream, because a follower may be behind.

use std::ops::RangeInclusive;

use async_nats::HeaderMap;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::context::{PublishError, PublishErrorKind};
use async_nats::jetstream::message::{self, PublishMessage, StreamMessage};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{Info, RawMessage, Stream};
use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::stream_kind::StreamKind;
use crate::bus::Bus;
use crate::error::{Error, Result};
use crate::protocol::{Cause, Domain, Refusal, Sealed, Timestamp, codec};

/// Tells apart the copies of a stream that a process may be given: after a reconnect, or by another node of a cluster.
///
/// A server that was killed can come back with *revived* messages. If a subject keeps only its latest message, and that
/// one was deleted, an earlier one takes its place. So whoever has removed such messages looks again in a new copy.
#[derive(Clone, PartialEq)]
pub(crate) struct StreamCopy {
    connection: tokio::time::Instant,
    node: Option<String>,
}

/// The format of every record that is neither a frame nor a log entry.
pub(in crate::bus) const RECORD_FORMAT: u32 = 1;

/// A message as it came from the broker. Its signature has not been checked.
#[derive(Debug, Clone)]
pub(crate) struct Raw {
    pub subject: String,
    /// The sequence in its stream, or 0 if the message was not stored.
    pub sequence: u64,
    pub payload: Bytes,
    pub time: Timestamp,
}

impl Raw {
    /// The stored message that a consumer has delivered.
    pub(in crate::bus) fn of_delivery(message: &async_nats::Message, delivery: &message::Info) -> Self {
        let time = std::time::SystemTime::from(delivery.published).into();
        Self { sequence: delivery.stream_sequence, time, ..Self::from(message) }
    }

    /// The identity in a subject of the form `muster.SYSTEM.PREFIX.IDENTITY.…`, as mail records and memories have.
    pub(in crate::bus) fn owner(&self) -> &str {
        self.subject.split('.').nth(3).unwrap_or_default()
    }
}

impl TryFrom<RawMessage> for Raw {
    type Error = Error;

    fn try_from(encoded: RawMessage) -> Result<Self> {
        let message = StreamMessage::try_from(RawMessage { headers: None, ..encoded }).map_err(broker_error)?;
        Ok(Self {
            subject: message.subject.to_string(),
            sequence: message.sequence,
            payload: message.payload,
            time: std::time::SystemTime::from(message.time).into(),
        })
    }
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

/// Which message of a stream to read.
pub(in crate::bus) enum Query<'a> {
    /// The message with this sequence.
    At(u64),
    /// The last message that matches a subject filter.
    Last(&'a str),
    /// The first message that matches a subject filter, at or after a sequence.
    Next(&'a str, u64),
}

/// What [`Streams::first_valid`] found on a subject.
pub(in crate::bus) enum FirstValid<T> {
    Found(T),
    /// The subject is empty, or holds only junk. A write to it must expect `last_sequence`.
    Missing {
        last_sequence: u64,
    },
}

impl<T> FirstValid<T> {
    pub fn found(self) -> Option<T> {
        match self {
            Self::Found(value) => Some(value),
            Self::Missing { .. } => None,
        }
    }
}

/// The envelope in which a record is signed and stored.
#[derive(Serialize, Deserialize)]
struct Record<T> {
    format: u32,
    record: T,
}

/// Plain reads and writes on any stream. The stores are built on these.
#[derive(Clone, Copy)]
pub(in crate::bus) struct Streams<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub(in crate::bus) fn streams(&self) -> Streams<'_> {
        Streams { bus: self }
    }
}

impl<'a> Streams<'a> {
    pub async fn stream(self, kind: StreamKind) -> Result<Stream<()>> {
        self.bus.jetstream.get_stream_no_info(self.bus.subjects.stream_name(kind)).await.map_err(broker_error)
    }

    /// The stream's configuration and state, as of now.
    pub async fn info(self, kind: StreamKind) -> Result<Info> {
        self.stream(kind).await?.get_info().await.map_err(broker_error)
    }

    /// Which copy of a stream answers now.
    pub async fn copy_in_use(self, kind: StreamKind) -> Result<StreamCopy> {
        let connection = self.bus.link().since;
        let cluster = if self.bus.is_clustered() { self.info(kind).await?.cluster } else { None };
        Ok(StreamCopy { connection, node: cluster.and_then(|cluster| cluster.leader) })
    }

    pub async fn get(self, kind: StreamKind, query: Query<'_>) -> Result<Option<Raw>> {
        self.get_encoded(kind, query).await?.map(Raw::try_from).transpose()
    }

    /// Reads a message without decoding its headers and payload. The client library's own read fails on a header that
    /// it cannot parse, and anybody can store such a header.
    pub fn get_encoded(self, kind: StreamKind, query: Query<'_>) -> BoxFuture<'a, Result<Option<RawMessage>>> {
        #[derive(Deserialize)]
        struct Found {
            message: RawMessage,
        }
        let request = match query {
            Query::At(sequence) => json!({"seq": sequence}),
            Query::Last(subject) => json!({"last_by_subj": subject}),
            Query::Next(subject, from) => json!({"next_by_subj": subject, "seq": from.max(1)}),
        };
        let subject = format!("STREAM.MSG.GET.{}", self.bus.subjects.stream_name(kind));
        Box::pin(async move {
            self.bus.provisioning().require_done().await?;
            match self.bus.jetstream.request(subject, &request).await.map_err(broker_error)? {
                Response::Ok(Found { message }) => Ok(Some(message)),
                Response::Err { error } if error.error_code() == ErrorCode::NO_MESSAGE_FOUND => Ok(None),
                Response::Err { error } if error.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                    Err(self.unprovisioned_error())
                }
                Response::Err { error } => Err(broker_error(error)),
            }
        })
    }

    /// Up to `limit` messages that match `filter`, from the sequence `from` on.
    pub async fn scan(self, kind: StreamKind, filter: &str, mut from: u64, limit: usize) -> Result<Vec<Raw>> {
        let mut found = Vec::new();
        while found.len() < limit
            && let Some(raw) = self.get(kind, Query::Next(filter, from)).await?
        {
            from = raw.sequence + 1;
            found.push(raw);
        }
        Ok(found)
    }

    /// What `select` returns for the messages in a range of sequences that match `filter`. The broker returns one
    /// message for each request, and the next request needs that message's sequence. So the range is split into parts
    /// that are read concurrently.
    pub async fn scan_range<T>(
        self,
        kind: StreamKind,
        filter: &str,
        range: RangeInclusive<u64>,
        select: impl Fn(Raw) -> Option<T>,
    ) -> Result<Vec<T>> {
        const PARTS: u64 = 16;
        let end = *range.end();
        let width = (end + 1).saturating_sub(*range.start()).div_ceil(PARTS).max(1);
        let select = &select;
        let read = |first: u64| async move {
            let last = (first + width - 1).min(end);
            let mut from = first;
            let mut found = Vec::new();
            while from <= last
                && let Some(raw) = self.get(kind, Query::Next(filter, from)).await?.filter(|raw| raw.sequence <= last)
            {
                from = raw.sequence + 1;
                found.extend(select(raw));
            }
            Ok::<_, Error>(found)
        };
        Ok(try_join_all(range.step_by(width as usize).map(read)).await?.into_iter().flatten().collect())
    }

    /// The first message on a subject that `open` accepts. Junk before it is recorded as dead letters.
    pub async fn first_valid<T>(
        self,
        kind: StreamKind,
        subject: &str,
        open: impl Fn(&Raw) -> Result<T, Refusal>,
    ) -> Result<FirstValid<T>> {
        // An empty subject is the usual case, and asking for the last message is the cheap way to see it.
        let Some(last) = self.get(kind, Query::Last(subject)).await? else {
            return Ok(FirstValid::Missing { last_sequence: 0 });
        };
        let mut from = 0;
        while from <= last.sequence
            && let Some(raw) = self.get(kind, Query::Next(subject, from)).await?
        {
            from = raw.sequence + 1;
            match open(&raw) {
                Ok(valid) => return Ok(FirstValid::Found(valid)),
                Err(refusal) => self.bus.dead_letters().record_junk(&raw, &refusal).await,
            }
        }
        Ok(FirstValid::Missing { last_sequence: last.sequence })
    }

    /// Stores a message and returns its sequence. With `after`, the broker stores it only if that is the last sequence
    /// on the subject, where 0 stands for an empty subject.
    ///
    /// `None` means that another write came first, so the caller must read the subject and decide from what is there.
    /// It must do the same after an error, because the write may have been stored. A write with a `Nats-Msg-Id` also
    /// returns `None` while an earlier write with that id is not confirmed.
    pub fn put(
        self,
        subject: &'a str,
        payload: impl Into<Bytes>,
        after: Option<u64>,
        headers: HeaderMap,
    ) -> BoxFuture<'a, Result<Option<u64>>> {
        let mut message = PublishMessage::build().payload(payload.into());
        if !headers.is_empty() {
            message = message.headers(headers);
        }
        if let Some(sequence) = after {
            message = message.expected_last_subject_sequence(sequence);
        }
        self.publish(subject, message)
    }

    fn publish(self, subject: &'a str, message: PublishMessage) -> BoxFuture<'a, Result<Option<u64>>> {
        Box::pin(async move {
            let sent = async { self.bus.jetstream.send_publish(subject.to_owned(), message).await?.await };
            match sent.await {
                Ok(ack) => Ok(Some(ack.sequence).filter(|sequence| *sequence > 0)),
                Err(error) => self.check_publish_error(subject, error).map(|()| None),
            }
        })
    }

    /// Returns `Ok` if a publish failed only because it conflicts with another write. Any other error is given words
    /// and a remedy.
    pub fn check_publish_error(self, subject: &str, error: PublishError) -> Result<()> {
        let cause =
            std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<async_nats::jetstream::Error>());
        match (error.kind(), cause.map(async_nats::jetstream::Error::error_code)) {
            // The last sequence is not the expected one (10071, 10164), or a write with this id is in progress (10158).
            (_, Some(ErrorCode(10071 | 10158 | 10164))) => Ok(()),
            (_, Some(ErrorCode(10077))) if error.to_string().contains("per subject") => {
                Err(self.bus.inboxes().full_error(subject))
            }
            // These are the storage limits of the account, of the server, and of the stream or its disk.
            (_, Some(ErrorCode(10002 | 10023 | 10077))) => {
                let remedy = "raise the broker's max_file_store, or `broker.storage` if the stream has a max_bytes, or \
                    lower `limits.retention`";
                let message = format!("the broker's store is full, or cannot be written: {error}");
                Err(Error::broker(message).help(remedy).caused_by(error))
            }
            (PublishErrorKind::StreamNotFound, _) => Err(self.unprovisioned_error()),
            (PublishErrorKind::MaxPayloadExceeded, _) => {
                Err(broker_error(error).help("give the broker a max_payload of 1 MiB or more"))
            }
            _ => Err(broker_error(error)),
        }
    }

    /// Removes one message, and succeeds if it is gone already. Unlike a purge, this costs the same however much the
    /// stream holds.
    pub async fn delete(self, kind: StreamKind, sequence: u64) -> Result<()> {
        let subject = format!("STREAM.MSG.DELETE.{}", self.bus.subjects.stream_name(kind));
        let request = json!({"seq": sequence, "no_erase": true});
        let response: Response<IgnoredAny> =
            self.bus.jetstream.request(subject, &request).await.map_err(broker_error)?;
        match response {
            Response::Err { error } if self.get(kind, Query::At(sequence)).await?.is_some() => Err(broker_error(error)),
            _ => Ok(()),
        }
    }

    /// Removes the last message on a subject. That empties the subject in a stream that keeps only the latest.
    pub async fn delete_last(self, kind: StreamKind, subject: &str) -> Result<()> {
        match self.get(kind, Query::Last(subject)).await? {
            Some(raw) => self.delete(kind, raw.sequence).await,
            None => Ok(()),
        }
    }

    /// Whether the message that was stored with this sequence and at this time is still there. After the broker is
    /// restored from an older backup, another message may have the same sequence.
    pub async fn still_has(self, kind: StreamKind, sequence: u64, time: Timestamp) -> Result<bool> {
        Ok(self.get(kind, Query::At(sequence)).await?.is_some_and(|raw| raw.time == time))
    }

    pub(super) fn unprovisioned_error(self) -> Error {
        // A cluster answers in the same way while it elects a stream's leader.
        let or_else = if self.bus.is_clustered() { ", or is choosing the node that serves one" } else { "" };
        Error::broker(format!("the broker has no streams for system `{}`{or_else}", self.bus.subjects.system))
            .help("start a `muster-leader`, which creates them, and check that the broker runs with JetStream")
    }

    /// Stores a message as the next after the sequence `after` on its subject, and returns its sequence. Returns `None`
    /// if another message came first.
    ///
    /// After a partition, a cluster may confirm a write whose condition only an old copy meets, so there the message is
    /// read back. One that is not the next stays stored, and the subject's readers must pass over it.
    pub async fn append(self, kind: StreamKind, subject: &str, payload: Bytes, after: u64) -> Result<Option<u64>> {
        let Some(sequence) = self.put(subject, payload, Some(after), HeaderMap::new()).await? else { return Ok(None) };
        if sequence == after + 1 || self.bus.is_single_node() {
            return Ok(Some(sequence));
        }
        let next = self.get(kind, Query::Next(subject, after + 1)).await?;
        Ok(next.map(|raw| raw.sequence).filter(|next| *next == sequence))
    }

    /// Encodes a record, and signs it for one subject.
    pub fn seal_record(self, subject: &str, record: &impl Serialize) -> Vec<u8> {
        Sealed::seal(&self.bus.signer(), Domain::Record, subject, encode_record(record))
    }

    /// Stores a record, whatever the subject holds already.
    pub async fn put_record(self, subject: &str, record: &impl Serialize) -> Result<()> {
        self.put(subject, self.seal_record(subject, record), None, HeaderMap::new()).await.map(drop)
    }

    /// Stores a record unless the subject already has one by this identity. Returns whichever record came first.
    pub async fn create_record<T: Serialize + DeserializeOwned>(
        self,
        kind: StreamKind,
        subject: &str,
        record: T,
    ) -> Result<T> {
        let payload = self.seal_record(subject, &record);
        let mut after = 0;
        while self.put(subject, payload.clone(), Some(after), HeaderMap::new()).await?.is_none() {
            match self.first_valid(kind, subject, |raw| self.open_record(raw, &[self.bus.identity()])).await? {
                FirstValid::Found(winner) => return Ok(winner),
                FirstValid::Missing { last_sequence } if last_sequence == after => {
                    return Err(broker_error("another write to the record is under way"));
                }
                FirstValid::Missing { last_sequence } => after = last_sequence,
            }
        }
        Ok(record)
    }

    /// Verifies and decodes a record, which one of `writers` must have signed.
    pub fn open_record<T: DeserializeOwned>(self, raw: &Raw, writers: &[&str]) -> Result<T, Refusal> {
        let (writer, record) = self.open_signed_record(raw)?;
        if !writers.contains(&writer.as_str()) {
            return Err(Refusal::new(Cause::NotAllowed, format!("`{writer}` may not write this record")));
        }
        Ok(record)
    }

    /// Verifies and decodes a record, which the [owner](Raw::owner) of its subject must have signed.
    pub fn open_owned_record<T: DeserializeOwned>(self, raw: &Raw) -> Result<T, Refusal> {
        self.open_record(raw, &[raw.owner()])
    }

    /// Verifies and decodes a record that any identity has signed. Returns that identity too.
    pub fn open_signed_record<T: DeserializeOwned>(self, raw: &Raw) -> Result<(String, T), Refusal> {
        let sealed = self.bus.unseal(Domain::Record, raw)?;
        match codec::decode::<Record<IgnoredAny>>(&sealed.bytes)?.format {
            ..=RECORD_FORMAT => Ok((sealed.signer, codec::decode_checked::<Record<T>>(&sealed.bytes)?.record)),
            newer => Err(Refusal::new(Cause::UnknownVersion, format!("record format {newer} is from a later release"))),
        }
    }
}

pub(in crate::bus) fn encode_record(record: &impl Serialize) -> Vec<u8> {
    codec::encode(&Record { format: RECORD_FORMAT, record })
}

/// The error for a request that the broker did not carry out. It is retryable.
pub(in crate::bus) fn broker_error(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    let error = error.into();
    Error::broker(format!("the broker did not do as asked: {error}")).caused_by(error)
}

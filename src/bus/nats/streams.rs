//! Reads and writes on a stream. Reads go to the stream's leader, since a follower may be behind.

use async_nats::HeaderMap;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::context::{PublishError, PublishErrorKind};
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{RawMessage, Stream};
use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::subjects::Store;
use crate::bus::Bus;
use crate::error::{Error, Result};
use crate::protocol::{Cause, Domain, Refusal, Sealed, Timestamp, codec};

/// The format of every record that is neither a frame nor a log entry.
pub(in crate::bus) const RECORD_FORMAT: u32 = 1;

/// A message as it came, not yet believed.
#[derive(Debug, Clone)]
pub(crate) struct Raw {
    pub subject: String,
    /// Its place in its stream; 0 if it was not stored.
    pub sequence: u64,
    pub payload: Bytes,
    pub time: Timestamp,
}

impl TryFrom<RawMessage> for Raw {
    type Error = Error;

    fn try_from(encoded: RawMessage) -> Result<Self> {
        let message = StreamMessage::try_from(RawMessage { headers: None, ..encoded }).map_err(refused)?;
        Ok(Self {
            subject: message.subject.to_string(),
            sequence: message.sequence,
            payload: message.payload,
            time: std::time::SystemTime::from(message.time).into(),
        })
    }
}

pub(in crate::bus) enum Query<'a> {
    At(u64),
    Last(&'a str),
    /// The first message that matches, at or after a sequence.
    Next(&'a str, u64),
}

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
    pub async fn stream(self, store: Store) -> Result<Stream<()>> {
        self.bus.jetstream.get_stream_no_info(self.bus.names.stream(store)).await.map_err(refused)
    }

    pub async fn get(self, store: Store, query: Query<'_>) -> Result<Option<Raw>> {
        self.get_encoded(store, query).await?.map(Raw::try_from).transpose()
    }

    /// The client library's own read fails on a header that it cannot parse, and anybody can store one.
    pub fn get_encoded(self, store: Store, query: Query<'_>) -> BoxFuture<'a, Result<Option<RawMessage>>> {
        #[derive(Deserialize)]
        struct Found {
            message: RawMessage,
        }
        let request = match query {
            Query::At(sequence) => json!({"seq": sequence}),
            Query::Last(subject) => json!({"last_by_subj": subject}),
            Query::Next(subject, from) => json!({"next_by_subj": subject, "seq": from.max(1)}),
        };
        let subject = format!("STREAM.MSG.GET.{}", self.bus.names.stream(store));
        Box::pin(async move {
            self.bus.provisioning().require_done().await?;
            match self.bus.jetstream.request(subject, &request).await.map_err(refused)? {
                Response::Ok(Found { message }) => Ok(Some(message)),
                Response::Err { error } if error.error_code() == ErrorCode::NO_MESSAGE_FOUND => Ok(None),
                Response::Err { error } => Err(refused(error)),
            }
        })
    }

    /// The messages that match, from a sequence on and at most `limit` of them.
    pub async fn scan(self, store: Store, filter: &str, mut from: u64, limit: usize) -> Result<Vec<Raw>> {
        let mut found = Vec::new();
        while found.len() < limit
            && let Some(raw) = self.get(store, Query::Next(filter, from)).await?
        {
            from = raw.sequence + 1;
            found.push(raw);
        }
        Ok(found)
    }

    /// The messages that match, up to and including `end`. The broker gives one message for each request, and the next
    /// request needs its sequence, so the range is read in several parts at once.
    pub async fn scan_range(self, store: Store, filter: &str, from: u64, end: u64) -> Result<Vec<Raw>> {
        const PARTS: u64 = 16;
        let width = (end + 1).saturating_sub(from).div_ceil(PARTS).max(1);
        let read = |first: u64| async move {
            let (mut found, mut from, last) = (Vec::new(), first, (first + width - 1).min(end));
            while from <= last
                && let Some(raw) = self.get(store, Query::Next(filter, from)).await?.filter(|raw| raw.sequence <= last)
            {
                from = raw.sequence + 1;
                found.push(raw);
            }
            Ok::<_, Error>(found)
        };
        Ok(try_join_all((from..=end).step_by(width as usize).map(read)).await?.concat())
    }

    /// The first message on a subject that `open` accepts, and the sequence that a write must follow if there is none.
    pub async fn first_valid<T>(
        self,
        store: Store,
        subject: &str,
        open: impl Fn(&Raw) -> Result<T, Refusal>,
    ) -> Result<(Option<T>, u64)> {
        // An empty subject is the usual case, and asking for the last message is the cheap way to see it.
        let Some(last) = self.get(store, Query::Last(subject)).await? else { return Ok((None, 0)) };
        let mut from = 0;
        while from <= last.sequence
            && let Some(raw) = self.get(store, Query::Next(subject, from)).await?
        {
            from = raw.sequence + 1;
            match open(&raw) {
                Ok(valid) => return Ok((Some(valid), last.sequence)),
                Err(refusal) => self.bus.dead_letters().record_junk(&raw, &refusal).await,
            }
        }
        Ok((None, last.sequence))
    }

    /// Stores a message and returns its sequence. With `after`, only if that is the subject's last sequence: `None`
    /// then means that the caller must read the subject and decide from what is there. So must one that gets an
    /// error, since the write may have landed. A write with an id gives `None` while its twin is not confirmed.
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
            sent.await
                .map_or_else(|error| self.explain(subject, error), |ack| Ok(Some(ack.sequence).filter(|at| *at > 0)))
        })
    }

    pub fn explain(self, subject: &str, error: PublishError) -> Result<Option<u64>> {
        let cause =
            std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<async_nats::jetstream::Error>());
        match (error.kind(), cause.map(async_nats::jetstream::Error::error_code)) {
            (_, Some(ErrorCode(10071 | 10158 | 10164))) => Ok(None),
            (_, Some(ErrorCode(10077))) if error.to_string().contains("per subject") => Err(self.bus.inboxes().full_error(subject)),
            // The limit of the account, of the server, and of the stream or its disk.
            (_, Some(ErrorCode(10002 | 10023 | 10077))) => {
                Err(Error::broker(format!("the broker's store is full, or cannot be written: {error}"))
                    .help("raise the broker's max_file_store, or the stream's max_bytes if it has one, or lower `limits.retention`").caused_by(error))
            }
            (PublishErrorKind::StreamNotFound, _) => Err(self.unprovisioned_error()),
            (PublishErrorKind::MaxPayloadExceeded, _) => {
                Err(refused(error).help("give the broker a max_payload of 1 MiB or more"))
            }
            _ => Err(refused(error)),
        }
    }

    /// Removes one message, which need not be there. Unlike a purge, it costs the same however much is stored.
    pub async fn delete(self, store: Store, sequence: u64) -> Result<()> {
        let (subject, request) =
            (format!("STREAM.MSG.DELETE.{}", self.bus.names.stream(store)), json!({"seq": sequence, "no_erase": true}));
        match self
            .bus
            .jetstream
            .request::<_, _, Response<serde::de::IgnoredAny>>(subject, &request)
            .await
            .map_err(refused)?
        {
            Response::Err { error } if self.get(store, Query::At(sequence)).await?.is_some() => Err(refused(error)),
            _ => Ok(()),
        }
    }

    /// Removes the record of a subject in a store that keeps only the latest.
    pub async fn remove(self, store: Store, subject: &str) -> Result<()> {
        match self.get(store, Query::Last(subject)).await? {
            Some(raw) => self.delete(store, raw.sequence).await,
            None => Ok(()),
        }
    }

    /// Whether the message that was stored at this place and time is still there. After the store is restored from an
    /// older copy, another may have its sequence.
    pub async fn still_has(self, store: Store, sequence: u64, time: Timestamp) -> Result<bool> {
        Ok(self.get(store, Query::At(sequence)).await?.is_some_and(|raw| raw.time == time))
    }

    pub async fn purge(self, store: Store, filter: String) -> Result<()> {
        self.stream(store).await?.purge().filter(filter).await.map(drop).map_err(refused)
    }

    pub(super) fn unprovisioned_error(self) -> Error {
        Error::broker(format!("the broker has no streams for system `{}`", self.bus.names.system))
            .help("start a `muster-leader`, which creates them, and check that the broker runs with JetStream")
    }

    pub fn seal_record(self, subject: &str, record: &impl Serialize) -> Vec<u8> {
        Sealed::seal(&self.bus.signer(), Domain::Record, subject, encode_record(record))
    }

    /// Stores a record with no regard for what the subject holds.
    pub async fn put_record(self, subject: &str, record: &impl Serialize) -> Result<()> {
        self.put(subject, self.seal_record(subject, record), None, HeaderMap::new()).await.map(drop)
    }

    /// Stores a record unless the subject has one by this identity, and returns the one that holds.
    pub async fn create_record<T: Serialize + DeserializeOwned>(
        self,
        store: Store,
        subject: &str,
        record: T,
    ) -> Result<T> {
        let (payload, mut after) = (self.seal_record(subject, &record), 0);
        while self.put(subject, payload.clone(), Some(after), HeaderMap::new()).await?.is_none() {
            match self.first_valid(store, subject, |raw| self.open_record(raw, &[self.bus.identity()])).await? {
                (Some(winner), _) => return Ok(winner),
                (None, last) if last == after => return Err(refused("another write to the record is under way")),
                (None, last) => after = last,
            }
        }
        Ok(record)
    }

    /// Opens a record that one of `writers` signed.
    pub fn open_record<T: DeserializeOwned>(self, raw: &Raw, writers: &[&str]) -> Result<T, Refusal> {
        let (writer, record) = self.open_signed_record(raw)?;
        if !writers.contains(&writer.as_str()) {
            return Err(Refusal::new(Cause::NotAllowed, format!("`{writer}` may not write this record")));
        }
        Ok(record)
    }

    /// Opens anybody's record, and says whose it is.
    pub fn open_signed_record<T: DeserializeOwned>(self, raw: &Raw) -> Result<(String, T), Refusal> {
        let sealed = self.bus.unseal(Domain::Record, raw)?;
        match codec::decode::<Record<serde::de::IgnoredAny>>(&sealed.bytes)?.format {
            ..=RECORD_FORMAT => Ok((sealed.signer, codec::decode_checked::<Record<T>>(&sealed.bytes)?.record)),
            newer => Err(Refusal::new(Cause::UnknownVersion, format!("record format {newer} is from a later release"))),
        }
    }
}

pub(in crate::bus) fn encode_record(record: &impl Serialize) -> Vec<u8> {
    codec::encode(&Record { format: RECORD_FORMAT, record })
}

pub(in crate::bus) fn refused(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    let error = error.into();
    Error::broker(format!("the broker did not do as asked: {error}")).caused_by(error)
}

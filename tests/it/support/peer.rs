//! The wire format, written a second time with none of the library's code, to read what is stored and to forge it.

use std::time::{SystemTime, UNIX_EPOCH};

use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::{Value, json};

use super::{System, eventually};

/// A name and a key to sign with. The two need not belong together.
pub struct Identity {
    pub name: String,
    pub key: KeyPair,
}

#[derive(Serialize, Deserialize)]
struct Sealed {
    signer: String,
    key: String,
    signature: ByteBuf,
    bytes: ByteBuf,
}

impl Identity {
    pub fn of(system: &System, name: &str) -> Self {
        let key = KeyPair::from_seed(system.read(&format!(".muster/keys/{name}.key")).trim()).unwrap();
        Self { name: name.to_owned(), key }
    }

    /// Claims the name, with a key that nobody trusts.
    pub fn posing_as(name: &str) -> Self {
        Self { name: name.to_owned(), key: KeyPair::new_user() }
    }

    /// `domain` is `frame`, `log` or `record`.
    pub fn seal(&self, domain: &str, subject: &str, content: &impl Serialize) -> Vec<u8> {
        self.seal_bytes(domain, subject, encode(content))
    }

    pub fn seal_bytes(&self, domain: &str, subject: &str, bytes: Vec<u8>) -> Vec<u8> {
        let signed = [format!("muster/{domain}/1\0muster.test.{subject}\0").as_bytes(), &bytes].concat();
        let signature = self.key.sign(&signed).unwrap().into();
        encode(&Sealed { signer: self.name.clone(), key: self.key.public_key(), signature, bytes: bytes.into() })
    }
}

pub fn encode(content: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(content).unwrap()
}

/// A frame dated now. A run's own frames have its id as their `task`.
pub fn frame(method: &str, from: &str, to: &str, (run, task): (&str, &str), body: Value) -> Value {
    json!({
        "message_id": uuid::Uuid::now_v7().to_string(), "schema_version": "1.0.0", "method": method, "from": from, "to": to,
        "run_id": run, "task_id": task, "attempt": 1, "body": body,
        "timestamp": SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64,
    })
}

#[derive(Debug, Clone)]
pub struct Stored {
    pub subject: String,
    pub sequence: u64,
    pub payload: Vec<u8>,
}

impl Stored {
    /// The frame, log entry or record inside. The signature is not checked.
    pub fn content(&self) -> Value {
        rmp_serde::from_slice(&rmp_serde::from_slice::<Sealed>(&self.payload).unwrap().bytes).unwrap()
    }
}

/// A connection to a test's broker. Subjects are given without `muster.test.`.
pub struct Peer {
    jetstream: async_nats::jetstream::Context,
    runtime: tokio::runtime::Runtime,
}

impl Peer {
    pub fn new(system: &System) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let connect = async { async_nats::connect(system.url.as_ref().unwrap()).await.map(async_nats::jetstream::new) };
        let mut jetstream = runtime.block_on(connect).unwrap();
        jetstream.set_timeout(std::time::Duration::from_secs(30));
        Self { jetstream, runtime }
    }

    /// Stores bytes, and returns their sequence.
    pub fn put(&self, subject: &str, payload: impl Into<Vec<u8>>) -> u64 {
        let sent = self.jetstream.publish(format!("muster.test.{subject}"), payload.into().into());
        self.runtime.block_on(async { sent.await.unwrap().await.unwrap().sequence })
    }

    /// Signs a frame and stores it.
    pub fn send(&self, signer: &Identity, subject: &str, frame: &Value) -> u64 {
        self.put(subject, signer.seal("frame", subject, frame))
    }

    /// The messages that match a filter, oldest first.
    pub fn stored(&self, filter: &str) -> Vec<Stored> {
        let (mut found, subject) = (Vec::<Stored>::new(), format!("muster.test.{filter}"));
        let stream = self.runtime.block_on(self.jetstream.get_stream_no_info(stream_of(filter))).unwrap();
        loop {
            let from = found.last().map_or(1, |last| last.sequence + 1);
            match self.runtime.block_on(stream.raw_message_builder().next_by_subject(&subject).sequence(from).send()) {
                Ok(message) => found.push(Stored {
                    subject: message.subject["muster.test.".len()..].to_owned(),
                    sequence: message.sequence,
                    payload: message.payload.into(),
                }),
                Err(error) if error.kind() == async_nats::jetstream::stream::RawMessageErrorKind::NoMessageFound => {
                    return found;
                }
                Err(error) => panic!("cannot read {filter}: {error}"),
            }
        }
    }

    /// The subjects of the messages, in any stream, that have a text in their subject, headers or payload. The text is
    /// also looked for in hexadecimal, which is how a dead letter quotes a message.
    pub fn subjects_with(&self, text: &str) -> Vec<String> {
        use futures_util::TryStreamExt;
        let forms = [text.to_owned(), text.bytes().map(|byte| format!("{byte:02x}")).collect()];
        let mut found = Vec::new();
        for name in self.runtime.block_on(self.jetstream.stream_names().try_collect::<Vec<_>>()).unwrap() {
            let stream = self.runtime.block_on(self.jetstream.get_stream(name)).unwrap();
            let state = &stream.cached_info().state;
            // Each sequence is asked for, so that nothing depends on the broker's index of subjects.
            for sequence in state.first_sequence.max(1)..=state.last_sequence {
                let message = match self.runtime.block_on(stream.get_raw_message(sequence)) {
                    Ok(message) => message,
                    Err(error)
                        if error.kind() == async_nats::jetstream::stream::RawMessageErrorKind::NoMessageFound =>
                    {
                        continue;
                    }
                    Err(error) => panic!("cannot read message {sequence}: {error}"),
                };
                let head = format!("{} {:?}", message.subject, message.headers);
                let is_in = |form: &String| {
                    head.contains(form) || memchr::memmem::find(&message.payload, form.as_bytes()).is_some()
                };
                if forms.iter().any(is_in) {
                    found.push(message.subject["muster.test.".len()..].to_owned());
                }
            }
        }
        found
    }

    /// Waits until exactly this many messages match.
    #[track_caller]
    pub fn await_stored(&self, filter: &str, count: usize) -> Vec<Stored> {
        eventually(&format!("{filter} has {count} messages"), || Some(self.stored(filter)).filter(|m| m.len() == count))
    }

    pub fn delete(&self, message: &Stored) {
        let stream = self.runtime.block_on(self.jetstream.get_stream(stream_of(&message.subject))).unwrap();
        assert!(self.runtime.block_on(stream.delete_message(message.sequence)).unwrap());
    }

    /// Has a lane deliver this many messages, and acknowledges none.
    pub fn take(&self, consumer: &str, count: usize) {
        use futures_util::StreamExt;
        self.runtime.block_on(async {
            let found = self.jetstream.get_consumer_from_stream(consumer, stream_of("inbox")).await;
            let consumer: async_nats::jetstream::consumer::PullConsumer = found.unwrap();
            assert_eq!(consumer.fetch().max_messages(count).messages().await.unwrap().count().await, count);
        });
    }

    /// Answers a delivery, as with `+ACK`.
    pub fn reply(&self, consumer: &str, sequence: u64, text: &'static str) {
        let subject = format!("$JS.ACK.{}.{consumer}.1.{sequence}.1.0.0", stream_of("inbox"));
        self.runtime.block_on(self.jetstream.client().request(subject, text.into())).unwrap();
    }

    pub fn delete_consumer(&self, name: &str) {
        self.runtime.block_on(self.jetstream.delete_consumer_from_stream(name, stream_of("inbox"))).unwrap();
    }

    pub fn delete_stream(&self, store: &str) {
        self.runtime.block_on(self.jetstream.delete_stream(stream_of(store))).unwrap();
    }

    /// How many requests for a stored message the broker gets while `work` is done.
    pub fn count_reads(&self, store: &str, work: impl FnOnce()) -> usize {
        self.reads(store, work).len()
    }

    /// Who has asked for a message of a store during `work`, and from which sequence, in the order of the requests.
    pub fn reads(&self, store: &str, work: impl FnOnce()) -> Vec<(String, Option<u64>)> {
        use futures_util::StreamExt;
        let (client, subject) = (self.jetstream.client(), format!("$JS.API.STREAM.MSG.GET.{}", stream_of(store)));
        let requests = self.runtime.block_on(client.subscribe(subject.clone())).unwrap();
        // A round trip, after which the broker has the subscription.
        self.stored("dead.none");
        work();
        let describe = |request: async_nats::Message| {
            let sender = request.reply.as_deref().and_then(|reply| reply.split('.').nth(2)).unwrap_or_default();
            (sender.to_owned(), serde_json::from_slice::<Value>(&request.payload).unwrap()["seq"].as_u64())
        };
        self.runtime.block_on(async {
            client.publish(subject, "end".into()).await.unwrap();
            requests.take_while(|request| std::future::ready(request.payload != "end")).map(describe).collect().await
        })
    }

    /// From now on, gives the subject of each request to JetStream, without `$JS.API.`, and who sent it.
    pub fn requests(&self) -> std::sync::mpsc::Receiver<(String, String)> {
        let (client, (keep, kept)) = (self.jetstream.client(), std::sync::mpsc::channel());
        let mut requests = self.runtime.block_on(client.subscribe("$JS.API.>")).unwrap();
        // A round trip, after which the broker has the subscription.
        self.runtime.block_on(client.request("$JS.API.INFO", "".into())).unwrap();
        self.runtime.spawn(async move {
            while let Some(request) = futures_util::StreamExt::next(&mut requests).await {
                let sender = request.reply.as_deref().and_then(|reply| reply.split('.').nth(2)).unwrap_or_default();
                let _ = keep.send((request.subject["$JS.API.".len()..].to_owned(), sender.to_owned()));
            }
        });
        kept
    }

    /// Sets a stream's `max_bytes`, as an operator may; -1 is no limit.
    pub fn limit_bytes(&self, store: &str, max_bytes: i64) {
        self.configure(store, |config| config.max_bytes = max_bytes);
    }

    /// Makes a stream refuse every write, and keep what it has.
    pub fn refuse_writes(&self, store: &str) {
        self.configure(store, |config| config.max_message_size = 1);
    }

    pub fn accept_writes(&self, store: &str) {
        self.configure(store, |config| config.max_message_size = -1);
    }

    fn configure(&self, store: &str, change: impl FnOnce(&mut async_nats::jetstream::stream::Config)) {
        let mut config =
            self.runtime.block_on(self.jetstream.get_stream(stream_of(store))).unwrap().cached_info().config.clone();
        change(&mut config);
        self.runtime.block_on(self.jetstream.update_stream(config)).unwrap();
    }

    /// Stands in for the inboxes of a cluster that has proposed every id and stored none: a frame with an id is called
    /// a duplicate of sequence 0. Gives the frames that came without one.
    pub fn forget_proposals(&self) -> std::sync::mpsc::Receiver<Vec<u8>> {
        let (name, client, (keep, kept)) = (stream_of("inbox"), self.jetstream.client(), std::sync::mpsc::channel());
        let mut frames = self.runtime.block_on(async {
            self.jetstream.delete_stream(&name).await.unwrap();
            let frames = client.subscribe("muster.test.inbox.>").await.unwrap();
            self.jetstream.create_stream(name.as_str()).await.unwrap();
            frames
        });
        self.runtime.spawn(async move {
            while let Some(frame) = futures_util::StreamExt::next(&mut frames).await {
                let has_id = frame.headers.is_some_and(|headers| headers.get("Nats-Msg-Id").is_some());
                if !has_id {
                    keep.send(frame.payload.to_vec()).unwrap();
                }
                let ack = json!({"stream": name, "seq": u8::from(!has_id), "duplicate": has_id});
                client.publish(frame.reply.unwrap(), ack.to_string().into()).await.unwrap();
            }
        });
        kept
    }

    /// Stores ballast until the broker refuses it.
    pub fn fill(&self, subject: &str) {
        let put =
            async || self.jetstream.publish(format!("muster.test.{subject}"), vec![0; 1_000_000].into()).await?.await;
        assert!((0..300).any(|_| self.runtime.block_on(put()).is_err()), "the broker has no limit");
    }

    /// Empties the whole stream of a subject: nats-server 2.9 does not count what a filtered purge frees.
    pub fn purge(&self, subject: &str) {
        let stream = self.runtime.block_on(self.jetstream.get_stream(stream_of(subject))).unwrap();
        self.runtime.block_on(async { stream.purge().await }).unwrap();
    }

    /// The bodies of the events of one kind in a root run's log.
    pub fn events(&self, run: &str, kind: &str) -> Vec<Value> {
        let entries = self.stored(&format!("log.{run}.{run}"));
        let events = entries.iter().flat_map(|entry| entry.content()["events"].as_array().unwrap().clone());
        events.filter_map(|timed| timed[1].get(kind).cloned()).collect()
    }

    /// Waits until a root run's log has at least this many events of one kind.
    #[track_caller]
    pub fn await_events(&self, run: &str, kind: &str, count: usize) -> Vec<Value> {
        eventually(&format!("{count} `{kind}` are logged"), || {
            Some(self.events(run, kind)).filter(|e| e.len() >= count)
        })
    }
}

fn stream_of(subject: &str) -> String {
    format!("muster_test_{}", subject.split('.').next().unwrap().replace("note", "result"))
}

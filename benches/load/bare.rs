//! The baseline: a stored task and a stored result on JetStream, with no signature, contract or log.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_nats::jetstream::stream::{Config, Republish, RetentionPolicy};
use async_nats::jetstream::{self, consumer::pull};
use futures_util::{StreamExt, TryStreamExt};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::measure::{Outcome, measure};

async fn connect() -> Outcome<(async_nats::Client, jetstream::Context)> {
    let client = async_nats::connect(std::env::var("NATS_URL")?).await?;
    Ok((client.clone(), jetstream::new(client)))
}

pub async fn work() -> Outcome<()> {
    let (_, jetstream) = connect().await?;
    let stream = |name: &str| Config { name: name.to_owned(), subjects: vec![name.to_owned()], ..Config::default() };
    let republish =
        Some(Republish { source: "results".to_owned(), destination: "done".to_owned(), headers_only: false });
    jetstream.get_or_create_stream(Config { republish, ..stream("results") }).await?;
    let tasks =
        jetstream.get_or_create_stream(Config { retention: RetentionPolicy::WorkQueue, ..stream("tasks") }).await?;
    let consumer = tasks
        .create_consumer(pull::Config { durable_name: Some("worker".to_owned()), ..pull::Config::default() })
        .await?;
    eprintln!("the replica is ready");
    let messages = consumer.stream().max_messages_per_batch(256).messages().await?;
    let handle = async |task: jetstream::Message| {
        jetstream.publish("results", task.payload.clone()).await?.await?;
        task.ack().await
    };
    messages.map_err(Into::into).try_for_each_concurrent(256, handle).await
}

pub async fn ask(payload: String, count: usize, in_flight: usize) -> Outcome<Value> {
    let (client, jetstream) = connect().await?;
    let waiting = Arc::new(Mutex::new(HashMap::<Vec<u8>, oneshot::Sender<()>>::new()));
    let (mut done, answered) = (client.subscribe("done").await?, waiting.clone());
    tokio::spawn(async move {
        while let Some(result) = done.next().await {
            let asker = answered.lock().expect("nothing panics under the lock").remove(&result.payload[..8]);
            asker.map(|asker| asker.send(()));
        }
    });
    let ask = async |number: usize| {
        let (id, (answer, answered)) = ((number as u64).to_be_bytes(), oneshot::channel());
        waiting.lock().expect("nothing panics under the lock").insert(id.to_vec(), answer);
        jetstream.publish("tasks", [&id, &payload.as_bytes()[8..]].concat().into()).await?.await?;
        Ok(answered.await?)
    };
    measure(count, in_flight, ask).await
}

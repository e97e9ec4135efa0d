//! A Rust agent that says what its input tells it to, and treats each message as its content asks.

use std::io::Write;
use std::time::Duration;

use muster::{Failure, Message, Reply, Standing, Talk, Task};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Orders {
    say: Vec<Value>,
    /// For the reply to the last thing said.
    wait_ms: u64,
    fail_until: u32,
    verify: Option<String>,
    refute: Option<String>,
}

#[tokio::main]
async fn main() -> Result<(), muster::Error> {
    muster::agent(std::env::var("AGENT").expect("AGENT names the agent")).on_message(hear).serve(speak).await
}

async fn speak(task: Task<Orders>) -> Result<Reply<Value>, Failure> {
    let (orders, mut said, mut reply) = (&task.input, Vec::new(), None);
    for talk in &orders.say {
        said.push(task.talk(serde_json::from_value(talk.clone())?).await);
    }
    if task.attempt() < orders.fail_until {
        return Err(Failure::retryable("asked to fail for now"));
    }
    if let Some(Ok(question)) = said.last().filter(|_| orders.wait_ms > 0) {
        reply = task.await_reply(question, Duration::from_millis(orders.wait_ms)).await?;
    }
    for (id, status) in [(&orders.verify, Standing::Verified), (&orders.refute, Standing::Refuted)] {
        if let Some(id) = id {
            task.mark(id, status).await?;
        }
    }
    let said: Vec<Value> =
        said.iter().map(|said| said.as_ref().map_or_else(|why| json!(why.to_string()), |m| json!(m))).collect();
    Ok(Reply::new(
        json!({"said": said, "reply": reply, "memories": task.memories().await?, "tick": task.tick().await?}),
    ))
}

async fn hear(task: Task<Message>) -> Result<(), Failure> {
    let message = &task.input;
    let line = json!({"agent": message.recipient, "event": "start", "content": message.content});
    let mut log = std::fs::File::options().create(true).append(true).open(task.dir().join("ran.log"))?;
    log.write_all(format!("{line}\n").as_bytes())?;
    match message.content.as_str() {
        "nonsense" => {}
        "fail" => return Err(Failure::retryable("asked to fail")),
        "ping" => _ = task.talk(Talk::reply(message, "ping")).await?,
        "there?" => _ = task.talk(Talk::reply(message, "here")).await?,
        "ask me back" => {
            let question = task.talk(Talk::question(&message.sender, "there?")).await?;
            let reply = task.await_reply(&question, Duration::from_secs(600)).await?;
            task.talk(Talk::reply(
                message,
                format!("you are {}", reply.map(|reply| reply.content).unwrap_or_default()),
            ))
            .await?;
        }
        "start" | "start another" => {
            let target = if message.content == "start" { &message.recipient } else { &message.sender };
            task.start(target, json!({"say": [{"to": message.sender, "content": "from a run"}]})).await?;
        }
        content => {
            task.remember().await?;
            while content == "slow" && !task.dir().join("go").exists() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    }
    Ok(())
}

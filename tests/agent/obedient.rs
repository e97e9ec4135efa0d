//! A Rust agent that does whatever its input says, and keeps its own record of what it ran in `ran.log`.

mod scripted;

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use muster::{Failure, Reply, Task};
use serde_json::{Value, json};

#[tokio::main]
async fn main() -> Result<(), muster::Error> {
    let agent = muster::agent(std::env::var("AGENT").expect("AGENT names the agent"));
    let agent = std::env::var("AGENT_VERSION").into_iter().fold(agent, muster::Agent::version);
    if std::env::var("AGENT").is_ok_and(|name| name == "keeper") {
        return agent.serve(keep).await;
    }
    match std::env::var("MIGRATE_WHEN") {
        Ok(file) => agent.migrate("n", 1, 2, move |_: Value| migrate_slowly(&file)).serve(obey).await,
        Err(_) => agent.serve(obey).await,
    }
}

/// Blocks its thread until the file is there.
fn migrate_slowly(file: &str) -> Result<Value, String> {
    let mut mark = std::fs::File::options().create(true).append(true).open("migrating").map_err(|e| e.to_string())?;
    mark.write_all(b"x").map_err(|error| error.to_string())?;
    while !std::path::Path::new(file).exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(json!({}))
}

/// Gives back its input as a later attempt reads it from a checkpoint. It uses that name twice.
async fn keep(task: Task<Value>) -> Result<Reply<Value>, Failure> {
    let is_first = task.attempt() == 1;
    let kept = task.once("input", async { Ok(if is_first { task.input.clone() } else { json!("lost") }) }).await?;
    if is_first {
        return Err(Failure::retryable("once more"));
    }
    task.once("input", async { Ok(Value::Null) }).await?;
    Ok(Reply::new(kept))
}

/// Orders are the fields of the agent's `config`, and over those the fields of its input.
async fn obey(task: Task<Value>) -> Result<Reply<Value>, Failure> {
    let config: Value = task.config()?;
    let order = |name: &str| task.input.get(name).or(config.get(name));
    let millis = |name: &str| Duration::from_millis(order(name).and_then(Value::as_u64).unwrap_or(0));
    record(&task, "start");
    if let Some(script) = order("script") {
        // A script in a file can change between the starts of a handler, as its code does in a deploy.
        let script = match script.as_str() {
            Some(file) => serde_json::from_slice(&std::fs::read(task.dir().join(file))?)?,
            None => script.clone(),
        };
        let output = scripted::follow(&task, &script, 0).await?;
        record(&task, "end");
        return Ok(Reply::new(output));
    }
    task.progress(0.5, "working");
    if let Some(name) = order("once").and_then(Value::as_str) {
        let work = async {
            record(&task, "once");
            Ok(std::process::id())
        };
        let first_pid = task.once(name, work).await?;
        record(&task, &format!("kept {first_pid}"));
    }
    if order("panic").is_some() {
        panic!("asked to panic");
    }
    if order("die").is_some() {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    if order("fail_until").and_then(Value::as_u64).is_some_and(|attempt| u64::from(task.attempt()) < attempt) {
        return Err(Failure::retryable("asked to fail for now"));
    }
    if order("fail").is_some() {
        let code = order("code").and_then(Value::as_str).unwrap_or("agent_error");
        return Err(Failure::permanent("asked to fail").with_code(code));
    }
    std::thread::sleep(millis("block_ms"));
    if order("sleep_ms").is_some() {
        tokio::time::sleep(millis("sleep_ms")).await;
    }
    while order("wait_for").and_then(Value::as_str).is_some_and(|file| !task.dir().join(file).exists()) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    record(&task, "end");
    let confidence = order("confidence").and_then(Value::as_f64).unwrap_or(1.0);
    Ok(Reply::new(order("output").unwrap_or(&task.input).clone()).confidence(confidence))
}

fn record(task: &Task<Value>, event: &str) {
    let (agent, pid) = (std::env::var("AGENT").unwrap_or_default(), std::process::id());
    let line = json!({
        "agent": agent, "event": event, "pid": pid, "run": task.run_id(), "task": task.id(), "attempt": task.attempt(),
        "at": UNIX_EPOCH.elapsed().expect("the clock is set").as_secs_f64(),
    });
    let mut log = std::fs::File::options()
        .create(true)
        .append(true)
        .open(task.dir().join("ran.log"))
        .expect("the project is writable");
    log.write_all(format!("{line}\n").as_bytes()).expect("the project is writable");
}

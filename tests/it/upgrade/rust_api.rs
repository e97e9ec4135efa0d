//! A program that uses the whole public API of release 26de4f1, with every type spelled out.
//!
//! The compiler is the test, and nothing here is called. If this stops compiling, so do users' programs: mend the
//! library, and leave this file as it is.

#![allow(dead_code, deprecated)]

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use muster::testing::{Outcome, Trial};
use muster::{
    Agent, Answer, Client, Context, Decision, Error, ErrorKind, Exchange, Failure, Memory, Message, MessageEvent,
    MessageKind, MessageReport, Model, Occasion, Reply, Report, Request, Revision, RunError, RunStatus, Standing,
    State, StepReport, StepResult, Talk, Task, TeamContext, Update, Upstream, Usage, Waiting, Watch,
};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Compiles only if each of the types has all the traits.
macro_rules! implement {
    ($($subject:ty),+ => $($bounds:tt)+) => {
        const _: fn() = || {
            fn check<T: $($bounds)+>() {}
            $(check::<$subject>();)+
        };
    };
}

/// Compiles only if the struct has public fields of exactly these types.
macro_rules! fields {
    ($subject:ty { $($field:ident: $kind:ty),+ $(,)? }) => {
        const _: fn($subject) = |mut value| {
            $(let _: &mut $kind = &mut value.$field;)+
        };
    };
}

/// Compiles only if the enum has these variants. Their numbers are public too, through `as`.
macro_rules! variants {
    ($subject:ident { $($variant:ident = $number:literal),+ $(,)? }) => {
        $(const _: () = assert!($subject::$variant as u8 == $number);)+
    };
}

fn send<F: Future + Send>(future: F) -> F {
    future
}

fn send_sync<F: Future + Send + Sync>(future: F) -> F {
    future
}

// These have no more traits than the release asked for.
#[derive(Deserialize, JsonSchema)]
struct Input;
#[derive(Serialize, JsonSchema)]
struct Output;
#[derive(Deserialize)]
struct OnlyRead;
#[derive(Serialize)]
struct OnlyWritten;
#[derive(Serialize, Deserialize)]
struct Checkpoint;

implement!(Agent, Client, Model<'static>, Task<u8>, Trial<u8>, Watch => Send + Sync + Unpin);
implement!(
    Answer, Context<'static>, Decision, Error, ErrorKind, Exchange, Failure, Memory, Message, MessageEvent, MessageKind,
    MessageReport, Occasion, Outcome<u8>, Reply<u8>, Report, Request, Revision, RunError, RunStatus, Standing, State,
    StepReport, StepResult, Talk, TeamContext, Update, Upstream, Usage, Waiting
    => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe
);

implement!(Answer, Client, Decision, Error, Failure, MessageReport, Reply<u8>, Report, Request => Clone);
implement!(RunError, StepReport, StepResult, Update, Waiting => Clone);
implement!(Answer, Context<'static>, Decision, Error, Failure, MessageReport, Outcome<u8>, Reply<u8>, Report => Debug);
implement!(Request, Revision, RunError, StepReport, StepResult, Update, Upstream, Waiting => Debug);
implement!(Decision, MessageReport, Report, RunError, StepReport, StepResult, Update, Waiting => Serialize);
implement!(Revision, Upstream => DeserializeOwned);
implement!(Failure, Reply<u8>, StepReport => PartialEq);
implement!(Exchange, Memory, Message, MessageEvent, Occasion, Talk, TeamContext, Usage
    => Debug + Clone + Default + PartialEq + Serialize + DeserializeOwned);
implement!(ErrorKind, MessageKind, RunStatus, Standing, State => Debug + Copy + Eq + Serialize + DeserializeOwned);
implement!(MessageKind, Report, RunStatus, Standing => Default);
implement!(Failure, MessageKind, RunStatus, Standing, State => Display);
implement!(Usage => Copy);
implement!(State => Ord);
implement!(Error => std::error::Error);

fn any_error_is_a_failure(error: impl std::error::Error) -> Failure {
    error.into()
}

variants!(ErrorKind { Usage = 0, Broker = 1, Denied = 2, InboxFull = 3, Unreadable = 4, System = 5 });
variants!(MessageKind { Inform = 0, Question = 1, Reply = 2 });
variants!(RunStatus { Pending = 0, Running = 1, Waiting = 2, Complete = 3, Partial = 4, Failed = 5, Cancelled = 6 });
variants!(Standing { Unverified = 0, Verified = 1, Refuted = 2 });
variants!(State { Team = 0, Workflow = 1, Session = 2 });

fields!(Task<Input> { input: Input });
fields!(Reply<Output> { output: Output, confidence: f64, sources: Vec<String>, caveats: Vec<String>, partial: bool });
fields!(Outcome<Output> { result: Result<Reply<Output>, Failure>, progress: Vec<String>, talk: Vec<Talk> });
fields!(Context<'static> {
    request: &Value, steps: BTreeMap<String, Upstream>, revision: Option<Revision>, team: Option<&TeamContext>,
});
fields!(Upstream { status: String, confidence: Option<f64>, sources: Vec<String> });
fields!(Revision { round: u32, feedback: Value, previous: Value });
fields!(TeamContext { name: String, context: Option<String>, interactions: Vec<Exchange> });
fields!(Exchange { name: String, task: Value, answer: Value });
fields!(Usage { calls: u64, input_tokens: u64, output_tokens: u64, model_ms: u64, cost: Option<f64>, estimated: bool });
fields!(Message {
    id: String, sender: String, recipient: String, kind: MessageKind, content: String, reply_to: Option<String>,
    sent_tick: u64, deliver_tick: u64, hops: u32,
});
fields!(MessageReport { message: Message, status: String, events: Vec<MessageEvent> });
fields!(MessageEvent {
    event: String, message_id: String, by: String, timestamp: String, cause: Occasion, code: Option<String>,
    detail: Option<String>,
});
fields!(Occasion {
    run_id: Option<String>, task_id: Option<String>, tool_call_id: Option<String>, message_id: Option<String>,
    trace_id: Option<String>,
});
fields!(Memory {
    message_id: String,
    source: String,
    sender: String,
    kind: MessageKind,
    content: String,
    sent_tick: u64,
    tick: u64,
    timestamp: String,
    status: Standing,
    revision: u32,
});
fields!(Report {
    schema_version: &'static str, run_id: String, target: String, input: Value, created_at: String,
    finished_at: Option<String>, status: RunStatus, output: Value, confidence: Option<f64>, caveats: Vec<String>,
    summary: String, steps: Vec<StepReport>, results: Vec<StepResult>, decisions: Vec<Decision>, errors: Vec<RunError>,
    waiting: Vec<Waiting>, usage: Option<Usage>, state: Value, parent_run_id: Option<String>,
    session_id: Option<String>, trace_id: Option<String>,
});
fields!(StepReport {
    id: String, agent: String, needs: Vec<String>, status: &'static str, items: Option<usize>,
    items_done: Option<usize>, confidence: Option<f64>, stalled: Option<String>,
});
fields!(StepResult {
    step: String, item: Option<usize>, agent: String, status: RunStatus, attempt: u32, contract: Option<String>,
    confidence: f64, output: Value, sources: Vec<String>, error: Value, changes: Value, metadata: Value,
    task_id: String, message_id: String, timestamp: String,
});
fields!(Decision { timestamp: String, step: Option<String>, item: Option<usize>, text: String });
fields!(RunError { timestamp: String, step: Option<String>, item: Option<usize>, code: String, message: String });
fields!(Waiting {
    id: String, run_id: String, kind: &'static str, cause: String, step: Option<String>, item: Option<usize>,
    reason: String, producer: Option<String>, consumer: Option<String>, contract: Option<String>,
    mismatches: Vec<Value>, payload: Value, since: String,
});

const _: [fn() -> ExitCode; 3] = [muster::programs::muster, muster::programs::leader, muster::programs::agent];
const _: fn(&[u8]) -> Option<String> = muster::decode_text;
const _: fn(RunStatus) -> bool = RunStatus::is_finished;

async fn serve(name: impl Into<String>) -> Result<(), Error> {
    let agent: Agent = muster::agent(name)
        .migrate::<OnlyRead, OnlyWritten>("contract", 1_u64, 2_u64, |_| Err(String::new()))
        .on_message(hear);
    send(agent.serve::<Input, Output, _>(handle)).await
}

/// A handler's future, its input and its output need not be `Send`.
async fn serve_without_send() -> Result<(), Error> {
    #[derive(Serialize, Deserialize, JsonSchema)]
    struct Local(#[serde(skip)] Rc<()>);

    async fn hold<T>(value: T) -> Result<T, Failure> {
        let local = Rc::new(());
        tokio::task::yield_now().await;
        drop(local);
        Ok(value)
    }

    let handler = |task: Task<Local>| async move { task.once("name", hold(Local(Rc::new(())))).await.map(Reply::new) };
    let _: Outcome<Local> = Trial::new(Local(Rc::new(()))).run(handler).await;
    muster::agent("name").on_message(|_| hold(())).serve(handler).await
}

async fn handle(task: Task<Input>) -> Result<Reply<Output>, Failure> {
    let _: OnlyRead = task.config::<OnlyRead>()?;
    let _: &Path = task.dir();
    let _: [&str; 2] = [task.run_id(), task.id()];
    let _: u32 = task.attempt();
    let _: Option<String> = task.contract();
    let _: Context<'_> = task.context();
    let _: Option<&Value> = task.state(State::Session, "key");
    let _: bool = task.is_cancelled();
    let _: Checkpoint = send(task.once::<Checkpoint>("name", async { Ok(Checkpoint) })).await?;

    let model: Option<Model<'_>> = task.model();
    let _: Input = send(model.unwrap().ask::<Input>("instructions", &OnlyWritten)).await?;

    let question: Message = send(task.talk(Talk::question("to", "content"))).await?;
    let _: Option<Message> = send(task.await_reply(&question, Duration::ZERO)).await?;
    let _: Vec<Memory> = send(task.memories()).await?;
    let _: Memory = send(task.mark("id", Standing::Verified)).await?;
    let _: u64 = send(task.tick()).await?;

    // A handler may move the input out.
    let _input: Input = task.input;
    Ok(Reply::new(Output))
}

async fn hear(task: Task<Message>) -> Result<(), Failure> {
    let _: Memory = send(task.remember()).await?;
    let _: String = send(task.start("target", OnlyWritten)).await?;
    Ok(())
}

fn progress<I>(task: &Task<I>, note: impl AsRef<str>) {
    task.progress(0.5_f64, note)
}

fn reply<O>(output: O, text: impl Into<String> + Copy, value: impl Into<Value>) -> Reply<O> {
    let reply = Reply::new(output).confidence(0.5_f64).sources(std::iter::once(text)).caveat(text).partial();
    let _: Option<&Value> = reply.state_change(State::Team, "key");
    reply.set_state(State::Workflow, text, value)
}

fn failures(message: impl Display + Copy) -> [bool; 2] {
    let failures: [Failure; 2] = [Failure::retryable(message), Failure::permanent(message)];
    failures.each_ref().map(Failure::is_retryable)
}

fn talk(message: &Message, text: impl Into<String> + Copy) -> [Talk; 3] {
    [
        Talk::inform(text, text).after(Duration::ZERO),
        Talk::question(text, text).after_ticks(1_u64),
        Talk::reply(message, text).at_tick(1_u64),
    ]
}

async fn trial() -> Outcome<Output> {
    let trial: Trial<Input> = Trial::new(Input)
        .config(Value::Null)
        .attempt(2_u32)
        .request(Value::Null)
        .state(State::Session, "key", Value::Null)
        .revision(Value::Null, Value::Null);
    let used_once = String::new();
    let handler = move |_: Task<Input>| async move { Err(Failure::permanent(used_once)) };
    send_sync(trial.run::<Output, _>(handler)).await
}

fn request(text: impl Into<String> + Copy, input: impl Into<Value>) -> Request {
    Request::new(text, input).id(text).session(text).traceparent("traceparent")
}

fn answers(text: impl Into<String> + Copy, payload: impl Into<Value>) -> [Answer; 5] {
    [
        Answer::approve(),
        Answer::reject(text),
        Answer::retry(),
        Answer::supply(payload),
        Answer::fail().reason(text).by(text),
    ]
}

async fn client(request: Request, wait: &Waiting, answer: Answer) -> Result<(), Error> {
    let _: Client = send(Client::connect()).await?;
    let _: Client = send(Client::connect_to(PathBuf::new(), "url")).await?;
    let client: Client = Client::connect_to("muster.toml", "url").await?;
    let _: Watch = send(client.submit(request.clone())).await?;
    let _: Report = send(client.run(request)).await?;
    let _: Watch = send(client.retry("run", Some("step"))).await?;
    let _: Report = send(client.report("run")).await?;
    let _: Watch = send(client.watch("run")).await?;
    let _: bool = send(client.answer(wait, answer)).await?;
    let _: u64 = send(client.tick(1_u64)).await?;
    let _: Vec<Memory> = send(client.memories("agent")).await?;
    let _: Vec<MessageReport> = send(client.messages(Some("agent"), 1_usize)).await?;
    let _: MessageReport = send(client.message("id")).await?;
    send(client.cancel("run", "reason")).await
}

async fn watch(watch: Watch) -> Result<Report, Error> {
    let _: &str = watch.run_id();
    let mut watch: Watch = watch.through_waits();
    let update: Update = send(watch.next()).await?;
    if let Update::Progress { run_id, step, fraction, note, chunk, .. } = update {
        let _: (String, String, Option<f64>, Option<String>, Option<String>) = (run_id, step, fraction, note, chunk);
    }
    send(watch.finish()).await
}

const _: fn(StepReport) -> Update = Update::Step;
const _: fn(Box<StepResult>) -> Update = Update::Result;
const _: fn(Decision) -> Update = Update::Decision;
const _: fn(Box<Report>) -> Update = Update::Done;

fn error(error: &Error) -> (ErrorKind, &str, Option<&str>, bool) {
    (error.kind(), error.message(), error.remedy(), error.is_retryable())
}

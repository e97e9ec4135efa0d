//! Muster runs teams of agents as separate processes over NATS JetStream. Any process may be killed or redeployed at
//! any time, and no accepted work is lost.
//!
//! This library is for two things: writing an agent, starting from [`agent()`], and starting runs from a program,
//! starting from [`Client`].
//!
//! ```no_run
//! use muster::{Failure, Reply, Task};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Article {
//!     body: String,
//! }
//!
//! #[derive(serde::Serialize, schemars::JsonSchema)]
//! struct Summary {
//!     text: String,
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), muster::Error> {
//!     muster::agent("summarizer").serve(summarize).await
//! }
//!
//! async fn summarize(task: Task<Article>) -> Result<Reply<Summary>, Failure> {
//!     task.progress(0.5, "reading");
//!     let first = task.input.body.lines().next().ok_or(Failure::permanent("the article is empty"))?;
//!     Ok(Reply::new(Summary { text: first.to_owned() }).confidence(0.9))
//! }
//! ```

// Parts of the lower modules serve only the commands.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

// A module uses only those that are listed after it.
#[cfg(feature = "cli")]
mod cli;

#[cfg(feature = "cli")]
mod deploy;
#[cfg(feature = "cli")]
mod local;
#[cfg(feature = "cli")]
mod web;

mod client;
#[cfg(feature = "cli")]
mod leader;

mod agent;

mod replica;

mod mail;

#[cfg(feature = "model")]
mod model;

mod bus;

mod manifest;

mod memory;

mod run;

mod chat;
mod spec;

mod contract;

mod telemetry;

mod outgoing;

mod protocol;

mod json;

mod error;
#[cfg(test)]
mod fuzz;
mod pause;
mod process;
mod sync;
mod text;

#[cfg(feature = "model")]
pub use agent::Model;
pub use agent::{Agent, Context, Failure, Reply, Revision, Task, Upstream, agent, operation, testing};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::programs;
pub use client::{
    Answer, Bulk, BulkResult, Client, Forget, Forgotten, Kept, ListedRun, LogPage, MessageReport, Request, RunFilter,
    RunPage, Update, Watch,
};
#[cfg(feature = "cli")]
pub use client::{ScheduleReport, ScheduledRun, SkippedTimes};
pub use error::{Error, ErrorKind, UsageKind};
pub use mail::{Memory, MessageEvent, Occasion, Standing, Talk};
pub use protocol::{Exchange, File, Message, MessageKind, Priority, State, TeamContext, Usage};
#[cfg(feature = "cli")]
pub use run::schedule::SkipReason;
pub use run::{
    Decision, Interrupted, Report, RunError, RunStatus, StartReport, StepReport, StepResult, Suspended, TaskLog,
    Waiting,
};
#[cfg(feature = "cli")]
pub use spec::Overlap;
pub use text::decode_text;

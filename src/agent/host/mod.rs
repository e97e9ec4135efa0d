//! The host takes an agent's tasks and messages from the broker, and runs its handlers on them. It works in the same
//! way for every kind of agent.
//!
//! | File | Holds |
//! |---|---|
//! | `startup` | what is read and checked before a replica connects |
//! | `serve` | the life of a replica, from connecting to draining |
//! | `state` | `Host`, which all the work of one replica shares. Read this first. |
//! | `task` | the path of one task, from its delivery to its stored result |
//! | `message` | the path of one incoming message |
//! | `job` | `Handler` and `Job`, the interface between the host and a kind of agent |
//! | `messaging` | the methods of `Job` that send messages and use memories |
//! | `performing` | the methods of `Job` that ask for operations, stream text and count usage |
//! | `checkpoints` | the methods of `Job` that read and store checkpoints |
//! | `turns` | the loading and storing of the agent's turns in a session |
//! | `operations/` | the journal of a handler's operations, and its suspension |
//! | `watchdog` | the timeout and the cancellation of a running handler |
//! | `progress` | the notes and the text that a running handler sends |
//! | `job_log`, `logs` | what a handler prints and its traceback, and the storing of those when it ends |
//! | `payloads` | the loading of a task's payloads within the memory budget |
//! | `starts`, `isolation` | the means to find a task that crashes its process, and to run it alone |
//! | `telemetry` | the spans and metrics of an attempt |
//!
//! A new ability for handlers is a method of `Job`. Rust agents reach it through `api`, workers through
//! `kinds/worker/calls.rs`, and models through `kinds/model/tools.rs`.

pub(super) mod checkpoints;
pub(super) mod isolation;
pub(super) mod job;
mod job_log;
mod logs;
mod message;
mod messaging;
pub(super) mod operations;
mod payloads;
pub(super) mod performing;
mod progress;
pub(super) mod serve;
mod starts;
pub(super) mod startup;
mod state;
mod task;
mod telemetry;
#[cfg(feature = "model")]
pub(super) mod turns;
mod watchdog;

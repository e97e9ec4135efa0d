//! Runs a project on this machine with no set-up: a broker and the project's programs, under one supervisor.
//!
//! The supervisor holds a lock in `.muster/`, and listens on a socket there. A client stays connected for as long as it
//! needs the system. The kernel closes the socket however the client ends, so the supervisor always learns of it.
//!
//! - `client` is the side of a command: [`attach`] joins the supervisor, or starts one.
//! - `supervisor` is the other side. It serves each client in a `connection`, and `protocol` has their messages.
//! - `broker` and `programs` keep the supervisor's child processes running, with `captured`, `backoff` and `shutdown`.
//! - `reload` decides when `muster dev` acts on an edit, and `debugger` lends its terminal to a worker.
//! - `output` merges what those processes print, and `state_dir` has the files in `.muster/`.
//! - `find` locates programs, and `install` locates nats-server, or gets it with `apt`.
//!
//! This module does not read the manifest. Its caller describes the programs, with the `types` here.

mod apt;
mod backoff;
mod broker;
mod captured;
mod client;
mod connection;
mod debugger;
mod find;
mod install;
mod output;
mod programs;
mod protocol;
mod reload;
mod shutdown;
mod state_dir;
mod supervisor;
#[cfg(test)]
mod tests;
mod types;

pub(crate) use self::client::{Attachment, attach, dev_is_running};
pub(crate) use self::find::find_program;
pub(crate) use self::install::nats_server;
pub(crate) use self::supervisor::{BROKER_RESTART_TIMEOUT, supervise};
pub(crate) use self::types::{DevHooks, Mode, Need, Program, ProgramExit, ProgramSet};

//! `worker` agents: one long-lived process for many tasks, with JSON lines on its standard input and output.
//! docs/reference/workers.md describes the protocol.
//!
//! | File | Holds |
//! |---|---|
//! | `supervisor` | the entry point, which starts the worker and restarts it when it dies |
//! | `isolation` | the handlers, which run a job again, alone, after the worker has died |
//! | `process` | one worker process and its pipes |
//! | `connection` | the jobs that one worker process holds |
//! | `calls` | what a worker may ask the host to do. A new method goes here. |
//! | `history` | the turns that a worker keeps in a session |
//! | `operations` | the calls that ask for an operation |
//! | `from_worker`, `to_worker` | the lines of the protocol, in each direction |

mod calls;
mod connection;
mod from_worker;
mod history;
mod isolation;
mod operations;
mod process;
mod supervisor;
mod to_worker;

pub(super) use supervisor::serve;

//! Agents: how they are written, and how they are run.
//!
//! - `api` is what the author of a Rust agent sees.
//! - `kinds` turns each kind of agent (Rust, exec, worker, model) into handlers. A new kind of agent goes there.
//! - `host` runs those handlers: it takes tasks and messages from the broker, and stores the results.

mod api;
mod host;
mod kinds;

pub use api::builder::{Agent, agent};
#[cfg(feature = "model")]
pub use api::model::Model;
pub use api::reply::{Failure, Reply};
pub use api::task::{Context, Revision, Task, Upstream};
pub use api::{operation, testing};
#[cfg(feature = "cli")]
pub(crate) use kinds::hosted::serve_hosted;
#[cfg(feature = "cli")]
pub(crate) use kinds::model::ModelAgent;

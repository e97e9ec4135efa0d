//! Logs and traces, for any module that does I/O.

mod setup;
mod span;

pub(crate) use setup::Telemetry;
pub(crate) use span::{Span, TraceParent, messaging, tokens};

//! Frames, ids, the codec and signatures, as `docs/reference/protocol.md` specifies them. There is no I/O here.
//!
//! A message on the broker has three layers, from the inside out:
//!
//! | Layer | Files |
//! |---|---|
//! | the body of one method | `body`, `outcome` (a RESULT), `message` (a MESSAGE), `operation`, `signal`, `forget` |
//! | the [`Frame`] around it, encoded as MessagePack | `frame`, `codec` |
//! | the signature around that, in [`Sealed`] | `seal`, `keys`, `tree` |
//!
//! `file`, `options`, `payload`, `replay`, `shape`, `shared`, `ticket`, `time` and `usage` have the values that bodies
//! carry. `refusal` has the error for a message that fails a check.
//!
//! Replicas of different releases exchange these types, so a new field must be optional and have a default. A new
//! method is a variant of [`Body`]: add it to each `match` in `frame.rs`, including the one on names in `Body::decode`,
//! and add a vector to `docs/reference/vectors.txt`.

mod body;
pub(crate) mod codec;
mod file;
mod forget;
mod frame;
mod keys;
mod message;
mod operation;
mod options;
mod outcome;
mod payload;
mod refusal;
mod replay;
mod seal;
mod shape;
mod shared;
mod signal;
#[cfg(test)]
mod tests;
mod ticket;
mod time;
mod tree;
mod usage;

pub(crate) use body::{
    Ack, AgentVersion, Answer, BrokerNode, Cancel, EDITION, EDITION_OF_APPROVED_CALLS, EDITION_OF_OPERATIONS,
    EDITION_OF_REPLAYS, EDITION_OF_SCHEDULING, EDITION_OF_SHARED_RETENTION, Heartbeat, Moved, Offer, Place, Progress,
    ReplicaState, Retry, RollCallAnswer, Ruling, TaskBody, TaskContext, Wake, is_zero,
};
pub use file::File;
pub(crate) use forget::ForgetBody;
pub(crate) use frame::{Address, Body, Frame, new_id};
pub(crate) use keys::{Keyring, Signer};
pub use message::{Message, MessageKind};
pub(crate) use message::{Origin, id_of, owner_of};
pub(crate) use operation::{
    Action, Contender, JournalEntry, JournalPage, OperationRequest, OperationResult, Operations, Resumption,
    Suspension, check_operation_name,
};
pub use options::Priority;
pub(crate) use options::{Labels, check_labels};
pub(crate) use outcome::{
    ContractId, ErrorClass, Interruption, Metadata, Mismatch, Nested, Outcome, Received, Side, StartRecord, Status,
    TaskError, Violation, code,
};
pub(crate) use payload::{Blob, Parsed, Payload, digest};
pub(crate) use refusal::{Cause, Refusal};
pub(crate) use replay::{RecordedRequest, Replay};
pub(crate) use seal::{Domain, Sealed, Unsealed};
pub(crate) use shape::Shape;
pub(crate) use shared::{Changes, Shared, States, Transcript, TurnText, keep_latest};
pub use shared::{Exchange, State, TeamContext};
pub(crate) use signal::{Signal, SignalBody};
pub(crate) use ticket::{KeyNotice, KeyTicket};
pub(crate) use time::Timestamp;
pub use usage::Usage;

/// The identity that drives runs.
pub(crate) const LEADER: &str = "leader";
/// The identity of clients: the command line, and programs that submit runs.
pub(crate) const OPERATOR: &str = "operator";

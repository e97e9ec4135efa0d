//! The body of a SIGNAL. These types are also stored, in logs and in alarms.

use serde::{Deserialize, Serialize};

use super::{Frame, Payload, check_operation_name};

/// SIGNAL: a message to a run, in the leader's control lane.
///
/// A root run keeps the signals of all the runs inside it. A nested run that waits for one tells the root with `Want`,
/// and gets it with `Deliver`. Each of those names the wait by its `pause`, a number within the nested run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SignalBody {
    /// From the operator to a root run.
    Send(Signal),
    /// From the operator: the run's sleeps end now.
    Wake {},
    Want {
        run: String,
        pause: usize,
        name: String,
    },
    /// The wait has ended without a signal. One that was on its way to it becomes unread again.
    Withdraw {
        run: String,
        pause: usize,
    },
    Deliver {
        pause: usize,
        payload: Payload,
    },
}

/// A named value from outside a run, for a `wait_for` in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Signal {
    pub name: String,
    /// A run takes only one signal with the same name and key.
    pub key: String,
    pub payload: Payload,
}

impl SignalBody {
    pub fn payload(&self) -> Option<&Payload> {
        match self {
            Self::Send(Signal { payload, .. }) | Self::Deliver { payload, .. } => Some(payload),
            Self::Wake {} | Self::Want { .. } | Self::Withdraw { .. } => None,
        }
    }

    pub fn check(&self) -> Result<(), String> {
        match self {
            Self::Send(Signal { key, .. }) if !(1..=Frame::MAX_ID).contains(&key.len()) => {
                Err(format!("a signal's key has 1 to {} bytes", Frame::MAX_ID))
            }
            Self::Send(Signal { name, .. }) => check_operation_name(name),
            _ => Ok(()),
        }
    }

    /// Whether the operator sends this kind. The leader sends the others.
    pub fn is_from_operator(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Wake {})
    }
}

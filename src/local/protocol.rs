//! The messages between a supervisor and a client, as one JSON value a line.
//!
//! The supervisor first sends a [`Greeting`]. A caller that only wanted to know which supervisor is there then
//! disconnects. A client sends its [`Need`](super::Need), receives an [`AttachReply`] and then any [`Notice`]s, and
//! leaves by closing its side.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use super::state_dir::StateDir;
use super::types::ProgramExit;
use crate::error::{Error, ErrorKind};

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub dev: bool,
    pub pid: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) enum AttachReply {
    Ready { url: String },
    Refused { kind: ErrorKind, message: String, remedy: Option<String> },
}

impl AttachReply {
    pub(super) fn refused(error: &Error) -> Self {
        Self::Refused { kind: error.kind(), message: error.message().into(), remedy: error.remedy().map(Into::into) }
    }

    pub(super) fn into_url(self) -> Result<String, Error> {
        match self {
            Self::Ready { url } => Ok(url),
            Self::Refused { kind, message, remedy: Some(remedy) } => Err(Error::new(kind, message).help(remedy)),
            Self::Refused { kind, message, remedy: None } => Err(Error::new(kind, message)),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    /// A client and a supervisor may be of different releases, so the name on the socket stays.
    #[serde(rename = "Trouble")]
    ProgramExit(ProgramExit),
    /// Tells the last client that everything else has stopped, and that the supervisor is about to exit.
    Exiting,
}

/// Either end of a connection between a client and the supervisor.
#[derive(Debug)]
pub(super) struct Channel(Lines<BufReader<UnixStream>>);

impl Channel {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream).lines())
    }

    /// Connects to the project's supervisor. Returns `None` if there is none, or if it is starting or stopping.
    pub(super) async fn connect(state: &StateDir) -> Result<Option<(Self, Greeting)>, Error> {
        let mut channel = match state.connect().await {
            Ok(stream) => Self::new(stream),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(state.io_error(error)),
            Err(_) => return Ok(None),
        };
        let greeting = tokio::time::timeout(GREETING_TIMEOUT, channel.receive()).await.map_err(|_| {
            Error::system("this project's supervisor does not answer")
                .help("if `muster dev` is suspended, resume it with `fg` or end it")
        })??;
        Ok(greeting.map(|greeting| (channel, greeting)))
    }

    /// Ignores a failed write. It means that the other side is gone, which the next `receive` reports.
    pub(super) async fn send(&mut self, message: &impl Serialize) {
        if let Ok(mut bytes) = serde_json::to_vec(message) {
            bytes.push(b'\n');
            let _ = self.0.get_mut().write_all(&bytes).await;
        }
    }

    /// Returns `None` once the other side has closed. Cancel-safe.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let Ok(Some(line)) = self.0.next_line().await else { return Ok(None) };
        serde_json::from_str(&line).map(Some).map_err(|error| {
            Error::system(format!("cannot understand this project's supervisor: {error}"))
                .help("another version of muster may be running in this project; stop it and try again")
        })
    }

    /// Closes the sending half. The channel can still receive.
    pub(super) async fn close(&mut self) {
        let _ = self.0.get_mut().shutdown().await;
    }
}

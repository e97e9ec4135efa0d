//! What a supervisor and a client say to each other, one JSON value a line.
//!
//! The supervisor sends a [`Greeting`]. A caller that only wanted to know who is there hangs up. A client sends its
//! [`Need`](super::Need), gets an [`Answer`] and then [`Report`]s, and leaves by closing its side.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use super::ProgramExit;
use super::state_dir::StateDir;
use crate::error::{Error, ErrorKind};

const GREETING_WAIT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub dev: bool,
    pub pid: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Ready { url: String },
    Refused { kind: ErrorKind, message: String, remedy: Option<String> },
}

impl Answer {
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
pub(super) enum Report {
    ProgramExit(ProgramExit),
    /// To the last client: everything else has stopped, and the supervisor is about to exit.
    Exiting,
}

#[derive(Debug)]
pub(super) struct Line(Lines<BufReader<UnixStream>>);

impl Line {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream).lines())
    }

    /// Calls the project's supervisor. `None` if there is none, or it is starting or stopping.
    pub(super) async fn call(state: &StateDir) -> Result<Option<(Self, Greeting)>, Error> {
        let mut line = match state.connect().await {
            Ok(stream) => Self::new(stream),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(state.unusable(error)),
            Err(_) => return Ok(None),
        };
        let greeting = tokio::time::timeout(GREETING_WAIT, line.receive()).await.map_err(|_| {
            Error::system("this project's supervisor does not answer")
                .help("if `muster dev` is suspended, resume it with `fg` or end it")
        })??;
        Ok(greeting.map(|greeting| (line, greeting)))
    }

    /// A failure means that the other side is gone, which the next `receive` reports.
    pub(super) async fn send(&mut self, message: &impl Serialize) {
        if let Ok(mut bytes) = serde_json::to_vec(message) {
            bytes.push(b'\n');
            let _ = self.0.get_mut().write_all(&bytes).await;
        }
    }

    /// `None` once the other side has closed. Cancel-safe.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let Ok(Some(line)) = self.0.next_line().await else { return Ok(None) };
        serde_json::from_str(&line).map(Some).map_err(|error| {
            Error::system(format!("cannot understand this project's supervisor: {error}"))
                .help("another version of muster may be running in this project; stop it and try again")
        })
    }

    /// Closes our side, and can still receive.
    pub(super) async fn close(&mut self) {
        let _ = self.0.get_mut().shutdown().await;
    }
}

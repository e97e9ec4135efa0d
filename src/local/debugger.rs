//! Lends the terminal of `muster dev` to a worker that has stopped at a breakpoint.
//!
//! A worker cannot read the terminal itself, since it is in a process group of its own. So it connects to a socket for
//! each stop, and writes one [`Request`] a line. `sdk/python/muster/_debugger.py` is the other end.

use std::io;
use std::path::PathBuf;

use serde::Deserialize;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Split, Stdin};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::output::MergedOutput;
use super::state_dir::{POLL_INTERVAL, StateDir};
use crate::text::printable;

const SOCKET: &str = "debugger.sock";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Request {
    Write {
        text: String,
    },
    /// Asks for one line from the terminal.
    Read,
}

/// Serves one worker at a time, until it is dropped.
pub(super) struct Debugger {
    /// The path to which a worker connects.
    pub address: PathBuf,
    _link: Option<TempDir>,
    _task: AbortOnDropHandle<()>,
}

impl Debugger {
    /// `label` is that of the program whose output is shown during a stop.
    pub(super) fn start(state: &StateDir, label: &str, output: &MergedOutput) -> io::Result<Self> {
        let (listener, address, link) = state.listen_at(SOCKET)?;
        let task = tokio::spawn(accept_stops(listener, label.to_owned(), output.clone()));
        Ok(Self { address, _link: link, _task: AbortOnDropHandle::new(task) })
    }
}

async fn accept_stops(listener: UnixListener, label: String, output: MergedOutput) {
    let mut terminal = BufReader::new(tokio::io::stdin()).split(b'\n');
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(POLL_INTERVAL * 10).await;
            continue;
        };
        output.begin_dialogue(&label);
        // An error means that the worker is gone, which its host reports.
        let _ = relay(stream, &mut terminal, &output).await;
        output.end_dialogue();
    }
}

async fn relay(
    mut stream: UnixStream,
    terminal: &mut Split<BufReader<Stdin>>,
    output: &MergedOutput,
) -> io::Result<()> {
    let (requests, mut answers) = stream.split();
    let mut requests = BufReader::new(requests).lines();
    let mut wants_a_line = false;
    loop {
        tokio::select! {
            request = requests.next_line() => {
                let Some(request) = request? else { return Ok(()) };
                match serde_json::from_str(&request)? {
                    Request::Write { text } => output.say(printable(&console::strip_ansi_codes(&text))),
                    Request::Read => wants_a_line = true,
                }
            }
            typed = terminal.next_segment(), if wants_a_line => {
                wants_a_line = false;
                output.answered();
                match typed {
                    Ok(Some(line)) => answers.write_all(&[&line[..], b"\n"].concat()).await?,
                    // Ctrl-D, or a terminal that is gone.
                    _ => answers.shutdown().await?,
                }
            }
        }
    }
}

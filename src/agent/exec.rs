//! `exec` agents: one process for each task, with JSON on its standard input and output.

use std::collections::{BTreeMap, VecDeque};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

use super::job::{Handler, Job};
use crate::error::Result;
use crate::mail::Memory;
use crate::manifest::Project;
use crate::manifest::command::UserCommand;
use crate::process::Tethered;
use crate::protocol::{Changes, Fault, Mismatch, Outcome, Payload, Side, Violation, code};
use crate::spec::{self, Limits};
use crate::text::clip;

/// Between SIGTERM and SIGKILL, for a command that is cancelled or out of time.
pub(super) const GRACE: Duration = Duration::from_secs(1);
/// `EX_DATAERR` of sysexits.h: the input is at fault, so trying again is no use.
const EXIT_PERMANENT: i32 = 65;

const CONTEXT: &str = "context.json";

struct Exec {
    command: UserCommand,
    text_output: bool,
    limits: Limits,
}

pub(super) fn handler(
    project: &Project,
    agent: &spec::Agent,
    command: &[String],
    text_output: bool,
) -> Result<Handler> {
    let command = UserCommand::new(project, command, &agent.env)?;
    let exec = Arc::new(Exec { command, text_output, limits: project.system.limits.clone() });
    Ok(Box::new(move |job| {
        let exec = exec.clone();
        async move { exec.run(&job).await.unwrap_or_else(Outcome::failed) }.boxed()
    }))
}

impl Exec {
    async fn run(&self, job: &Job) -> Result<Outcome, Fault> {
        let program = self.command.program();
        let broken = |error: std::io::Error| Fault::retryable(code::AGENT, format!("cannot run `{program}`: {error}"));
        let folder = task_folder(job, job.recall().await?).map_err(broken)?;
        let state_file = folder.path().join("state.json");
        let mut command = self.command.build();
        command
            .envs(variables(job))
            .env("MUSTER_CONTEXT_FILE", folder.path().join(CONTEXT))
            .env("MUSTER_STATE_FILE", &state_file);
        let mut process = Tethered::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
            .map_err(broken)?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (process.child.stdin.take(), process.child.stdout.take(), process.child.stderr.take())
        else {
            unreachable!("all three were piped");
        };

        let feed = async move {
            // A command need not read its input.
            let _ = stdin.write_all(job.input.text().as_bytes()).await;
            let _ = stdin.write_all(b"\n").await;
            Ok(())
        };
        let read = async {
            let mut output = Vec::new();
            stdout.take(self.limits.payload.0 + 1).read_to_end(&mut output).await.map_err(broken)?;
            match output.len() as u64 > self.limits.payload.0 {
                true => Err(Fault::permanent(
                    code::LIMIT,
                    format!("the output is larger than `limits.payload`, {}", self.limits.payload),
                )),
                false => Ok(output),
            }
        };
        let wait = async {
            let status = job.cancelled.run_until_cancelled(process.child.wait()).await;
            // Also after a clean exit: a child that it left behind would keep the pipes open.
            process.stop(GRACE).await;
            status.ok_or_else(|| Fault::permanent(code::CANCELLED, "the task was cancelled"))?.map_err(broken)
        };
        let ((), output, last_lines, status) = tokio::try_join!(feed, read, relay(stderr, job).map(Ok), wait)?;
        if !status.success() {
            return Err(failure(program, status, &last_lines));
        }
        Ok(Outcome { changes: changes(&state_file)?, ..self.parse(&output) })
    }

    fn parse(&self, output: &[u8]) -> Outcome {
        let decoded = || crate::decode_text(output).unwrap_or_else(|| String::from_utf8_lossy(output).into_owned());
        if self.text_output {
            let text = std::str::from_utf8(output).map_or_else(|_| decoded(), str::to_owned);
            let line_end = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
            return Outcome::complete(Payload::new(line_end.unwrap_or(&text).into()));
        }
        match serde_json::from_slice::<Value>(output).or_else(|_| serde_json::from_str(&decoded())) {
            Ok(value) => Outcome {
                confidence: value["confidence"].as_f64().unwrap_or(1.0),
                ..Outcome::complete(Payload::new(value))
            },
            Err(error) => {
                let text = decoded();
                let expected = "one JSON value on standard output (for plain text, set `stdout = \"text\"`)";
                let came = if text.trim().is_empty() {
                    "nothing".to_owned()
                } else {
                    format!("{:?} ({error})", clip(&text, 120))
                };
                let violation = Violation::new(Side::Output, None, vec![Mismatch::new("$", expected, came)]);
                Outcome { output: Payload::new(clip(&text, 100_000).into()), ..Outcome::failed(violation.into()) }
            }
        }
    }
}

fn variables(job: &Job) -> BTreeMap<&'static str, String> {
    BTreeMap::from([
        ("MUSTER_RUN_ID", job.address.run.clone()),
        ("MUSTER_TASK_ID", job.address.task.clone()),
        ("MUSTER_ATTEMPT", job.address.attempt.to_string()),
        ("TRACEPARENT", job.trace.to_string()),
    ])
}

/// A folder that only this user can enter, with the context file in it.
fn task_folder(job: &Job, memories: Option<Vec<Memory>>) -> std::io::Result<TempDir> {
    let mut rest = job.describe();
    rest["memories"] = serde_json::json!(memories.unwrap_or_default());
    // The two large parts are the same for every item of a `for_each`, so their text is made once and spliced in.
    let (request, steps) = (&job.context.request, &job.context.steps);
    let context = format!(r#"{{"request":{},"steps":{},{}"#, &*request.text(), &*steps.text(), &rest.to_string()[1..]);
    let folder =
        tempfile::Builder::new().prefix("muster-task-").permissions(Permissions::from_mode(0o700)).tempdir()?;
    std::fs::write(folder.path().join(CONTEXT), context)?;
    Ok(folder)
}

/// The changes that the command has written, if any.
fn changes(file: &Path) -> Result<Option<Payload>, Fault> {
    let text =
        std::fs::read(file).ok().and_then(|bytes| crate::decode_text(&bytes)).filter(|text| !text.trim().is_empty());
    let states = text.map(|text| serde_json::from_str(&text)).transpose().map_err(|error| {
        let remedy = r#"write JSON such as {"session_state": {"key": "value"}}"#;
        Fault::permanent(code::AGENT, format!("MUSTER_STATE_FILE cannot be read: {error}; {remedy}"))
    })?;
    Ok(states.and_then(Changes::of))
}

/// Passes each line on as PROGRESS, and returns the last few.
async fn relay(stderr: impl AsyncRead + Unpin, job: &Job) -> VecDeque<String> {
    let (mut stderr, mut line, mut last) = (BufReader::new(stderr), Vec::new(), VecDeque::new());
    while (&mut stderr).take(4096).read_until(b'\n', &mut line).await.is_ok_and(|read| read > 0) {
        let text = String::from_utf8_lossy(&line).trim_end().to_owned();
        line.clear();
        if !text.is_empty() {
            job.report(None, &text);
            last.push_back(clip(&text, 400));
        }
        if last.len() > 8 {
            last.pop_front();
        }
    }
    last
}

fn failure(program: &str, status: ExitStatus, last_lines: &VecDeque<String>) -> Fault {
    let ended = status.code().map_or_else(|| format!("was ended by {status}"), |code| format!("exited with {code}"));
    let said = last_lines
        .iter()
        .fold(String::new(), |said, line| format!("{said}{}{line}", if said.is_empty() { ": " } else { "\n" }));
    let message = format!("`{program}` {ended}{said}");
    if status.code() == Some(EXIT_PERMANENT) {
        Fault::permanent(code::AGENT, message)
    } else {
        Fault::retryable(code::AGENT, message)
    }
}

//! `exec` agents: one process for each task, with JSON on its standard input and output.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::agent::host::job::{Handler, Job};
use crate::error::Result;
use crate::json::{self, ParseError};
use crate::mail::Memory;
use crate::manifest::Project;
use crate::manifest::command::UserCommand;
use crate::process::{ChildProcess, LastLines, describe_exit};
use crate::protocol::{Changes, Mismatch, Outcome, Payload, Side, TaskError, Violation, code};
use crate::spec::{self, Limits};
use crate::text::{announced_encoding, clip, decode};

/// Between SIGTERM and SIGKILL, for a command that is cancelled or out of time.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
/// `EX_DATAERR` of sysexits.h: the input is at fault, so trying again is no use.
const EXIT_PERMANENT: i32 = 65;

const CONTEXT: &str = "context.json";

struct Exec {
    command: UserCommand,
    text_output: bool,
    limits: Limits,
}

pub(crate) fn handler(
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
    async fn run(&self, job: &Job) -> Result<Outcome, TaskError> {
        let program = self.command.program();
        let broken =
            |error: std::io::Error| TaskError::retryable(code::AGENT, format!("cannot run `{program}`: {error}"));
        let folder = task_folder(job, job.recall().await?).map_err(broken)?;
        let state_file = folder.path().join("state.json");
        let mut command = self.command.build();
        command
            .envs(variables(job))
            .env("MUSTER_CONTEXT_FILE", folder.path().join(CONTEXT))
            .env("MUSTER_STATE_FILE", &state_file);
        let mut process =
            ChildProcess::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
                .map_err(broken)?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (process.child.stdin.take(), process.child.stdout.take(), process.child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let (stdout, stderr) = (process.until_stopped(stdout), process.until_stopped(stderr));

        // A command need not read its input, so nothing waits for this.
        let feed = async move {
            let _ = stdin.write_all(job.input.text().as_bytes()).await;
            let _ = stdin.write_all(b"\n").await;
            drop(stdin);
            std::future::pending().await
        };
        let read = async {
            let mut output = Vec::new();
            stdout.take(self.limits.payload.0 + 1).read_to_end(&mut output).await.map_err(broken)?;
            match output.len() as u64 > self.limits.payload.0 {
                true => Err(TaskError::permanent(
                    code::LIMIT,
                    format!("the output is larger than `limits.payload`, {}", self.limits.payload),
                )),
                false => Ok(output),
            }
        };
        let wait = async {
            let status = job.cancelled.run_until_cancelled(process.child.wait()).await;
            // Also after a clean exit, to end the children that it left behind.
            process.stop(GRACE).await;
            status.ok_or_else(|| TaskError::permanent(code::CANCELLED, "the task was cancelled"))?.map_err(broken)
        };
        let (output, said, status) = tokio::select! {
            ended = async { tokio::try_join!(read, relay(stderr, job).map(Ok), wait) } => ended?,
            never = feed => never,
        };
        if !status.success() {
            return Err(failure(program, status, &said, &output));
        }
        Ok(Outcome { changes: changes(&state_file)?, ..self.parse(&output) })
    }

    fn parse(&self, output: &[u8]) -> Outcome {
        let utf8 = std::str::from_utf8(output);
        let mut caveats = Vec::new();
        // UTF-8 that is cut inside its first character beyond ASCII looks the same.
        if utf8.is_err() && announced_encoding(output) == Ok(None) {
            let program = self.command.program();
            caveats.push(format!("the output of `{program}` is not UTF-8, and was read as Windows-1252"));
        }
        // UTF-8 is taken as it is, line ends included.
        let text = match utf8.map(str::to_owned).or_else(|_| decode(output)) {
            Ok(text) => text,
            Err(why) => {
                let came = format!("other bytes ({})", why.located());
                let mismatch = Mismatch::new("$", "UTF-8 on standard output (send bytes as Base64)", came);
                return refused(&String::from_utf8_lossy(output), mismatch);
            }
        };
        if self.text_output {
            let line_end = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
            return Outcome { caveats, ..Outcome::complete(Payload::new(line_end.unwrap_or(&text).into())) };
        }
        // Valid UTF-8 may also be UTF-16, or start with a byte order mark.
        let parsed = match json::parse::<Value>(&text) {
            Err(ParseError::Invalid(_)) => json::parse(decode(output).as_ref().unwrap_or(&text)),
            parsed => parsed,
        };
        let mismatch = match parsed {
            Ok(value) => {
                let confidence = value["confidence"].as_f64().unwrap_or(1.0);
                return Outcome { confidence, caveats, ..Outcome::complete(Payload::new(value)) };
            }
            Err(ParseError::LossyValue(unkept)) => {
                let expected = format!("a value that arrives as it is ({})", unkept.remedy());
                Mismatch::new(&unkept.path, expected, format!("one that does not: {}", unkept.what()))
            }
            Err(ParseError::Invalid(error)) => {
                let expected = "one JSON value on standard output (for plain text, set `stdout = \"text\"`)";
                let came = format!("{:?} ({error})", clip(&text, 120));
                Mismatch::new("$", expected, if text.trim().is_empty() { "nothing" } else { &came })
            }
        };
        refused(&text, mismatch)
    }
}

/// The output goes along as text, for the person who settles the violation.
fn refused(output: &str, mismatch: Mismatch) -> Outcome {
    let violation = Violation::new(Side::Output, None, vec![mismatch]);
    Outcome { output: Payload::new(clip(output, 100_000).into()), ..Outcome::failed(violation.into()) }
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
fn changes(file: &Path) -> Result<Option<Payload>, TaskError> {
    let unreadable =
        |why: String| TaskError::permanent(code::AGENT, format!("MUSTER_STATE_FILE cannot be read: {why}"));
    let text = match std::fs::read(file) {
        Ok(bytes) => decode(&bytes).map_err(|why| unreadable(why.located()))?,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(unreadable(error.to_string())),
    };
    match json::parse(&text) {
        _ if text.trim().is_empty() => Ok(None),
        Ok(states) => Ok(Changes::of(states)),
        Err(ParseError::LossyValue(unkept)) => Err(unreadable(unkept.to_string())),
        Err(error) => {
            Err(unreadable(format!(r#"{error}; write JSON such as {{"session_state": {{"key": "value"}}}}"#)))
        }
    }
}

/// Passes each line on as PROGRESS, and each redraw of one.
async fn relay(mut stderr: impl AsyncRead + Unpin, job: &Job) -> LastLines {
    const LONGEST_NOTE: usize = 4096;
    let report = |line: &[u8]| {
        if !line.trim_ascii().is_empty() {
            job.report(None, String::from_utf8_lossy(line).trim_end());
        }
    };
    let (mut said, mut chunk, mut line) = (LastLines::default(), [0; 4096], Vec::new());
    while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
        said.push(&chunk[..length]);
        for &byte in &chunk[..length] {
            line.push(byte);
            if matches!(byte, b'\n' | b'\r') || line.len() == LONGEST_NOTE {
                report(&line);
                line.clear();
            }
        }
    }
    report(&line);
    said
}

/// A command that has written nothing to standard error may have explained itself on standard output.
fn failure(program: &str, status: ExitStatus, said: &LastLines, output: &[u8]) -> TaskError {
    let mut words = said.to_string();
    if words.is_empty() {
        let mut printed = LastLines::default();
        printed.push(&output[output.len().saturating_sub(64 * 1024)..]);
        words = printed.to_string();
    }
    let message = format!("`{program}` {}{}{words}", describe_exit(status), if words.is_empty() { "" } else { ": " });
    if status.code() == Some(EXIT_PERMANENT) {
        TaskError::permanent(code::AGENT, message)
    } else {
        TaskError::retryable(code::AGENT, message)
    }
}

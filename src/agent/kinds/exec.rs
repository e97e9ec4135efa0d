//! `exec` agents: one process for each task, with JSON on its standard input and output.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use futures_util::FutureExt;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::agent::host::job::{Handler, Job, STOP_GRACE};
use crate::error::Result;
use crate::json::{self, ParseError};
use crate::mail::Memory;
use crate::manifest::Project;
use crate::manifest::command::UserCommand;
use crate::process::{ChildProcess, LastLines, describe_exit};
use crate::protocol::{Changes, Mismatch, Outcome, Payload, Side, TaskError, Violation, code};
use crate::spec::{self, Limits};
use crate::sync::lock;
use crate::text::{announced_encoding, clip, decode};

/// `EX_DATAERR` of sysexits.h. It says that the input is wrong, so a retry would not help.
const EXIT_PERMANENT: i32 = 65;

const CONTEXT_FILE: &str = "context.json";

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
    async fn run(&self, job: &Job) -> Result<Outcome, TaskError> {
        let program = self.command.program();
        let cannot_run =
            |error: std::io::Error| TaskError::retryable(code::AGENT, format!("cannot run `{program}`: {error}"));
        let folder = create_task_folder(job, job.recall().await?).map_err(cannot_run)?;
        let state_file = folder.path().join("state.json");
        let mut command = self.command.build();
        command
            .envs(variables(job))
            .env("MUSTER_CONTEXT_FILE", folder.path().join(CONTEXT_FILE))
            .env("MUSTER_STATE_FILE", &state_file);
        let mut process =
            ChildProcess::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
                .map_err(cannot_run)?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (process.child.stdin.take(), process.child.stdout.take(), process.child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let (stdout, stderr) = (process.until_stopped(stdout), process.until_stopped(stderr));

        // A command need not read its input, so this future never finishes and nothing waits for it.
        let write_input = async move {
            let _ = stdin.write_all(job.input.text().as_bytes()).await;
            let _ = stdin.write_all(b"\n").await;
            drop(stdin);
            std::future::pending().await
        };
        let read = async {
            let mut output = Vec::new();
            stdout.take(self.limits.payload.0 + 1).read_to_end(&mut output).await.map_err(cannot_run)?;
            if output.len() as u64 > self.limits.payload.0 {
                let message = format!("the output is larger than `limits.payload`, {}", self.limits.payload);
                return Err(TaskError::permanent(code::LIMIT, message));
            }
            Ok(output)
        };
        let wait = async {
            let status = job.cancelled.run_until_cancelled(process.child.wait()).await;
            // The process is stopped even after a clean exit, to end any children that it left behind.
            process.stop(STOP_GRACE).await;
            status.ok_or_else(|| TaskError::permanent(code::CANCELLED, "the task was cancelled"))?.map_err(cannot_run)
        };
        let (output, last_lines, status) = tokio::select! {
            ended = async { tokio::try_join!(read, relay_stderr(stderr, job).map(Ok), wait) } => ended?,
            never = write_input => never,
        };
        if !status.success() {
            return Err(exit_error(program, status, &last_lines, &output));
        }
        Ok(Outcome { changes: read_changes(&state_file)?, ..self.parse_output(&output) })
    }

    fn parse_output(&self, output: &[u8]) -> Outcome {
        let utf8 = std::str::from_utf8(output);
        let mut caveats = Vec::new();
        // The fallback gets a caveat because it may be wrong: UTF-8 that is cut off inside its first non-ASCII
        // character looks like Windows-1252 too.
        if utf8.is_err() && announced_encoding(output) == Ok(None) {
            let program = self.command.program();
            caveats.push(format!("the output of `{program}` is not UTF-8, and was read as Windows-1252"));
        }
        // Valid UTF-8 is not passed to `decode`, so that its line ends stay as they are.
        let text = match utf8.map(str::to_owned).or_else(|_| decode(output)) {
            Ok(text) => text,
            Err(why) => {
                let actual = format!("other bytes ({})", why.located());
                let mismatch = Mismatch::new("$", "UTF-8 on standard output (send bytes as Base64)", actual);
                return invalid_output(&String::from_utf8_lossy(output), mismatch);
            }
        };
        if self.text_output {
            let trimmed = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
            return Outcome { caveats, ..Outcome::complete(Payload::new(trimmed.unwrap_or(&text).into())) };
        }
        // Bytes that are valid UTF-8 may really be UTF-16, or start with a byte order mark.
        let parsed = match json::parse::<Value>(&text) {
            Err(ParseError::Invalid(_)) => json::parse(decode(output).as_ref().unwrap_or(&text)),
            parsed => parsed,
        };
        let mismatch = match parsed {
            Ok(value) => {
                let confidence = value["confidence"].as_f64();
                return Outcome { caveats, ..Outcome::complete(Payload::new(value)).with_confidence(confidence) };
            }
            Err(ParseError::LossyValue(lossy)) => {
                let expected = format!("a value that arrives as it is ({})", lossy.remedy());
                Mismatch::new(&lossy.path, expected, format!("one that does not: {}", lossy.what()))
            }
            Err(ParseError::Invalid(error)) => {
                let expected = "one JSON value on standard output (for plain text, set `stdout = \"text\"`)";
                let actual = format!("{:?} ({error})", clip(&text, 120));
                Mismatch::new("$", expected, if text.trim().is_empty() { "nothing" } else { &actual })
            }
        };
        invalid_output(&text, mismatch)
    }
}

/// The outcome includes the output as text, for the person who handles the escalation.
fn invalid_output(output: &str, mismatch: Mismatch) -> Outcome {
    let violation = Violation::new(Side::Output, None, vec![mismatch]);
    Outcome { output: Payload::new(clip(output, 100_000).into()), ..Outcome::failed(violation.into()) }
}

fn variables(job: &Job) -> BTreeMap<&'static str, String> {
    BTreeMap::from([
        ("MUSTER_RUN_ID", job.address.run.clone()),
        ("MUSTER_TASK_ID", job.address.task.clone()),
        ("MUSTER_ATTEMPT", job.attempt().to_string()),
        ("TRACEPARENT", job.trace.to_string()),
    ])
}

/// Creates a folder that only this user can enter, with the context file in it.
fn create_task_folder(job: &Job, memories: Option<Vec<Memory>>) -> std::io::Result<TempDir> {
    let mut rest = job.context_json();
    rest["memories"] = serde_json::json!(memories.unwrap_or_default());
    // The two large parts are the same for every item of a `for_each`, so their text is made once and spliced in.
    let (request, steps) = (&job.context.request, &job.context.steps);
    let context = format!(r#"{{"request":{},"steps":{},{}"#, &*request.text(), &*steps.text(), &rest.to_string()[1..]);
    let folder =
        tempfile::Builder::new().prefix("muster-task-").permissions(Permissions::from_mode(0o700)).tempdir()?;
    std::fs::write(folder.path().join(CONTEXT_FILE), context)?;
    Ok(folder)
}

/// Reads the changes of state that the command has written, if there are any.
fn read_changes(file: &Path) -> Result<Option<Payload>, TaskError> {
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
        Err(ParseError::LossyValue(lossy)) => Err(unreadable(lossy.to_string())),
        Err(error) => {
            Err(unreadable(format!(r#"{error}; write JSON such as {{"session_state": {{"key": "value"}}}}"#)))
        }
    }
}

/// Adds standard error to the job's log, and reports each line of it as progress, including each redraw of a line.
/// Returns the last lines.
async fn relay_stderr(mut stderr: impl AsyncRead + Unpin, job: &Job) -> LastLines {
    const MAX_NOTE_BYTES: usize = 4096;
    let report = |line: &[u8]| {
        if !line.trim_ascii().is_empty() {
            job.report_progress(None, String::from_utf8_lossy(line).trim_end());
        }
    };
    let mut last_lines = LastLines::default();
    let mut chunk = [0; 4096];
    let mut line = Vec::new();
    while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
        last_lines.push(&chunk[..length]);
        lock(&job.activity.log).print(&chunk[..length]);
        for &byte in &chunk[..length] {
            line.push(byte);
            if matches!(byte, b'\n' | b'\r') || line.len() == MAX_NOTE_BYTES {
                report(&line);
                line.clear();
            }
        }
    }
    report(&line);
    last_lines
}

/// The error for a command that failed. It quotes standard error, or standard output if standard error is empty.
fn exit_error(program: &str, status: ExitStatus, last_lines: &LastLines, output: &[u8]) -> TaskError {
    let mut detail = last_lines.to_string();
    if detail.is_empty() {
        let mut printed = LastLines::default();
        printed.push(&output[output.len().saturating_sub(64 * 1024)..]);
        detail = printed.to_string();
    }
    let message = format!("`{program}` {}{}{detail}", describe_exit(status), if detail.is_empty() { "" } else { ": " });
    if status.code() == Some(EXIT_PERMANENT) {
        TaskError::permanent(code::AGENT, message)
    } else {
        TaskError::retryable(code::AGENT, message)
    }
}

//! `muster batch`. Each line's run has an id made from the batch's, so starting over joins the runs that exist.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use encoding_rs_io::DecodeReaderBytesBuilder;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::output::{Exit, counted, note, one_line, out, quoted};
use super::session::Session;
use super::{Globals, args, show};
use crate::client::{Client, Request};
use crate::error::{Error, Result};
use crate::memory::Budget;
use crate::protocol::new_id;
use crate::run::{Report, RunStatus};

/// For each run at once: how many finished lines may wait behind a slow one.
const LOOKAHEAD: usize = 16;

/// How long a line waits for a broker that is away. Its run has an id, so to submit it again is safe.
const OUTAGE: Duration = Duration::from_secs(60);

/// A line's number, from 1, and its input or what is wrong with it.
type Line = (usize, Result<Value, String>);

/// What is printed for a line. It is kept as text, since it may have to wait for the lines before it.
struct Row {
    line: usize,
    status: String,
    error: Option<String>,
    json: String,
}

impl From<Value> for Row {
    fn from(row: Value) -> Self {
        Self {
            line: row["line"].as_u64().unwrap_or_default() as usize,
            status: row["status"].as_str().unwrap_or_default().to_owned(),
            error: row["error"].as_str().map(str::to_owned),
            json: row.to_string(),
        }
    }
}

pub(super) async fn batch(globals: &Globals, args: args::Batch) -> Result<Exit> {
    let project = globals.project()?;
    project.system.target(&args.target)?;
    let id = args.id.unwrap_or_else(new_id);
    crate::client::check_id("a batch's runs", &format!("{id}-{}", u32::MAX))?;
    let longest = project.system.limits.payload.0;
    let total = args.file.is_file().then(|| open(&args.file).map(|file| lines(file, longest).count())).transpose()?;
    let (sender, mut inputs) = mpsc::channel(1);
    let mut source = lines(open(&args.file)?, longest).peekable();
    // Some inner lines of an indented file are valid JSON, and would each start a run.
    if matches!(source.peek(), Some((_, Ok(first))) if matches!(first.trim_ascii(), b"[" | b"{")) {
        return Err(Error::usage(format!("{} is indented JSON, not JSON Lines", args.file.display()))
            .help("write one input a line; `jq -c '.[]'` does that for an array, and `jq -c .` for objects"));
    }
    std::thread::spawn(move || source.try_for_each(|line| sender.blocking_send(line)));

    Session::with(project, async |session| {
        session.start_programs(&args.target).await?;
        if !globals.quiet {
            note(format_args!("If this is interrupted, the same command with --id {} goes on with it.", quoted(&id)));
        }
        let (client, slots) = (session.client.clone(), Arc::new(Semaphore::new(args.parallel.get())));
        // Each line counts from when it is read until it is printed, once for its input and once for its output.
        let memory = &Budget::new(client.bus.allowance.budget / 4);
        let admit = |line: (usize, Result<Vec<u8>, String>)| async move {
            (memory.reserve(2 * line.1.as_ref().map_or(0, Vec::len) as u64).await, line)
        };
        let start = |(room, line)| {
            let (line, input) = parse(line);
            let run_id = format!("{id}-{line}");
            let request = input.map(|input| Request::new(&args.target, input).id(&run_id).compact());
            let (client, slots) = (client.clone(), slots.clone());
            async move {
                let slot = slots.acquire_owned().await;
                let ran = AbortOnDropHandle::new(tokio::spawn(async move {
                    (run_line(&client, line, &run_id, request).await.map(Row::from), slot).0
                }));
                (ran.await.unwrap_or_else(|error| Err(Error::system(error.to_string()))), room)
            }
        };
        let lines = stream::poll_fn(|context| inputs.poll_recv(context)).then(admit);
        let mut rows = std::pin::pin!(lines.map(start).buffered(args.parallel.get().saturating_mul(LOOKAHEAD)));
        let mut tally = Tally::new(total, globals.quiet);
        loop {
            tokio::select! {
                row = rows.next() => match row {
                    Some((row, _)) if tally.print(row.as_ref().map_err(Error::clone)?) => {}
                    Some(_) => return Ok(Exit::Interrupted),
                    None => return Ok(tally.conclude()),
                },
                error = session.broken() => return Err(error),
            }
        }
    })
    .await
}

/// The row of one line. An error is one that every later line would meet too.
async fn run_line(client: &Client, line: usize, run_id: &str, request: Result<Request, String>) -> Result<Value> {
    let invalid = |why: &str| json!({"line": line, "run_id": null, "status": "invalid", "output": null, "confidence": null, "caveats": [], "error": why});
    let request = match request {
        Ok(request) => request,
        Err(why) => return Ok(invalid(&why)),
    };
    let mut failing_since = None;
    let report = loop {
        match client.run_listed(request.clone()).await {
            Ok(report) => break report,
            Err(error) if error.kind() == crate::ErrorKind::InboxFull => {
                failing_since = None;
                tokio::time::sleep(Duration::from_millis(250)).await
            }
            Err(error) if error.is_retryable() => {
                let since = failing_since.get_or_insert_with(|| {
                    tracing::warn!("cannot submit line {line} yet, and will keep trying: {}", error.message());
                    Instant::now()
                });
                if since.elapsed() > OUTAGE {
                    return Err(error);
                }
                tokio::time::sleep(Duration::from_millis(250)).await
            }
            Err(error) => return Ok(invalid(error.message())),
        }
    };
    let Report { status, output, confidence, caveats, errors, waiting, .. } = report;
    let error = errors
        .last()
        .map(show::error)
        .or(waiting.first().map(|wait| format!("{} {}: {}", wait.kind, wait.id, wait.reason)));
    let mut row = json!({"line": line, "run_id": run_id, "status": status, "output": null, "confidence": confidence, "caveats": caveats, "error": error});
    row["output"] = output;
    Ok(row)
}

struct Tally {
    bar: ProgressBar,
    quiet: bool,
    counts: indexmap::IndexMap<String, usize>,
}

impl Tally {
    fn new(total: Option<usize>, quiet: bool) -> Self {
        let (bar, template) = match total {
            _ if quiet => (ProgressBar::hidden(), ""),
            Some(total) => (ProgressBar::new(total as u64), "{wide_bar} {pos}/{len} lines, {eta} left"),
            None => (ProgressBar::new_spinner(), "{spinner} {pos} lines"),
        };
        Self {
            bar: bar
                .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())),
            quiet,
            counts: Default::default(),
        }
    }

    /// Returns false if nobody reads the results any more.
    fn print(&mut self, row: &Row) -> bool {
        let status = &row.status;
        *self.counts.entry(status.to_owned()).or_default() += 1;
        self.bar.inc(1);
        if let Some(error) = &row.error {
            self.bar.suspend(|| note(format_args!("line {}: {status}: {}", row.line, one_line(error, 300))));
        }
        if console::Term::stdout().is_term() { self.bar.suspend(|| out(&row.json)) } else { out(&row.json) }
    }

    fn conclude(self) -> Exit {
        self.bar.finish_and_clear();
        if !self.quiet {
            let counts: String = self.counts.iter().map(|(status, count)| format!(", {count} {status}")).collect();
            note(format_args!("{}{counts}", counted(self.counts.values().sum(), "line")));
        }
        let exit =
            |status: &String| serde_json::from_value::<RunStatus>(json!(status)).map_or(Exit::Failed, Exit::from);
        let seen = |worst: &Exit| self.counts.keys().any(|status| exit(status) == *worst);
        [Exit::Failed, Exit::Unfinished, Exit::Partial].into_iter().find(seen).unwrap_or(Exit::Success)
    }
}

/// Gives UTF-8 for a file in UTF-16, and any other file as it is.
fn open(file: &Path) -> Result<impl BufRead + Send + use<>> {
    let unreadable = |error: std::io::Error| {
        Error::usage(format!("cannot read {}: {error}", file.display())).help("name a JSON Lines file")
    };
    let source: Box<dyn Read + Send> = if file == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(file).map_err(unreadable)?)
    };
    let mut source = BufReader::new(source);
    let head = source.fill_buf().map_err(unreadable)?;
    let utf16 = crate::text::unmarked_utf16(&head[..head.len() & !1]).map(|(encoding, _)| encoding);
    Ok(BufReader::new(
        DecodeReaderBytesBuilder::new()
            .encoding(utf16)
            .bom_override(true)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(source),
    ))
}

/// The lines that are not blank. One that is longer than any payload may be is skipped, not held.
fn lines(mut source: impl BufRead, longest: u64) -> impl Iterator<Item = (usize, Result<Vec<u8>, String>)> {
    let mut broken = false;
    let read = move || {
        let mut line = Vec::new();
        match (&mut source).take(longest + 2).read_until(b'\n', &mut line) {
            _ if broken => None,
            Ok(0) => None,
            Ok(read) if read as u64 > longest + 1 && !line.ends_with(b"\n") => {
                broken = source.skip_until(b'\n').is_err();
                Some(Err("the line is longer than `limits.payload`".to_owned()))
            }
            Ok(_) => Some(Ok(line)),
            Err(error) => {
                broken = true;
                Some(Err(format!("cannot read on: {error}")))
            }
        }
    };
    (1..)
        .zip(std::iter::from_fn(read))
        .filter(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim_ascii().is_empty()))
}

fn parse((number, line): (usize, Result<Vec<u8>, String>)) -> Line {
    let text = line.and_then(|line| crate::decode_text(&line).ok_or_else(|| "the line is not text".to_owned()));
    let explain = |error: serde_json::Error| {
        let what = error.to_string();
        format!(
            "not valid JSON at column {}: {}; each line must hold one JSON value",
            error.column(),
            what.split(" at line").next().unwrap_or_default()
        )
    };
    let read = |text: &str| match serde_json::from_str(text) {
        // Decoding has made a line feed of each carriage return.
        Err(_) if text.contains('\n') => Err("lines end in CR alone; save the file with LF or CRLF".to_owned()),
        parsed => parsed.map_err(explain),
    };
    (number, text.and_then(|text| read(text.trim_end())))
}

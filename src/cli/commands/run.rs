//! `muster run`.

use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};

use crate::cli::output::follow::follow;
use crate::cli::output::{Exit, note, out, out_json, quoted};
use crate::cli::system::connection::{Connection, is_transient};
use crate::cli::{Globals, args};
use crate::client::{Request, Watch};
use crate::error::{Error, Result};
use crate::manifest::{Project, env, read_json};

pub(crate) async fn run(globals: &Globals, args: args::Run) -> Result<Exit> {
    let project = globals.project()?;
    project.system.target(&args.target)?;
    let looks_like_json = |text: &str| text.parse::<Value>().is_ok_and(|value| value.is_object() || value.is_array());
    if !globals.quiet && args.text.as_deref().is_some_and(looks_like_json) {
        note("This input is sent as one string. To send it as JSON, put --input before it.");
    }
    let input = match (args.text, &args.input) {
        (Some(text), _) => Value::String(text),
        (None, Some(source)) => read_input("--input", source)?,
        (None, None) => json!({}),
    };
    let mut request = Request::new(&args.target, input).traceparent(&env::var("TRACEPARENT").unwrap_or_default());
    request = args.id.into_iter().fold(request, Request::id);
    request = args.session.into_iter().fold(request, Request::session);
    request.check(&project.system)?;
    check_detach(&project, &args.start).await?;
    Connection::with(project, async |session| {
        session.start_programs(&args.target).await?;
        let client = session.client.clone();
        let watch = tokio::select! {
            submitted = client.submit(request) => submitted?,
            error = session.broken() => return Err(error),
        };
        let exit = attend(globals, session, watch, &args.start).await?;
        if exit != Exit::Unfinished {
            super::mail::linger(session).await?;
        }
        Ok(exit)
    })
    .await
}

pub(super) async fn check_detach(project: &Project, start: &args::Start) -> Result<()> {
    if start.detach && is_transient(project).await {
        return Err(Error::usage("--detach needs a system that keeps running")
            .help("start `muster dev` in another terminal, or set NATS_URL"));
    }
    Ok(())
}

/// Stays with a run that was just submitted, or prints its id and leaves.
pub(super) async fn attend(
    globals: &Globals,
    session: &mut Connection,
    watch: Watch,
    start: &args::Start,
) -> Result<Exit> {
    if !start.detach {
        return follow(globals, session, watch, &start.follow).await;
    }
    if globals.json {
        out_json(&session.client.report(watch.run_id()).await?);
    } else {
        out(watch.run_id());
    }
    Ok(Exit::Success)
}

/// JSON that is given in place, as `@FILE`, or as `-` for standard input.
pub(super) fn read_input(option: &str, source: &str) -> Result<Value> {
    if let Some(file) = source.strip_prefix('@') {
        return read_json(Path::new(file));
    }
    let text = if source == "-" { read_standard_input()? } else { source.to_owned() };
    crate::json::check(text.as_bytes()).map_err(|unkept| unkept.into_error(option))?;
    serde_json::from_str(&text).map_err(|error| {
        let cause = match source {
            "-" if text.trim().is_empty() => "standard input is empty".to_owned(),
            "-" => format!("standard input is not valid JSON: {error}"),
            _ => format!("{option} is not valid JSON: {error}"),
        };
        Error::usage(cause).help(match Path::new(source).is_file() {
            true => format!("to read that file, write {option} {}", quoted(&format!("@{source}"))),
            false => "give JSON such as '{\"key\": \"value\"}', or @FILE, or - for standard input".to_owned(),
        })
    })
}

fn read_standard_input() -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::io::stdin().read_to_end(&mut bytes);
    read.map_err(|error| Error::usage(format!("cannot read standard input: {error}")))?;
    crate::text::decode(&bytes)
        .map_err(|why| Error::usage(format!("standard input is not text: {}", why.located())).help(why.remedy()))
}

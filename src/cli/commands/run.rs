//! `muster run`: submits one run, and follows it.

use std::ffi::OsString;

use clap::Args;
use serde_json::{Value, json};

use super::shared::file_argument::add_files;
use super::shared::follow::{StartArgs, check_detach, follow_or_detach};
use super::shared::json_argument::read_json_argument;
use super::shared::run_options::RunOptionArgs;
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note};
use crate::cli::system::{Connection, finish_pending_work};
use crate::client::Request;
use crate::error::Result;
use crate::manifest::env;

#[derive(Args)]
pub(crate) struct RunArgs {
    /// An agent, a workflow or a team of the manifest
    target: String,
    /// The input, as one string [default: an empty object]
    text: Option<String>,
    /// The input as JSON, as @FILE, or as - for standard input
    #[arg(long, value_name = "JSON|@FILE|-", conflicts_with = "text", allow_hyphen_values = true)]
    input: Option<String>,
    /// Put a file at this key of the input; KEY[]=PATH adds it to a list, and a text goes under `text`
    #[arg(long = "file", value_name = "KEY=PATH")]
    files: Vec<OsString>,
    /// Name the run; a second run with this id joins the first
    #[arg(long)]
    id: Option<String>,
    /// The conversation that the run belongs to
    #[arg(long)]
    session: Option<String>,
    #[command(flatten)]
    options: RunOptionArgs,
    #[command(flatten)]
    start: StartArgs,
}

pub(crate) async fn run(globals: &Globals, args: RunArgs) -> Result<Exit> {
    let project = globals.project()?;
    project.system.target(&args.target)?;
    let looks_like_json = |text: &str| text.parse::<Value>().is_ok_and(|value| value.is_object() || value.is_array());
    if !globals.quiet && args.text.as_deref().is_some_and(looks_like_json) {
        note("This input is sent as one string. To send it as JSON, put --input before it.");
    }
    let input = match (args.text, &args.input) {
        (Some(text), _) => Value::String(text),
        (None, Some(source)) => read_json_argument("--input", source)?,
        (None, None) => json!({}),
    };
    let input = add_files(input, &args.files, project.system.limits.payload)?;
    let mut request = Request::new(&args.target, input).traceparent(&env::var("TRACEPARENT").unwrap_or_default());
    if let Some(id) = args.id {
        request = request.id(id);
    }
    if let Some(session) = args.session {
        request = request.session(session);
    }
    let request = args.options.check()?.add_to(request);
    request.check(&project.system)?;
    check_detach(&project, &args.start).await?;
    Connection::with(project, async |connection| {
        connection.start_programs(&args.target).await?;
        let client = connection.client.clone();
        let watch = tokio::select! {
            submitted = client.submit(request) => submitted?,
            error = connection.wait_for_failure() => return Err(error),
        };
        let exit = follow_or_detach(globals, connection, watch, &args.start).await?;
        if exit != Exit::Unfinished {
            finish_pending_work(connection).await?;
        }
        Ok(exit)
    })
    .await
}

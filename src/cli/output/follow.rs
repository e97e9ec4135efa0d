//! Watching a run to its end, with its progress on standard error and its result on standard output.

use serde_json::json;

use super::describe;
use super::progress::Progress;
use super::{Exit, note, out, out_json, quoted, readable};
use crate::cli::system::connection::Connection;
use crate::cli::{Globals, args};
use crate::client::{Update, Watch};
use crate::error::Result;
use crate::run::{Report, RunStatus};
use crate::text::printable;

pub(crate) async fn follow(
    globals: &Globals,
    session: &mut Connection,
    watch: Watch,
    args: &args::Follow,
) -> Result<Exit> {
    let report = until_done(globals, session, watch, args).await?;
    if args.stream {
        out(json!(Update::Done(Box::new(report.clone()))));
    } else if globals.json {
        out_json(&report);
    } else if matches!(report.status, RunStatus::Complete | RunStatus::Partial) {
        for result in report.results.iter().filter(|result| result.shown == Some(true) && result.error.is_null()) {
            out(format_args!("[{}]\n{}\n", result.step, readable(&result.output)));
        }
        out(readable(&report.output));
        if report.output.as_str().is_some_and(|text| printable(text) != text) {
            note("The output has control characters, which are spelled out here. --json gives it as it is.");
        }
    }
    epilogue(globals, &report);
    Ok(report.status.into())
}

/// Tells how to come back to a run, if the command is interrupted while it is unfinished.
struct Bookmark(Option<String>);

impl Drop for Bookmark {
    fn drop(&mut self) {
        if let Some(run) = self.0.as_deref().map(quoted) {
            note(format_args!(
                "The run is kept. Go on with `muster runs watch {run}`, or end it with `muster runs cancel {run}`."
            ));
        }
    }
}

pub(crate) async fn until_done(
    globals: &Globals,
    session: &mut Connection,
    mut watch: Watch,
    args: &args::Follow,
) -> Result<Report> {
    let mut bookmark = Bookmark(Some(watch.run_id().to_owned()).filter(|_| !session.is_disposable));
    let mut progress = Progress::new(watch.run_id(), globals.quiet || args.stream);
    let patience = tokio::time::sleep(args.wait.map(|wait| wait.0).unwrap_or_default());
    let slow_start = tokio::time::sleep(session.client.bus.limits.dead_after.0 / 2);
    tokio::pin!(patience, slow_start);
    let mut pending = true;
    loop {
        let update = tokio::select! {
            update = watch.next() => update.inspect_err(|_| bookmark.0 = None)?,
            error = session.broken() => return Err(error),
            () = &mut patience, if args.wait.is_some() => Update::Done(Box::new(session.client.report(watch.run_id()).await?.concealed())),
            () = &mut slow_start, if pending => {
                progress.say("the run is queued, and waits for a leader to take it");
                pending = false;
                continue;
            }
        };
        pending = false;
        match update {
            Update::Done(report) => {
                bookmark.0.take_if(|_| report.status.is_finished() || report.status == RunStatus::Waiting);
                return Ok(*report);
            }
            update if args.stream => drop(out(json!(update))),
            update => progress.show(&update),
        }
    }
}

/// What the output alone does not say.
pub(crate) fn epilogue(globals: &Globals, report: &Report) {
    report.caveats.iter().for_each(|caveat| note(format_args!("caveat: {caveat}")));
    const SHOWN: usize = 10;
    report.errors.iter().take(SHOWN).for_each(|error| note(format_args!("error: {}", describe::error(error))));
    report.waiting.iter().take(SHOWN).for_each(|wait| note(format_args!("\n{}\n", describe::wait(wait, Some(2000)))));
    let more = report.errors.len().saturating_sub(SHOWN) + report.waiting.len().saturating_sub(SHOWN);
    if more > 0 {
        note(format_args!("… and {more} more; `muster runs show {}` has them all", quoted(&report.run_id)));
    }
    if !globals.quiet {
        let confidence =
            report.confidence.map(|confidence| format!(", confidence {confidence:.2}")).unwrap_or_default();
        let state = match report.status {
            RunStatus::Failed => "has failed".to_owned(),
            status if status.is_finished() => format!("is {status}"),
            _ => format!("is {}", report.summary),
        };
        let usage = report.usage.map(|usage| format!("; {}", describe::usage(&usage))).unwrap_or_default();
        note(format_args!("run {} {state}{confidence}{usage}", report.run_id));
        describe::trace_link(report).into_iter().for_each(|link| note(format_args!("trace {link}")));
    }
}

//! `muster forget`.

use clap::{ArgGroup, Args};

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, counted, note, print_json, print_line, shell_quoted};
use crate::cli::system::Connection;
use crate::client::arguments::parse_labels;
use crate::client::{Forget, Forgotten};
use crate::error::Result;

/// How many runs are named in the output, and how many sessions in that of a count. `--json` has them all.
const MAX_NAMED: usize = 10;

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).args(["run", "session", "labels"]))]
pub(in crate::cli) struct ForgetArgs {
    /// The id of a run
    run: Option<String>,
    /// Every run of this session, and the session's state and history
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Every run with this label; repeat it for runs that have several
    #[arg(long = "label", value_name = "KEY=VALUE")]
    labels: Vec<String>,
    /// Erase them, for good; without this, they are only counted
    #[arg(long)]
    yes: bool,
}

pub(in crate::cli) async fn forget(globals: &Globals, args: ForgetArgs) -> Result<Exit> {
    let what = match (args.run, args.session) {
        (Some(run), _) => Forget::run(run),
        (None, Some(session)) => Forget::session(session),
        (None, None) => Forget::labels(parse_labels(&args.labels)?),
    };
    Connection::with(globals.project()?, async |connection| {
        let client = connection.client.clone();
        let forgotten = if args.yes {
            // A local system's programs are started only for a request that will be sent.
            if connection.is_transient() {
                client.forget(what.clone().dry_run()).await?;
                connection.start_programs("").await?;
            }
            let show_progress = |done: usize, all: usize| {
                if done > 0 && !globals.quiet {
                    note(format_args!("erased {done} of {all} runs"));
                }
            };
            tokio::select! {
                forgotten = client.forget_with_progress(what, show_progress) => forgotten?,
                error = connection.wait_for_failure() => return Err(error),
            }
        } else {
            client.forget(what.dry_run()).await?
        };
        if globals.json {
            print_json(&forgotten);
        } else {
            print_outcome(&forgotten);
        }
        if !args.yes {
            note("Nothing was erased. Add --yes to erase for good.");
        }
        Ok(Exit::Success)
    })
    .await
}

fn print_outcome(Forgotten { erased, runs, session_id, removed, kept }: &Forgotten) {
    if runs.is_empty() && session_id.is_none() {
        return print_line("No run matches.");
    }
    let mut what = counted(runs.len(), "run");
    if !runs.is_empty() {
        let more = if runs.len() > MAX_NAMED { ", …" } else { "" };
        what += &format!(" ({}{more})", runs[..runs.len().min(MAX_NAMED)].join(", "));
    }
    if let Some(session) = session_id {
        what += &format!(" and the session `{session}`");
    }
    match (erased, removed.is_empty()) {
        (false, _) => print_line(format_args!("This would erase {what}.")),
        (true, true) => print_line(format_args!("Nothing was left to erase of {what}.")),
        (true, false) => print_line(format_args!("Erased {what}. Removed:")),
    }
    for (kind, count) in removed {
        print_line(format_args!("  {}: {count}", kind.replace('_', " ")));
    }
    print_line("Not erased:");
    // Once the runs are gone, no later command can tell what has stayed of them.
    let most = if *erased { usize::MAX } else { MAX_NAMED };
    for places in kept.chunk_by(|a, b| a.kind == b.kind) {
        for place in places.iter().take(most) {
            let remedy = match (place.kind.as_str(), &place.id) {
                ("session", Some(id)) => format!(" (muster forget --session {})", shell_quoted(id)),
                ("run", Some(id)) => format!(" (muster forget {})", shell_quoted(id)),
                _ => String::new(),
            };
            print_line(format_args!("  {}{remedy}", place.note));
        }
        if places.len() > most {
            print_line(format_args!("  and {} more of these, which --json lists", places.len() - most));
        }
    }
}

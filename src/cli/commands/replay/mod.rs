//! `muster replay`: gives an agent's recorded inputs to today's version or to a candidate, and compares. `print` has
//! its tables.

mod print;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::json;

use super::cancel::{wait_until_acted_on, with_leader};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, counted, note, print_json, print_line, progress_bar, shell_quoted};
use crate::cli::system::Connection;
use crate::client::RunFilter;
use crate::client::arguments::{parse_labels, parse_since};
use crate::client::replay::{Finding, ReplayOptions, ReplayPlan, Replayed};
use crate::error::{Error, Result};
use crate::spec::{HumanDuration, Kind, System};

/// Where there is no terminal for a bar, a line of progress is printed this often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Args)]
pub(crate) struct ReplayArgs {
    /// The agent whose recorded inputs are used
    agent: String,
    /// Give them to this agent [default: AGENT, as it is now]
    #[arg(long = "with", value_name = "CANDIDATE")]
    candidate: Option<String>,
    /// Only the runs that were submitted within this long, or since this time
    #[arg(long, value_name = "DURATION|TIME", default_value = "7d", value_parser = parse_window)]
    since: (String, SystemTime),
    /// Only the runs of this agent, workflow or team
    #[arg(long)]
    target: Option<String>,
    /// Only the runs of this session
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only the runs with this label; repeat this for runs that have several
    #[arg(long = "label", value_name = "KEY=VALUE")]
    labels: Vec<String>,
    /// At most this many inputs, from the newest runs
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// Leave this path out of the comparison, such as '$.id' or confidence; repeat this for several
    #[arg(long = "ignore", value_name = "PATH", value_parser = parse_path)]
    ignored: Vec<String>,
    /// Let a call match a recorded one that differs in this argument, such as refund.reason or ask.question
    #[arg(long = "ignore-argument", value_name = "NAME.KEY", value_parser = parse_argument)]
    ignored_arguments: Vec<String>,
    /// Have this agent score each output that has changed
    #[arg(long, value_name = "AGENT")]
    judge: Option<String>,
    /// Exit with 1 if the judge's mean score is lower
    #[arg(long, value_name = "SCORE", requires = "judge", allow_negative_numbers = true, value_parser = parse_score)]
    min_score: Option<f64>,
    /// Exit with 1 if a case has one of these findings
    #[arg(
        long,
        value_name = "FINDINGS",
        value_delimiter = ',',
        default_value = "failed,breaks,unrecorded,flips,calls"
    )]
    fail_on: Vec<Finding>,
    /// Make the calls, and ask the questions, that have no recording. They have their real effects
    #[arg(long)]
    live: bool,
    /// Go ahead although the agent's own code will run, or --live is set
    #[arg(long)]
    yes: bool,
    /// Only show how many inputs there are, and what they cost
    #[arg(long)]
    dry_run: bool,
    /// Go on with the unfinished replay that has these options
    #[arg(long)]
    resume: bool,
    /// Only cancel what AGENT's unfinished replays have left going
    #[arg(long, conflicts_with_all = ["resume", "dry_run"])]
    cancel: bool,
    /// Stop after this long, with exit code 3
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse)]
    wait: Option<HumanDuration>,
    /// How many inputs are replayed at once
    #[arg(long, value_name = "N", default_value = "8")]
    concurrency: NonZeroUsize,
}

fn parse_window(text: &str) -> Result<(String, SystemTime), String> {
    Ok((text.to_owned(), parse_since(text)?))
}

fn parse_score(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|score: &f64| score.is_finite()).ok_or_else(|| "write a number, such as 0.9".to_owned())
}

fn parse_path(text: &str) -> Result<String, String> {
    let start = text.split(['.', '[']).next().unwrap_or_default();
    if ["$", "status", "confidence", "error"].contains(&start) || start.ends_with("session_state") {
        return Ok(text.to_owned());
    }
    Err(format!("a path in the output starts with `$`, as in '$.{}'", text.trim_start_matches('.')))
}

fn parse_argument(text: &str) -> Result<String, String> {
    match text.split_once('.') {
        Some((name, key)) if !name.is_empty() && !key.is_empty() && name != "$" && text.len() <= 200 => {
            Ok(text.to_owned())
        }
        _ => Err("name the tool or the target, and then a key of its input, as in refund.reason".to_owned()),
    }
}

impl ReplayArgs {
    fn options(&self) -> Result<ReplayOptions> {
        let filter = RunFilter {
            target: self.target.clone(),
            session: self.session.clone(),
            labels: parse_labels(&self.labels)?,
            ..RunFilter::new()
        };
        Ok(ReplayOptions {
            agent: self.agent.clone(),
            candidate: self.candidate.as_ref().unwrap_or(&self.agent).clone(),
            judge: self.judge.clone(),
            live: self.live,
            since: self.since.clone(),
            filter,
            limit: self.limit.map(NonZeroUsize::get),
            ignored: self.ignored.clone(),
            ignored_arguments: self.ignored_arguments.clone(),
            concurrency: self.concurrency.get(),
            resume: self.resume,
        })
    }

    fn exit_code(&self, replayed: &Replayed) -> Exit {
        let summary = &replayed.report.summary;
        let has_finding = self.fail_on.iter().any(|finding| summary.findings[finding] > 0);
        let scores_too_low = summary
            .judge
            .as_ref()
            .zip(self.min_score)
            .is_some_and(|(scores, least)| scores.failed > 0 || scores.mean.is_some_and(|mean| mean < least));
        if has_finding || scores_too_low {
            Exit::Failed
        } else if summary.skipped + summary.waiting > 0 {
            Exit::Unfinished
        } else {
            Exit::Success
        }
    }
}

/// What a replay may do to the world, and so needs `--yes` for.
fn risks(system: &System, options: &ReplayOptions) -> Vec<String> {
    let candidate = &options.candidate;
    let mut risks = Vec::new();
    if !matches!(system.agents[candidate].kind, Kind::Model(_)) {
        risks.push(format!(
            "`{candidate}` runs its own code, and Muster cannot stop what that does, such as a write or a request. Its \
             handler is told that this is a replay."
        ));
    }
    if options.live {
        risks.push("With --live, a call that has no recording is really made, and a question really asked.".to_owned());
    }
    risks
}

pub(crate) async fn replay(globals: &Globals, args: ReplayArgs) -> Result<Exit> {
    let project = globals.project()?;
    let options = args.options()?;
    if args.cancel {
        return Connection::with(project, async |connection| cancel(globals, connection, &options.agent).await).await;
    }
    options.check(&project.system)?;
    let risks = risks(&project.system, &options);
    let will_run = !args.dry_run && (args.yes || risks.is_empty());
    Connection::with(project, async |connection| {
        if will_run {
            // The candidate comes last, since a failure to start is noticed for the last target.
            for target in options.judge.iter().chain([&options.candidate]) {
                connection.start_programs(target).await?;
                connection.wait_for_agents(globals).await?;
            }
        }
        let plan = find_inputs(globals, connection, &options).await?;
        print::plan(globals, &plan, &options, will_run);
        for risk in risks.iter().filter(|_| !(will_run && globals.quiet)) {
            note(risk);
        }
        if !will_run {
            if globals.json {
                let usage = plan.former_usage.if_any();
                print_json(&json!({"total": plan.report().total, "left": plan.left(), "former_usage": usage}));
            }
            if args.dry_run {
                return Ok(Exit::Success);
            }
            return Err(Error::usage("nothing was replayed").help("add --yes to go ahead"));
        }
        let limit = args.wait.map_or(Duration::MAX, |wait| wait.0);
        let Ok(replayed) = tokio::time::timeout(limit, replay_all(globals, connection, &options, plan)).await else {
            return Ok(Exit::Unfinished);
        };
        let replayed = replayed?;
        print::results(globals, &replayed, &options);
        Ok(args.exit_code(&replayed))
    })
    .await
}

async fn cancel(globals: &Globals, connection: &Connection, agent: &str) -> Result<Exit> {
    let client = &connection.client;
    let runs = client.open_runs_of_replays(agent).await?;
    if runs.is_empty() {
        // A misspelt name must not look as if nothing were left.
        client.project.system.agent(agent)?;
    }
    for run in &runs {
        client.cancel(run, "cancelled: the replay was given up").await?;
    }
    let wait = async {
        for run in &runs {
            if !wait_until_acted_on(client, run).await? {
                note("No leader has answered yet. The cancels are stored, and take effect when one does.");
                break;
            }
        }
        Ok(())
    };
    if !runs.is_empty() {
        with_leader(connection, wait).await?;
    }
    if globals.json {
        print_json(&json!({"cancelled": runs}));
    } else {
        print_line(format_args!("{} cancelled", counted(runs.len(), "run")));
    }
    Ok(Exit::Success)
}

async fn find_inputs(globals: &Globals, connection: &Connection, options: &ReplayOptions) -> Result<ReplayPlan> {
    let spinner = if globals.quiet { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
    let spinner = spinner.with_finish(ProgressFinish::AndClear);
    let show = |read| spinner.set_message(format!("{read} runs read"));
    let plan = connection.client.plan_replay(options, show).await?;
    if plan.report().total > 0 {
        return Ok(plan);
    }
    // A check in CI must not pass on nothing.
    let system = &connection.client.project.system;
    let remedy = match system.agent(&options.agent) {
        Err(unknown) => unknown.remedy().unwrap_or_default().to_owned(),
        Ok(_) => format!("widen --since or the filters; runs are kept for {}", system.limits.retention),
    };
    let unreadable = plan.unreadable.first().map(|run| format!("; {}", run.why)).unwrap_or_default();
    let cause = format!("`{}` has no recorded input since {}{unreadable}", options.agent, plan.report().since);
    Err(Error::not_found(cause).help(remedy))
}

/// Says how to go on if it is dropped before the replay has ended, as by Ctrl-C.
struct Unfinished<'a>(&'a ReplayOptions);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        note("The replay is not finished. The same command with --resume goes on with it, and repeats no input.");
        let live = if self.0.live { ", with their live calls" } else { "" };
        let cancel = format!("muster replay {} --cancel", shell_quoted(&self.0.agent));
        note(format_args!("The inputs that have begun go on whenever the system runs{live}. `{cancel}` stops them."));
    }
}

async fn replay_all(
    globals: &Globals,
    connection: &mut Connection,
    options: &ReplayOptions,
    plan: ReplayPlan,
) -> Result<Replayed> {
    let client = connection.client.clone();
    if !client.check_fleet_for_replay(&options.candidate).await? {
        note(format_args!("`{}` has no live replica, so the replay waits for one.", options.candidate));
    }
    for run in client.superseded_runs(&plan).await? {
        client.cancel(&run, "cancelled: the replay has begun anew").await?;
    }
    let unfinished = Unfinished(options);
    let total = plan.report().total;
    let bar = progress_bar(globals.quiet, total, "inputs replayed").with_position((total - plan.left()) as u64);
    let noted_at = std::sync::Mutex::new(Instant::now());
    let show = |done: usize| {
        bar.set_position(done as u64);
        let mut noted_at = crate::sync::lock(&noted_at);
        if bar.is_hidden() && !globals.quiet && noted_at.elapsed() >= PROGRESS_INTERVAL {
            note(format_args!("{done} of {} replayed", counted(total, "input")));
            *noted_at = Instant::now();
        }
    };
    let replayed = tokio::select! {
        replayed = client.replay(options, plan, show) => replayed?,
        error = connection.wait_for_failure() => return Err(error),
    };
    if replayed.report.finished {
        std::mem::forget(unfinished);
    }
    Ok(replayed)
}

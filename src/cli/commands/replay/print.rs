//! What `muster replay` prints.

use clap::ValueEnum;
use serde_json::Value;

use crate::cli::globals::Globals;
use crate::cli::output::{counted, note, one_line, print_json, print_line, print_table};
use crate::client::replay::{Case, Figures, Finding, ReplayOptions, ReplayPlan, Replayed};
use crate::run::replay::CallChange;
use crate::text::suggest;

/// How many fields, cases and skipped inputs the tables name.
const SHOWN: usize = 10;

/// The number of inputs and their former cost. If nothing will run, that is the command's result.
pub(super) fn plan(globals: &Globals, plan: &ReplayPlan, options: &ReplayOptions, will_run: bool) {
    let report = plan.report();
    let usage = plan.former_usage;
    let cost = match (usage.if_any(), usage.cost) {
        (None, _) => "They used no model.".to_owned(),
        (Some(_), None) => format!("They used {} tokens, of models without prices.", usage.tokens()),
        (Some(_), Some(cost)) => format!("They used {} tokens, and cost {cost:.4}.", usage.tokens()),
    };
    let inputs = counted(plan.left(), "recorded input");
    let text = if plan.is_resumed {
        format!("Replay {} has {inputs} of {} left. {cost}", report.replay_id, report.total)
    } else {
        format!("{inputs} of `{}` since {}. {cost}", options.agent, report.since)
    };
    if !will_run && !globals.json {
        print_line(text);
    } else if !globals.quiet {
        note(text);
    }
    if let Some(earlier) = plan.superseded() {
        let id = &earlier.replay_id;
        note(format_args!(
            "Replay {id} had these options, and is unfinished. Without --resume, a new one replaces it."
        ));
    }
}

pub(super) fn results(globals: &Globals, replayed: &Replayed, options: &ReplayOptions) {
    let names = &replayed.argument_names;
    for unknown in options.ignored_arguments.iter().filter(|name| !names.contains(*name) && !options.resume) {
        let remedy = if names.is_empty() { "they have no arguments".to_owned() } else { suggest(unknown, names) };
        note(format_args!("warning: no recorded call has the argument `{unknown}`; {}", one_line(&remedy, 500)));
    }
    if globals.json {
        return print_json(replayed);
    }
    let Replayed { report, cases, skipped, waiting, .. } = replayed;
    let summary = &report.summary;
    let version = report.version.as_ref().map(|version| format!(" (version {version})")).unwrap_or_default();
    let compared = format!("{} of {}", summary.compared, counted(report.total, "input"));
    print_line(format_args!("Replay {}: {compared} compared for `{}`{version}\n", report.replay_id, report.candidate));

    let meaning = |finding: &Finding| Some(finding.to_possible_value()?.get_help()?.to_string().to_lowercase());
    let found = summary.findings.iter().filter(|(_, count)| **count > 0);
    let found =
        found.map(|(finding, count)| [finding.to_string(), count.to_string(), meaning(finding).unwrap_or_default()]);
    let same = ["same".to_owned(), summary.same.to_string(), "nothing differs".to_owned()];
    print_table(["FINDING", "CASES", "MEANS"], found.chain([same]));

    if !summary.fields.is_empty() {
        print_line("");
        let fields = summary.fields.iter().take(SHOWN);
        print_table(["CHANGED FIELD", "CASES"], fields.map(|field| [field.field.clone(), field.count.to_string()]));
    }
    print_line("");
    print_figures(&summary.before, &summary.after);
    if let Some(scores) = &summary.judge {
        let range =
            scores.mean.zip(scores.lowest).map(|(mean, lowest)| format!(": mean {mean:.2}, lowest {lowest:.2}"));
        let why = cases.iter().find_map(|case| case.judgement.as_ref()?.error.as_ref());
        let failed = why.map(|why| format!(". It gave no score for {}: {}", scores.failed, one_line(why, 300)));
        let scored = counted(scores.scored, "changed output");
        print_line(format_args!(
            "\nThe judge scored {scored}{}{}",
            range.unwrap_or_default(),
            failed.unwrap_or_default()
        ));
    }

    let differing = summary.compared - summary.same;
    if differing > 0 {
        print_line("");
        print_table(
            ["RECORDED RUN", "STEP", "FINDING", "DETAIL"],
            cases.iter().take(differing.min(SHOWN)).map(case_row),
        );
    }
    for input in skipped.iter().take(SHOWN) {
        note(format_args!("Skipped, in run {}: {}", input.run_id, one_line(&input.why, 300)));
    }
    if skipped.len() > SHOWN {
        note(format_args!("{} more were skipped.", skipped.len() - SHOWN));
    }
    for run in waiting.iter().take(SHOWN) {
        note(format_args!("A case waits for a person or a signal: see `muster runs show {run}`."));
    }
    if !globals.quiet {
        note("\nThe web page shows every case side by side, under Replays. --json lists them too.");
    }
}

fn print_figures(before: &Figures, after: &Figures) {
    let row = |name: &str, cell: fn(&Figures) -> Option<String>| {
        let cells = [cell(before), cell(after)];
        cells.iter().any(Option::is_some).then(|| {
            let [before, after] = cells.clone().map(|cell| cell.unwrap_or_else(|| "-".to_owned()));
            [name.to_owned(), before, after]
        })
    };
    let rows = [
        row("failures", |side| Some(side.failures.to_string())),
        row("latency p50", |side| side.p50_ms.map(|ms| format!("{ms} ms"))),
        row("latency p95", |side| side.p95_ms.map(|ms| format!("{ms} ms"))),
        row("tokens", |side| (side.tokens > 0).then(|| side.tokens.to_string())),
        row("cost", |side| side.cost.map(|cost| format!("{cost:.4}"))),
    ];
    print_table(["", "RECORDED", "REPLAYED"], rows.into_iter().flatten());
}

fn case_row(case: &Case) -> [String; 4] {
    let step = case.item.map_or_else(|| case.step.clone(), |item| format!("{}[{item}]", case.step));
    let worst = case.findings.first();
    let detail = worst.and_then(|finding| detail(case, *finding)).unwrap_or_default();
    [case.root_run_id.clone(), step, worst.map(ToString::to_string).unwrap_or_default(), one_line(&detail, 200)]
}

fn detail(case: &Case, finding: Finding) -> Option<String> {
    let shown =
        |value: &Option<Value>| value.as_ref().map_or("nothing".to_owned(), |value| one_line(&value.to_string(), 40));
    Some(match finding {
        Finding::Failed => case.after.error.as_ref()?.message.clone(),
        Finding::Fixed => format!("it had failed: {}", case.before.error.as_ref()?.message),
        Finding::Breaks => {
            case.breaks.first().map(|broken| format!("for `{}`, {}", broken.consumer, broken.message))?
        }
        Finding::Flips => {
            let flip = case.flips.first()?;
            format!("the `{}` of `{}`: {} -> {}", flip.key, flip.step, flip.before, flip.after)
        }
        Finding::Unrecorded | Finding::Calls => {
            let first = case.calls.first()?;
            let is_replaced = |other: &&CallChange| {
                other.change != first.change && other.call.kind == first.call.kind && other.call.name == first.call.name
            };
            let former =
                case.calls.iter().find(is_replaced).map(|former| format!(", in place of {}", former.call.input));
            let what = if first.change == "dropped" {
                "no longer"
            } else if former.is_some() {
                "new"
            } else {
                "one more"
            };
            let name = if first.call.name.is_empty() { &first.call.kind } else { &first.call.name };
            let approval = if first.call.kind == "approve" { "an approval of " } else { "" };
            format!("{what}: {approval}{name} {}{}", first.call.input, former.unwrap_or_default())
        }
        Finding::Changed => {
            let change = case.changes.first()?;
            format!("{}: {} -> {}", change.path, shown(&change.before), shown(&change.after))
        }
    })
}

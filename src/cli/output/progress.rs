//! Live progress for each step: lines that update in place on a terminal, and a plain log elsewhere.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::describe::{self, step_state};
use super::format::{one_line, status_style};
use super::print::note;
use crate::client::Update;
use crate::run::{Decision, Report, StepReport};

/// Above this many items, a step's decisions and its notes in the plain log are left out, as they would hide the rest.
const MANY_ITEMS: usize = 20;
/// How many of the handlers' operations get a line each. The rest are counted on one line, with the label that follows.
const SHOWN_OPERATIONS: usize = 20;
const MORE_OPERATIONS: &str = "(more operations)";
/// In the plain log, a step whose status has not changed is printed at most this often.
const REPEAT_INTERVAL: Duration = Duration::from_secs(2);

/// The progress display of one run. A command creates it when it starts to watch the run, and passes each update to
/// `show`. When it is dropped, its last lines stay on the screen.
pub(crate) struct Progress {
    run_id: String,
    quiet: bool,
    /// `None` if standard error is not a terminal, or with `quiet`.
    display: Option<MultiProgress>,
    lines: HashMap<String, StepLine>,
    shown_operations: usize,
    /// The operations that have no line of their own, and those of them that have ended.
    hidden: HashSet<String>,
    hidden_and_ended: HashSet<String>,
    /// The steps that have had a decision printed before their line, and still have no line.
    named_early: HashSet<String>,
    /// The sleeps and signals that were named last.
    suspended: Vec<String>,
}

struct StepLine {
    bar: ProgressBar,
    step: StepReport,
    printed_at: Instant,
}

impl Progress {
    pub fn new(run_id: &str, quiet: bool) -> Self {
        let display = Some(MultiProgress::new()).filter(|display| !quiet && !display.is_hidden());
        Self {
            run_id: run_id.to_owned(),
            quiet,
            display,
            lines: HashMap::new(),
            shown_operations: 0,
            hidden: HashSet::new(),
            hidden_and_ended: HashSet::new(),
            named_early: HashSet::new(),
            suspended: Vec::new(),
        }
    }

    pub fn show(&mut self, update: &Update) {
        match update {
            Update::Step(step) if step.parent.is_some() && !self.lines.contains_key(&step.id) => {
                self.add_operation(step)
            }
            Update::Step(step) => self.show_step(step),
            Update::Progress { step, .. } if self.hidden.contains(step) => {}
            Update::Progress { run_id, step, fraction, note: Some(text), .. } => {
                let percent = fraction.map(|fraction| format!("{:.0}% ", fraction * 100.0)).unwrap_or_default();
                match self.lines.get(step).filter(|_| *run_id == self.run_id) {
                    Some(line) if self.display.is_some() => {
                        line.bar.set_message(one_line(&format!("{} {percent}{text}", step_state(&line.step)), 200))
                    }
                    Some(line) if line.step.items.is_some_and(|items| items > MANY_ITEMS) => {}
                    _ if self.display.is_none() => self.print_message(&format!("{step}: {percent}{text}")),
                    _ => {}
                }
            }
            Update::Decision(decision) if self.is_worth_a_line(decision) => {
                self.print_message(&format!(
                    "{}{}",
                    describe::place(decision.step.as_deref(), decision.item),
                    decision.text
                ));
            }
            _ => {}
        }
    }

    /// A decision may come before the first update of its step, which would tell whether it is one of very many.
    fn is_worth_a_line(&mut self, decision: &Decision) -> bool {
        let Some(step) = &decision.step else { return true };
        if self.hidden.contains(step) || decision.item.is_some_and(|item| item >= MANY_ITEMS) {
            return false;
        }
        match self.lines.get(step) {
            Some(line) => line.step.items.is_none_or(|items| items <= MANY_ITEMS),
            None => {
                if self.named_early.len() < SHOWN_OPERATIONS {
                    self.named_early.insert(step.clone());
                }
                self.named_early.contains(step)
            }
        }
    }

    /// Whether the run may have something for [`Self::show_suspended`] to name.
    pub fn may_be_suspended(&self) -> bool {
        let statuses = || self.lines.values().map(|line| line.step.status);
        !self.quiet && (statuses().any(|status| status == "suspended") || statuses().all(|status| status == "pending"))
    }

    pub fn has_shown_suspended(&self) -> bool {
        !self.suspended.is_empty()
    }

    /// Says what the run sleeps or waits for, unless that has just been said.
    pub fn show_suspended(&mut self, report: &Report) {
        const SHOWN: usize = 5;
        let entries = report.suspended.iter().take(SHOWN);
        let mut texts: Vec<String> = entries.map(|entry| describe::suspended(entry, &self.run_id)).collect();
        if report.suspended.len() > SHOWN {
            texts.push("… and more; `muster runs show` has them all".to_owned());
        }
        for text in texts.iter().filter(|text| !self.suspended.contains(text)) {
            text.lines().for_each(|line| self.print_message(line));
        }
        self.suspended = texts;
    }

    /// Prints a line of text. On a terminal it appears above the lines of the steps.
    pub fn print_message(&self, text: &str) {
        match &self.display {
            _ if self.quiet => {}
            Some(display) => display.suspend(|| note(one_line(text, 400))),
            None => note(one_line(text, 400)),
        }
    }

    /// Gives an operation a line, or else counts it.
    fn add_operation(&mut self, step: &StepReport) {
        if self.shown_operations < SHOWN_OPERATIONS {
            self.shown_operations += 1;
            return self.show_step(step);
        }
        self.hidden.insert(step.id.clone());
        if matches!(step.status, "complete" | "partial" | "failed" | "skipped" | "cancelled") {
            self.hidden_and_ended.insert(step.id.clone());
        }
        self.show_count("running");
    }

    fn show_count(&mut self, status: &'static str) {
        let Some(any) = self.lines.values().next() else { return };
        self.show_step(&StepReport {
            id: MORE_OPERATIONS.to_owned(),
            status,
            items: Some(self.hidden.len()),
            items_done: Some(self.hidden_and_ended.len()),
            confidence: None,
            stalled: None,
            question: None,
            ..any.step.clone()
        });
    }

    fn show_step(&mut self, step: &StepReport) {
        self.named_early.remove(&step.id);
        let known = self.lines.get(&step.id);
        let is_due = known.is_none_or(|line| {
            (line.step.status, &line.step.stalled) != (step.status, &step.stalled)
                || line.printed_at.elapsed() > REPEAT_INTERVAL
        });
        if self.display.is_none() && is_due && step.status != "pending" {
            self.print_message(&format!("{}: {}", step.id, step_state(step)));
        }
        let bar = known.map(|line| line.bar.clone()).unwrap_or_else(|| match &self.display {
            Some(display) => display.add(ProgressBar::new_spinner()).with_prefix(one_line(&step.id, 60)),
            None => ProgressBar::hidden(),
        });
        let printed_at = known.filter(|_| !is_due).map_or_else(Instant::now, |line| line.printed_at);
        if self.display.is_some() {
            draw_step(&bar, step);
        }
        self.lines.insert(step.id.clone(), StepLine { bar, step: step.clone(), printed_at });
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if !self.hidden.is_empty() && self.hidden.len() == self.hidden_and_ended.len() {
            self.show_count("ended");
        }
        for line in self.lines.values() {
            line.bar.abandon();
        }
        if self.display.is_some() && !self.lines.is_empty() {
            note("");
        }
    }
}

/// Redraws the line of a step on the terminal.
fn draw_step(bar: &ProgressBar, step: &StepReport) {
    let is_busy = matches!(step.status, "queued" | "running");
    let style = status_style(step.status).for_stderr();
    let mark = match step.status {
        _ if is_busy => "{spinner:.cyan}",
        "complete" => "✓",
        "failed" | "cancelled" => "✗",
        "partial" | "waiting" => "!",
        _ => "·",
    };
    let template = format!("{} {{prefix:<12.bold}} {{wide_msg}}", style.apply_to(mark));
    bar.set_style(ProgressStyle::with_template(&template).unwrap_or_else(|_| ProgressStyle::default_spinner()));
    bar.set_message(one_line(&step_state(step), 200));
    if is_busy { bar.enable_steady_tick(Duration::from_millis(100)) } else { bar.disable_steady_tick() }
}

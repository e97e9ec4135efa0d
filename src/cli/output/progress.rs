//! Live progress for each step: lines that update in place on a terminal, and a plain log elsewhere.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::describe::{self, step_state};
use super::format::{one_line, status_style};
use super::print::note;
use crate::client::Update;
use crate::run::StepReport;

/// Above this many items, a step's decisions and its notes in the plain log are left out, as they would hide the rest.
const MANY_ITEMS: usize = 20;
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
}

struct StepLine {
    bar: ProgressBar,
    step: StepReport,
    printed_at: Instant,
}

impl Progress {
    pub fn new(run_id: &str, quiet: bool) -> Self {
        let display = Some(MultiProgress::new()).filter(|display| !quiet && !display.is_hidden());
        Self { run_id: run_id.to_owned(), quiet, display, lines: HashMap::new() }
    }

    pub fn show(&mut self, update: &Update) {
        match update {
            Update::Step(step) => self.show_step(step),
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
            Update::Decision(decision) => {
                let has_many_items = decision
                    .step
                    .as_ref()
                    .and_then(|step| self.lines.get(step)?.step.items)
                    .is_some_and(|items| items > MANY_ITEMS);
                if !has_many_items {
                    self.print_message(&format!(
                        "{}{}",
                        describe::place(decision.step.as_deref(), decision.item),
                        decision.text
                    ));
                }
            }
            _ => {}
        }
    }

    /// Prints a line of text. On a terminal it appears above the lines of the steps.
    pub fn print_message(&self, text: &str) {
        match &self.display {
            _ if self.quiet => {}
            Some(display) => display.suspend(|| note(one_line(text, 400))),
            None => note(one_line(text, 400)),
        }
    }

    fn show_step(&mut self, step: &StepReport) {
        let known = self.lines.get(&step.id);
        let is_due = known.is_none_or(|line| {
            (line.step.status, &line.step.stalled) != (step.status, &step.stalled)
                || line.printed_at.elapsed() > REPEAT_INTERVAL
        });
        if self.display.is_none() && is_due && step.status != "pending" {
            self.print_message(&format!("{}: {}", step.id, step_state(step)));
        }
        let bar = known.map(|line| line.bar.clone()).unwrap_or_else(|| match &self.display {
            Some(display) => display.add(ProgressBar::new_spinner()).with_prefix(step.id.clone()),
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

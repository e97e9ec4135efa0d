//! Live progress for each step: lines that update in place on a terminal, and a plain log elsewhere.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::describe;
use super::{note, one_line, status_style};
use crate::client::Update;
use crate::run::StepReport;

pub(super) struct Progress {
    run_id: String,
    quiet: bool,
    /// Absent where standard error is no terminal.
    display: Option<MultiProgress>,
    lines: HashMap<String, Line>,
}

struct Line {
    bar: ProgressBar,
    step: StepReport,
    printed: Instant,
}

impl Progress {
    pub fn new(run_id: &str, quiet: bool) -> Self {
        let display = Some(MultiProgress::new()).filter(|display| !quiet && !display.is_hidden());
        Self { run_id: run_id.to_owned(), quiet, display, lines: HashMap::new() }
    }

    pub fn show(&mut self, update: &Update) {
        match update {
            Update::Step(step) => self.step(step),
            Update::Progress { run_id, step, fraction, note: Some(text), .. } => {
                let percent = fraction.map(|fraction| format!("{:.0}% ", fraction * 100.0)).unwrap_or_default();
                match self.lines.get(step).filter(|_| *run_id == self.run_id) {
                    Some(line) if self.display.is_some() => {
                        line.bar.set_message(one_line(&format!("{} {percent}{text}", state(&line.step)), 200))
                    }
                    // The notes of ten thousand items would bury everything else.
                    Some(line) if line.step.items.is_some_and(|items| items > 20) => {}
                    _ if self.display.is_none() => self.say(&format!("{step}: {percent}{text}")),
                    _ => {}
                }
            }
            Update::Decision(decision) => {
                let crowded = decision
                    .step
                    .as_ref()
                    .and_then(|step| self.lines.get(step)?.step.items)
                    .is_some_and(|items| items > 20);
                if !crowded {
                    self.say(&format!("{}{}", describe::place(decision.step.as_deref(), decision.item), decision.text));
                }
            }
            _ => {}
        }
    }

    pub fn say(&self, text: &str) {
        match &self.display {
            _ if self.quiet => {}
            Some(display) => display.suspend(|| note(one_line(text, 400))),
            None => note(one_line(text, 400)),
        }
    }

    fn step(&mut self, step: &StepReport) {
        let known = self.lines.get(&step.id);
        let is_news = known.is_none_or(|line| {
            (line.step.status, &line.step.stalled) != (step.status, &step.stalled)
                || line.printed.elapsed() > Duration::from_secs(2)
        });
        if self.display.is_none() && is_news && step.status != "pending" {
            self.say(&format!("{}: {}", step.id, state(step)));
        }
        let bar = known.map(|line| line.bar.clone()).unwrap_or_else(|| match &self.display {
            Some(display) => display.add(ProgressBar::new_spinner()).with_prefix(step.id.clone()),
            None => ProgressBar::hidden(),
        });
        let printed = known.filter(|_| !is_news).map_or_else(Instant::now, |line| line.printed);
        if self.display.is_some() {
            let (busy, style) = (matches!(step.status, "queued" | "running"), status_style(step.status).for_stderr());
            let mark = match step.status {
                _ if busy => "{spinner:.cyan}",
                "complete" => "✓",
                "failed" | "cancelled" => "✗",
                "partial" | "waiting" => "!",
                _ => "·",
            };
            let template = format!("{} {{prefix:<12.bold}} {{wide_msg}}", style.apply_to(mark));
            bar.set_style(ProgressStyle::with_template(&template).unwrap_or_else(|_| ProgressStyle::default_spinner()));
            bar.set_message(one_line(&state(step), 200));
            if busy { bar.enable_steady_tick(Duration::from_millis(100)) } else { bar.disable_steady_tick() }
        }
        self.lines.insert(step.id.clone(), Line { bar, step: step.clone(), printed });
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.lines.values().for_each(|line| line.bar.abandon());
        if self.display.is_some() && !self.lines.is_empty() {
            note("");
        }
    }
}

pub(crate) fn state(step: &StepReport) -> String {
    let items = step.items.zip(step.items_done).map(|(all, done)| format!(", {done} of {all} items"));
    let confidence = step.confidence.map(|confidence| format!(", confidence {confidence:.2}"));
    let stalled = step.stalled.as_ref().map(|why| format!(", waiting because {why}"));
    [Some(step.status.to_owned()), items, confidence, stalled].into_iter().flatten().collect()
}

//! The merged output of the supervisor and its children.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use console::{Color, Style};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::state_dir::StateDir;
use crate::error::Error;
use crate::text::printable;

const MAX_FILE_BYTES: u64 = 1 << 20;
const QUEUED_LINES: usize = 1024;
/// How many lines of other programs are kept during a dialogue.
const HELD_LINES: usize = 1000;
const SUPERVISOR_LABEL: &str = "muster";
/// Moves to the start of the terminal's line, and clears it.
const ERASE_LINE: &str = "\r\x1b[K";
const LABEL_WIDTH: usize = 12;
const COLORS: [Color; 5] = [Color::Cyan, Color::Green, Color::Yellow, Color::Magenta, Color::Blue];

/// Tells the user something on standard error. Unlike `eprintln!`, it survives a closed pipe.
pub(super) fn print_notice(text: &str) {
    let _ = io::stderr().write_all(format!("muster: {text}\n").as_bytes());
}

enum Entry {
    Line { label: String, text: String, _permit: Option<OwnedSemaphorePermit> },
    BeginDialogue { label: String },
    Say(String),
    Answered,
    EndDialogue,
    Flush(oneshot::Sender<()>),
}

/// A person's exchange with one program's debugger, during which the lines of other programs are held back.
#[derive(Default)]
struct Dialogue {
    label: String,
    /// What the debugger has written since the last line end.
    prompt: String,
    held: VecDeque<String>,
    dropped: usize,
}

/// Turns entries into the text to write.
struct Layout {
    format_line: fn(&str, &str) -> String,
    dialogue: Option<Dialogue>,
}

impl Layout {
    fn render(&mut self, entry: &Entry) -> String {
        match (entry, &mut self.dialogue) {
            (Entry::Line { label, text, .. }, None) => return (self.format_line)(label, text),
            (Entry::Line { label, text, .. }, Some(dialogue)) => {
                let line = (self.format_line)(label, text);
                if *label == dialogue.label || label == SUPERVISOR_LABEL {
                    return format!("{ERASE_LINE}{line}{}", dialogue.prompt);
                }
                dialogue.held.push_back(line);
                if dialogue.held.len() > HELD_LINES {
                    dialogue.held.pop_front();
                    dialogue.dropped += 1;
                }
            }
            (Entry::BeginDialogue { label }, dialogue) => {
                *dialogue = Some(Dialogue { label: label.clone(), ..Dialogue::default() });
            }
            (Entry::Say(text), Some(dialogue)) => {
                match text.rsplit_once('\n') {
                    Some((_, last)) => last.clone_into(&mut dialogue.prompt),
                    None => dialogue.prompt += text,
                }
                return text.clone();
            }
            (Entry::Answered, Some(dialogue)) => dialogue.prompt.clear(),
            (Entry::EndDialogue | Entry::Flush(_), dialogue) => {
                let Dialogue { prompt, held, dropped, .. } = dialogue.take().unwrap_or_default();
                let mut text = if prompt.is_empty() { String::new() } else { "\n".to_owned() };
                if dropped > 0 {
                    text += &(self.format_line)(SUPERVISOR_LABEL, &format!("{dropped} earlier lines are left out"));
                }
                text.extend(held);
                return text;
            }
            (Entry::Say(_) | Entry::Answered, None) => {}
        }
        String::new()
    }
}

/// A handle to the merged output, which goes to standard error under `muster dev`, and to `local.log` otherwise. The
/// supervisor creates it as it starts, and flushes it last.
///
/// A thread does the writing. So a stalled terminal holds up children that print a lot, but never the supervisor.
#[derive(Clone)]
pub(super) struct MergedOutput {
    entries: mpsc::UnboundedSender<Entry>,
    /// Limits how many lines of children may be queued. The supervisor's notes need no permit, so a flood of lines does
    /// not block them.
    permits: Arc<Semaphore>,
}

impl MergedOutput {
    pub(super) fn to_stderr() -> Self {
        let format_line = |label: &str, text: &str| {
            let color = COLORS[label.bytes().map(usize::from).sum::<usize>() % COLORS.len()];
            let prefix = Style::new().for_stderr().fg(color).apply_to(format!("{label:<LABEL_WIDTH$} |"));
            format!("{prefix} {text}\n")
        };
        Self::start(format_line, |text| io::stderr().write_all(text.as_bytes()))
    }

    pub(super) fn to_file(state: &StateDir) -> Result<Self, Error> {
        let mut file = state.open_log()?;
        let path = state.log_path();
        let format_line = |label: &str, text: &str| format!("{label:<LABEL_WIDTH$} | {text}\n");
        Ok(Self::start(format_line, move |text| append(&mut file, &path, text)))
    }

    fn start(
        format_line: fn(&str, &str) -> String,
        mut write: impl FnMut(&str) -> io::Result<()> + Send + 'static,
    ) -> Self {
        let (sender, mut entries) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            let mut layout = Layout { format_line, dialogue: None };
            while let Some(entry) = entries.blocking_recv() {
                // A log that cannot be written is no reason to stop the system.
                let _ = write(&layout.render(&entry));
                if let Entry::Flush(done) = entry {
                    drop(done);
                }
            }
        });
        Self { entries: sender, permits: Arc::new(Semaphore::new(QUEUED_LINES)) }
    }

    /// Queues a child's line, whose control characters the caller has escaped.
    pub(super) async fn line(&self, label: &str, text: String) {
        let permit = self.permits.clone().acquire_owned().await.ok();
        let _ = self.entries.send(Entry::Line { label: label.into(), text, _permit: permit });
    }

    /// Queues a message from the supervisor itself.
    pub(super) fn note(&self, text: impl AsRef<str>) {
        for line in text.as_ref().lines() {
            let _ =
                self.entries.send(Entry::Line { label: SUPERVISOR_LABEL.into(), text: printable(line), _permit: None });
        }
    }

    /// Until `end_dialogue`, shows only the supervisor's notes, the lines of this program, and what is given to `say`.
    pub(super) fn begin_dialogue(&self, label: &str) {
        let _ = self.entries.send(Entry::BeginDialogue { label: label.into() });
    }

    /// Queues text with no label and no line end. The caller has escaped its control characters.
    pub(super) fn say(&self, text: String) {
        let _ = self.entries.send(Entry::Say(text));
    }

    /// Notes that the person has ended the prompt's line.
    pub(super) fn answered(&self) {
        let _ = self.entries.send(Entry::Answered);
    }

    pub(super) fn end_dialogue(&self) {
        let _ = self.entries.send(Entry::EndDialogue);
    }

    pub(super) async fn flush(&self) {
        let (done, written) = oneshot::channel();
        if self.entries.send(Entry::Flush(done)).is_ok() {
            let _ = tokio::time::timeout(Duration::from_secs(1), written).await;
        }
    }
}

fn append(file: &mut File, path: &Path, line: &str) -> io::Result<()> {
    if file.metadata()?.len() >= MAX_FILE_BYTES {
        // The full file is copied and not renamed, because it is also this process's standard error.
        let _ = fs::copy(path, path.with_extension("log.1"));
        file.set_len(0)?;
    }
    file.write_all(line.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dialogue_holds_back_the_newest_lines_of_others_and_keeps_its_prompt_last() {
        let mut layout = Layout { format_line: |label, text| format!("{label}: {text}\n"), dialogue: None };
        let line =
            |label: &str, text: usize| Entry::Line { label: label.into(), text: text.to_string(), _permit: None };
        layout.render(&Entry::BeginDialogue { label: "own".into() });
        layout.render(&Entry::Say("-> x = 1\n(Pdb) ".into()));
        for number in 0..HELD_LINES + 2 {
            assert_eq!(layout.render(&line("other", number)), "");
        }
        assert_eq!(layout.render(&line("own", 1)), "\r\x1b[Kown: 1\n(Pdb) ");
        layout.render(&Entry::Answered);
        let held = layout.render(&Entry::EndDialogue);
        assert!(held.starts_with("muster: 2 earlier lines are left out\nother: 2\n") && held.ends_with(": 1001\n"));
        assert_eq!(layout.render(&line("other", 1)), "other: 1\n");
    }

    #[test]
    fn the_file_is_bounded_and_keeps_the_newest_lines() {
        let root = tempfile::tempdir().unwrap();
        let state = StateDir::create(root.path()).unwrap();
        let (mut file, path) = (state.open_log().unwrap(), state.log_path());
        for number in 0..3000 {
            append(&mut file, &path, &format!("{number:>1023}\n")).unwrap();
        }
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.len() as u64 <= MAX_FILE_BYTES && text.ends_with(" 2999\n"));
        assert_eq!(fs::metadata(state.path.join("local.log.1")).unwrap().len(), MAX_FILE_BYTES);
    }
}

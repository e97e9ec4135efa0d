//! The merged output of the supervisor and its children.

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
const LABEL_WIDTH: usize = 12;
const COLORS: [Color; 5] = [Color::Cyan, Color::Green, Color::Yellow, Color::Magenta, Color::Blue];

/// Tells the user something on standard error. Unlike `eprintln!`, it survives a closed pipe.
pub(super) fn print_notice(text: &str) {
    let _ = io::stderr().write_all(format!("muster: {text}\n").as_bytes());
}

enum Entry {
    Line { label: String, text: String, _permit: Option<OwnedSemaphorePermit> },
    Flush(oneshot::Sender<()>),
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
        Self::start(|label, text| {
            let color = COLORS[label.bytes().map(usize::from).sum::<usize>() % COLORS.len()];
            let prefix = Style::new().for_stderr().fg(color).apply_to(format!("{label:<LABEL_WIDTH$} |"));
            io::stderr().write_all(format!("{prefix} {text}\n").as_bytes())
        })
    }

    pub(super) fn to_file(state: &StateDir) -> Result<Self, Error> {
        let mut file = state.open_log()?;
        let path = state.log_path();
        Ok(Self::start(move |label, text| append(&mut file, &path, &format!("{label:<LABEL_WIDTH$} | {text}\n"))))
    }

    fn start(mut write: impl FnMut(&str, &str) -> io::Result<()> + Send + 'static) -> Self {
        let (sender, mut entries) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            while let Some(entry) = entries.blocking_recv() {
                match entry {
                    // A log that cannot be written is no reason to stop the system.
                    Entry::Line { label, text, .. } => drop(write(&label, &text)),
                    Entry::Flush(done) => drop(done),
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
            let _ = self.entries.send(Entry::Line { label: "muster".into(), text: printable(line), _permit: None });
        }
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

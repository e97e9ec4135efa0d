//! Collects the end of what a job prints, and its traceback. No I/O.

use std::collections::VecDeque;

use crate::bus::StartLog;
use crate::protocol::{Outcome, Status, Timestamp};
use crate::text::Secrets;

/// What is stored of one start's output, and of its traceback.
const MAX_LINES: usize = 200;
const MAX_BYTES: usize = 16 * 1024;
/// More is collected than is stored, so that a secret at the edge is still whole when secrets are taken out.
const MAX_COLLECTED_BYTES: usize = 2 * MAX_BYTES;

/// The logs of a job. It allocates nothing while the job is silent.
#[derive(Default)]
pub(crate) struct JobLog {
    /// The starts that ended with the death of their worker, and when they did.
    died: Vec<(Timestamp, Collected)>,
    current: Collected,
}

#[derive(Default)]
struct Collected {
    /// The end of the output as a terminal would show it, so a line that a carriage return redraws counts once.
    printed: VecDeque<u8>,
    truncated: bool,
    /// Set after a carriage return. Anything but a line feed then replaces the current line.
    is_redrawn: bool,
    traceback: Option<String>,
}

impl JobLog {
    /// Takes the next bytes of the output, however they are cut.
    pub fn print(&mut self, bytes: &[u8]) {
        let Collected { printed, truncated, is_redrawn, .. } = &mut self.current;
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let text = piece.strip_suffix(b"\r").unwrap_or(piece);
            if *is_redrawn && !matches!(text, b"" | b"\n") {
                printed.truncate(printed.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
            }
            *is_redrawn = piece.ends_with(b"\r");
            printed.extend(&text[text.len().saturating_sub(MAX_COLLECTED_BYTES + 1)..]);
            let excess = printed.len().saturating_sub(MAX_COLLECTED_BYTES);
            printed.drain(..excess);
            *truncated |= excess > 0;
        }
    }

    pub fn set_traceback(&mut self, traceback: String) {
        self.current.traceback = Some(traceback);
    }

    /// Ends the current start, after which the job is started again.
    pub fn worker_died(&mut self) {
        self.died.push((Timestamp::now(), std::mem::take(&mut self.current)));
    }

    /// The log of each start that has something to keep. `outcome` is `None` if the job was stopped, and `common` gives
    /// the fields that all starts share.
    pub fn finish(self, outcome: Option<&Outcome>, secrets: &Secrets, common: impl Fn() -> StartLog) -> Vec<StartLog> {
        let Self { died, mut current } = self;
        let ended = match outcome {
            None => "stopped",
            Some(outcome) if outcome.suspension.is_some() => "suspended",
            Some(outcome) => match outcome.status {
                Status::Complete => "complete",
                Status::Partial => "partial",
                Status::Failed => "failed",
            },
        };
        // A handler that was told to stop has not failed, whatever it has raised.
        current.traceback.take_if(|_| ended != "failed");
        let into_log = |collected: Collected, ended: &str, ended_at: Timestamp| {
            collected.into_log(secrets, || StartLog { ended_at, ended: ended.to_owned(), ..common() })
        };
        let died = died.into_iter().filter_map(|(at, collected)| into_log(collected, "worker_died", at));
        died.chain(into_log(current, ended, Timestamp::now())).collect()
    }
}

impl Collected {
    /// Returns `None` if there is nothing to keep. `start` has the fields that say which start this is.
    fn into_log(mut self, secrets: &Secrets, start: impl FnOnce() -> StartLog) -> Option<StartLog> {
        let all = String::from_utf8_lossy(self.printed.make_contiguous());
        if all.trim().is_empty() && self.traceback.is_none() {
            return None;
        }
        let all = secrets.redact(all.trim_end());
        let printed = last_lines(&all);
        Some(StartLog {
            truncated: self.truncated || printed.len() < all.len(),
            printed: printed.to_owned(),
            traceback: self.traceback.map(|traceback| without_middle(secrets.redact(traceback.trim_end()))),
            ..start()
        })
    }
}

/// As many whole lines as the limits allow, or else the end of the last line.
fn last_lines(text: &str) -> &str {
    let mut lines = last_bytes(text, MAX_BYTES);
    if lines.len() < text.len() {
        lines = lines.split_once('\n').map_or(lines, |(_, whole)| whole);
    }
    lines.rmatch_indices('\n').nth(MAX_LINES - 1).map_or(lines, |(end, _)| &lines[end + 1..])
}

fn last_bytes(text: &str, limit: usize) -> &str {
    let start = (text.len().saturating_sub(limit)..text.len()).find(|at| text.is_char_boundary(*at));
    &text[start.unwrap_or(text.len())..]
}

/// Some languages name the error before the frames, and others after them.
fn without_middle(text: String) -> String {
    if text.len() <= MAX_BYTES {
        return text;
    }
    let head = text.len() - last_bytes(&text, text.len() - MAX_BYTES / 2).len();
    format!("{}\n…\n{}", &text[..head], last_bytes(&text, MAX_BYTES / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "sk-0123456789abcdef";

    /// Also checks that the result is the same however the output is cut.
    fn stored(output: &str) -> Option<StartLog> {
        let mut secrets = Secrets::default();
        secrets.add(SECRET);
        let [whole, in_pieces] = [output.len(), 7].map(|size| {
            let mut log = JobLog::default();
            output.as_bytes().chunks(size).for_each(|chunk| log.print(chunk));
            log.current.into_log(&secrets, StartLog::default)
        });
        assert_eq!(whole, in_pieces);
        whole
    }

    #[test]
    fn output_is_kept_as_a_terminal_shows_it() {
        let log = stored("a\r\n\n  b\n1%\r2%\r\r100%\r\nend").unwrap();
        assert_eq!((log.printed.as_str(), log.truncated), ("a\n\n  b\n100%\nend", false));
        assert_eq!(stored(" \n\n"), None);
    }

    #[test]
    fn only_the_end_of_much_output_is_kept() {
        let log = stored(&(1..=1000).map(|number| format!("{number}\n")).collect::<String>()).unwrap();
        assert_eq!((log.printed.lines().next(), log.printed.lines().count(), log.truncated), (Some("801"), 200, true));
        let log = stored(&format!("{}end\n", "é".repeat(100_000))).unwrap();
        assert!(log.printed.starts_with('é') && log.printed.ends_with("éend") && log.printed.len() <= MAX_BYTES);
        let traceback = without_middle(format!("first{}last", "€".repeat(100_000)));
        assert!(traceback.starts_with("first€") && traceback.ends_with("€last") && traceback.len() < MAX_BYTES + 10);
    }

    #[test]
    fn no_part_of_a_secret_is_left_at_the_edge() {
        for limit in [MAX_BYTES, MAX_COLLECTED_BYTES] {
            for kept in 1..SECRET.len() {
                let log = stored(&format!("{SECRET}{}", ".".repeat(limit - kept))).unwrap();
                assert!(!log.printed.contains("f."), "{kept} bytes of it before {limit}");
            }
        }
    }
}

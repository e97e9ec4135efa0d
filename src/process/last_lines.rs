//! The last lines of a process's output, which usually say why it failed.

use std::collections::VecDeque;
use std::fmt;

/// This leaves room for other text in the message of a task's error.
const MAX_BYTES: usize = 3000;
const MAX_LINES: usize = 24;
/// A long line keeps this many bytes of each of its ends.
const LINE_END_BYTES: usize = 200;
/// A stack trace keeps this many lines at each of its ends.
const TRACE_END_LINES: usize = 3;
const GAP: &str = "…";

/// The end of an output as a terminal would show it, so a line that a carriage return redraws counts once. The middle
/// of a long line is left out, and so is that of a long run of indented lines, since many languages put the error
/// before its stack trace.
#[derive(Default)]
pub(crate) struct LastLines {
    lines: VecDeque<String>,
    /// The line that is being written.
    current: Vec<u8>,
    /// Set after a carriage return. Anything but a line feed then replaces the current line.
    is_redrawn: bool,
}

impl LastLines {
    /// Takes the next bytes of the output, however they are cut.
    pub fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let text = piece.strip_suffix(b"\n").or(piece.strip_suffix(b"\r")).unwrap_or(piece);
            if !text.is_empty() && std::mem::take(&mut self.is_redrawn) {
                self.current.clear();
            }
            self.current.extend_from_slice(text);
            if self.current.len() > 2 * LINE_END_BYTES + GAP.len() {
                self.current.splice(LINE_END_BYTES..self.current.len() - LINE_END_BYTES, GAP.bytes());
            }
            match piece.last() {
                Some(b'\n') => self.end_line(),
                Some(b'\r') => self.is_redrawn = true,
                _ => {}
            }
        }
    }

    fn end_line(&mut self) {
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.current)).trim_end().to_owned();
        if line.is_empty() {
            return;
        }
        self.lines.push_back(line);
        let indented = self.lines.iter().rev().take_while(|line| line.starts_with([' ', '\t'])).count();
        if indented > 2 * TRACE_END_LINES + 1 {
            let gap = self.lines.len() - indented + TRACE_END_LINES;
            self.lines.remove(gap);
            self.lines[gap] = format!("    {GAP}");
        }
        while self.lines.len() > MAX_LINES || self.lines.iter().map(String::len).sum::<usize>() > MAX_BYTES {
            self.lines.pop_front();
        }
    }
}

/// The lines, with no line feed after the last.
impl fmt::Display for LastLines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let current = String::from_utf8_lossy(&self.current);
        let lines: Vec<&str> = self.lines.iter().map(String::as_str).chain([current.trim_end()]).collect();
        f.write_str(lines.join("\n").trim_end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Also checks that the result is the same however the output is cut.
    fn last(output: &str) -> String {
        let [whole, in_pieces] = [output.len(), 7].map(|size| {
            let mut last = LastLines::default();
            output.as_bytes().chunks(size).for_each(|chunk| last.push(chunk));
            last.to_string()
        });
        assert_eq!(whole, in_pieces);
        whole
    }

    #[test]
    fn a_line_that_is_redrawn_counts_once() {
        let redraws: String = (0..=100).map(|percent| format!("\r{percent}% {}", "#".repeat(70))).collect();
        assert_eq!(last(&format!("start\r\n{redraws}\rno space left")), "start\nno space left");
        assert_eq!(last("1%\r2%\r\r\n\nno space left\n"), "2%\nno space left");
    }

    #[test]
    fn an_error_survives_its_stack_trace_and_its_own_length() {
        let trace: String = (1..=200).map(|frame| format!("    at f{frame}\n")).collect();
        let said = last(&format!("{}TypeError: x\n{trace}Node.js v22\n", "noise\n".repeat(100)));
        let end =
            "TypeError: x\n    at f1\n    at f2\n    at f3\n    …\n    at f198\n    at f199\n    at f200\nNode.js v22";
        assert!(said.ends_with(end), "{said}");

        let said = last(&format!("ValueError: {} is no date\n", "9".repeat(100_000)).repeat(50));
        assert!(said.starts_with("ValueError: 9") && said.ends_with("9 is no date") && said.len() <= MAX_BYTES + 50);
    }
}

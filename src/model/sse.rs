//! Server-sent events, from bytes that arrive in pieces of any size.

/// Yields only the data of each event, since both providers repeat the event's name there.
#[derive(Default)]
pub(super) struct Events {
    line: Vec<u8>,
    data: String,
    after_return: bool,
}

impl Events {
    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut events = Vec::new();
        for &byte in bytes {
            match byte {
                b'\n' if self.after_return => {}
                b'\n' | b'\r' => events.extend(self.end_line()),
                _ => self.line.push(byte),
            }
            self.after_return = byte == b'\r';
        }
        events
    }

    /// The last event, from a server that leaves out the blank line after it. It may be incomplete.
    pub fn finish(&mut self) -> Option<String> {
        self.end_line().or_else(|| self.end_line())
    }

    fn end_line(&mut self) -> Option<String> {
        let bytes = std::mem::take(&mut self.line);
        if bytes.is_empty() {
            let data = std::mem::take(&mut self.data);
            return Some(data.trim().to_owned()).filter(|data| !data.is_empty());
        }
        let line = String::from_utf8_lossy(&bytes);
        match line.trim_start_matches('\u{feff}').split_once(':') {
            Some(("data", data)) => self.data.extend([data, "\n"]),
            // Older versions of llama.cpp report a failure in a field of its own.
            Some(("error", error)) => self.data = format!(r#"{{"error":{error}}}"#),
            _ => {}
        }
        None
    }
}

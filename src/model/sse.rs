//! Server-sent events, from bytes that arrive in pieces of any size.

#[derive(Default, PartialEq)]
pub(super) struct Event {
    pub name: String,
    /// Empty for an event that only marks a place in the stream.
    pub data: String,
    pub id: Option<String>,
    /// How many milliseconds to wait before resuming the stream.
    pub retry: Option<u64>,
}

#[derive(Default)]
pub(super) struct EventParser {
    line: Vec<u8>,
    event: Event,
    /// Whether the last byte was a carriage return, in which case a line feed ends no further line.
    after_return: bool,
}

impl EventParser {
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Event> {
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
    pub fn finish(&mut self) -> Option<Event> {
        // The first call ends an unfinished line, and the second acts as the missing blank line.
        self.end_line().or_else(|| self.end_line())
    }

    pub fn unfinished_bytes(&self) -> usize {
        self.line.len() + self.event.data.len()
    }

    fn end_line(&mut self) -> Option<Event> {
        let bytes = std::mem::take(&mut self.line);
        if bytes.is_empty() {
            let event = std::mem::take(&mut self.event);
            return Some(Event { data: event.data.trim().to_owned(), ..event })
                .filter(|event| *event != Event::default());
        }
        let line = String::from_utf8_lossy(&bytes);
        match line.trim_start_matches('\u{feff}').split_once(':') {
            Some(("data", data)) => self.event.data.extend([data, "\n"]),
            Some(("event", name)) => name.trim().clone_into(&mut self.event.name),
            Some(("id", id)) => self.event.id = Some(id.trim().to_owned()),
            Some(("retry", wait)) => self.event.retry = wait.trim().parse().ok(),
            // Older versions of llama.cpp report a failure in a field of its own.
            Some(("error", error)) => self.event.data = format!(r#"{{"error":{error}}}"#),
            _ => {}
        }
        None
    }
}

//! Counting the waits that are under way.

use tokio::sync::watch;

/// Adds one to a count of waits for as long as it lives. While a task's count is not 0, its timeout stands still.
pub(crate) struct Pause<'a>(&'a watch::Sender<u32>);

impl<'a> Pause<'a> {
    pub fn new(waiting: &'a watch::Sender<u32>) -> Self {
        waiting.send_modify(|count| *count += 1);
        Self(waiting)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

//! A guard that marks work as blocked for as long as it lives. The mark pauses a task's timeout, or shows that some
//! work is waiting for memory.

use tokio::sync::watch;

/// Adds one to a count of waits until it is dropped.
///
/// A task's timeout is paused while the task's count is not 0. The memory budget uses such a count to tell whether any
/// work waits for memory.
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

//! Makes the lines of a batch submit their runs in the order of the file.

use tokio::sync::oneshot;

use crate::error::{Error, Result};

/// Hands out one turn for each line, in order.
pub(super) struct Turns {
    is_ordered: bool,
    last: Option<oneshot::Receiver<()>>,
}

/// A line's place in the order. If it is dropped without being passed on, no later line gets its turn.
#[derive(Default)]
pub(super) struct Turn {
    previous: Option<oneshot::Receiver<()>>,
    next: Option<oneshot::Sender<()>>,
}

impl Turns {
    /// Unless `is_ordered`, no line waits for another.
    pub fn new(is_ordered: bool) -> Self {
        Self { is_ordered, last: None }
    }

    pub fn take(&mut self) -> Turn {
        if !self.is_ordered {
            return Turn::default();
        }
        let (next, passed) = oneshot::channel();
        Turn { previous: self.last.replace(passed), next: Some(next) }
    }
}

impl Turn {
    pub async fn wait(&mut self) -> Result<()> {
        match self.previous.take() {
            Some(previous) => previous.await.map_err(|_| Error::system("an earlier line could not be submitted")),
            None => Ok(()),
        }
    }

    /// Lets the next line go. A second call does nothing.
    pub fn pass_on(&mut self) {
        if let Some(next) = self.next.take() {
            let _ = next.send(());
        }
    }
}

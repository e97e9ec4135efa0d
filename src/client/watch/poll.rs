//! When a watch that gets no notification reads its run's log.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// The pause doubles while nothing happens, so that the watches of a backlog do not slow the broker further.
pub(super) struct Poll {
    pause: Duration,
    /// When the pause ends, once a wait has begun.
    ends_at: Option<Instant>,
}

impl Poll {
    pub fn new() -> Self {
        Self { pause: FIRST_PAUSE, ends_at: None }
    }

    /// Waits until the next read is due. A wait that is cancelled still counts towards the pause.
    pub async fn wait(&mut self) {
        tokio::time::sleep_until(*self.ends_at.get_or_insert_with(|| Instant::now() + self.pause)).await;
        *self = Self { pause: LONGEST_PAUSE.min(self.pause * 2), ends_at: None };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_pause_doubles_up_to_a_limit() {
        let mut poll = Poll::new();
        let mut seconds = Vec::new();
        for _ in 0..5 {
            seconds.push(poll.pause.as_secs());
            poll.ends_at = Some(Instant::now());
            poll.wait().await;
        }
        assert_eq!(seconds, [1, 2, 4, 8, 8]);
    }

    #[tokio::test]
    async fn a_wait_that_is_cancelled_again_and_again_still_ends() {
        let mut poll = Poll::new();
        for _ in 0..100 {
            if tokio::time::timeout(FIRST_PAUSE / 10, poll.wait()).await.is_ok() {
                return;
            }
        }
        panic!("each wait has begun the pause afresh");
    }
}

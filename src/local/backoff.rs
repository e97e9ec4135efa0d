//! The delay before a process that has died is restarted.

use std::time::Duration;

use tokio::time::Instant;

/// The delay doubles while a process keeps dying soon after its start, and is reset once the process has run for a
/// while.
pub(super) struct Backoff {
    next: Duration,
    last_start: Instant,
}

impl Backoff {
    const SHORTEST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(5);
    const HEALTHY_AFTER: Duration = Duration::from_secs(10);

    pub(super) fn new() -> Self {
        Self { next: Self::SHORTEST, last_start: Instant::now() }
    }

    pub(super) fn next_delay(&mut self, now: Instant) -> Duration {
        let pause = if now - self.last_start >= Self::HEALTHY_AFTER { Self::SHORTEST } else { self.next };
        *self = Self { next: (pause * 2).min(Self::LONGEST), last_start: now + pause };
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_reset_after_a_healthy_life() {
        let (mut backoff, now) = (Backoff::new(), Instant::now());
        let pauses = [(); 8].map(|()| backoff.next_delay(now).as_millis());
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
        assert_eq!(backoff.next_delay(now + Duration::from_secs(60)), Backoff::SHORTEST);
    }
}

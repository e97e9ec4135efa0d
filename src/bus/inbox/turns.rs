//! The turns that keep the lower priorities moving.

use crate::protocol::Priority;

/// Counts how often each priority has been passed by a higher one, and so how many turns it is owed.
///
/// Both an agent's pulls and the leader's admission serve the highest priority first, except for these turns.
#[derive(Default)]
pub(crate) struct Turns {
    passed: [usize; Priority::ALL.len()],
}

/// How often a priority is passed for each turn that it gets.
fn passes_per_turn(priority: Priority) -> usize {
    match priority {
        Priority::High | Priority::Normal => 8,
        Priority::Low => 16,
    }
}

impl Turns {
    /// Records that `count` tasks or runs of a priority have started, and so have passed all the lower priorities.
    pub fn record(&mut self, priority: Priority, count: usize) {
        let own = &mut self.passed[priority.rank()];
        *own = own.saturating_sub(count * passes_per_turn(priority));
        for lower in &mut self.passed[priority.rank() + 1..] {
            *lower += count;
        }
    }

    /// How many tasks or runs of a priority may start ahead of the higher priorities.
    pub fn owed_to(&self, priority: Priority) -> usize {
        self.passed[priority.rank()] / passes_per_turn(priority)
    }

    /// Records that nothing of a priority waits, so that it cannot save up turns.
    pub fn clear(&mut self, priority: Priority) {
        self.passed[priority.rank()] = 0;
    }
}

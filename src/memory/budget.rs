//! A budget of bytes, from which callers reserve memory before they use it.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::pause::Pause;

/// Callers are served in the order in which they ask. A caller that asks for more than the total gets the total, and so
/// works alone. To avoid deadlock, nobody may wait for a budget while holding a reservation from it.
pub(crate) struct Budget {
    /// Has one permit for each KiB.
    kibibytes: Arc<Semaphore>,
    total: u32,
    /// How many callers are waiting.
    waiting: watch::Sender<u32>,
}

/// Reserved bytes, which return to the budget when this is dropped.
pub(crate) struct Reservation(OwnedSemaphorePermit);

impl Budget {
    pub fn new(bytes: u64) -> Self {
        let total = (bytes >> 10).clamp(1, u64::from(u32::MAX >> 4)) as u32;
        Self { kibibytes: Arc::new(Semaphore::new(total as usize)), total, waiting: watch::Sender::new(0) }
    }

    fn permits_for(&self, bytes: u64) -> u32 {
        bytes.div_ceil(1024).min(self.total.into()) as u32
    }

    pub fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        self.kibibytes.clone().try_acquire_many_owned(self.permits_for(bytes)).ok().map(Reservation)
    }

    pub async fn reserve(&self, bytes: u64) -> Reservation {
        if let Some(reservation) = self.try_reserve(bytes) {
            return reservation;
        }
        let _counted_as_waiting = Pause::new(&self.waiting);
        let permit = self.kibibytes.clone().acquire_many_owned(self.permits_for(bytes)).await;
        Reservation(permit.expect("the semaphore is never closed"))
    }

    /// Makes a reservation at least this large, unless that would mean waiting. Returns whether it now is.
    pub fn try_grow(&self, reservation: &mut Reservation, bytes: u64) -> bool {
        let missing = self.permits_for(bytes).saturating_sub(reservation.0.num_permits() as u32);
        if missing > 0 {
            let Ok(more) = self.kibibytes.clone().try_acquire_many_owned(missing) else { return false };
            reservation.0.merge(more);
        }
        true
    }

    /// Whether a caller is waiting for bytes.
    pub fn is_wanted(&self) -> bool {
        *self.waiting.borrow() > 0
    }

    /// Resolves once a caller is waiting for bytes.
    pub async fn wanted(&self) {
        let _ = self.waiting.subscribe().wait_for(|count| *count > 0).await;
    }
}

impl Reservation {
    /// Takes out up to this many bytes, as a reservation of their own.
    pub fn split(&mut self, bytes: u64) -> Self {
        let share = (bytes.div_ceil(1024) as usize).min(self.0.num_permits());
        Self(self.0.split(share).expect("no more is taken than it has"))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn one_that_is_over_the_budget_works_alone_and_is_not_passed() {
        let budget = Budget::new(100 << 10);
        let mut small = budget.reserve(10 << 10).await;
        assert!(budget.try_grow(&mut small, 20 << 10) && budget.wanted().now_or_never().is_none());

        let mut huge = Box::pin(budget.reserve(1 << 30));
        let mut late = Box::pin(budget.reserve(1024));
        assert!((&mut huge).now_or_never().is_none() && (&mut late).now_or_never().is_none());
        assert!(budget.wanted().now_or_never().is_some() && !budget.try_grow(&mut small, 30 << 10));
        drop(small);
        let huge = huge.await;
        assert!((&mut late).now_or_never().is_none());
        drop(huge);
        late.await;
    }
}

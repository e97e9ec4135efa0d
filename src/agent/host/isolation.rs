//! The lock by which a task that is suspected of crashing its process runs alone.

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Ordinary tasks share this lock, and a suspected task takes it exclusively.
#[derive(Default)]
pub(crate) struct IsolationLock(RwLock<()>);

pub(crate) enum IsolationGuard<'a> {
    Shared { _guard: RwLockReadGuard<'a, ()> },
    Alone { _guard: RwLockWriteGuard<'a, ()> },
}

impl IsolationLock {
    pub async fn acquire(&self, alone: bool) -> IsolationGuard<'_> {
        if alone {
            IsolationGuard::Alone { _guard: self.0.write().await }
        } else {
            IsolationGuard::Shared { _guard: self.0.read().await }
        }
    }
}

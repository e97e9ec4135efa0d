//! Locking a mutex without spreading a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing guarded by the crate's locks is ever half updated, so a panic elsewhere need not spread.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! This module does request coalescing (single flight), so that a burst of cache misses does not become a burst of
//! calls. At most one call runs for each name, and all concurrent callers get that call's result.

use std::sync::{Arc, Weak};

use ahash::HashMap;
use compact_str::CompactString;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// The calls in flight, by name.
pub struct SingleFlight<T>(Mutex<HashMap<CompactString, Weak<OnceCell<T>>>>);

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> SingleFlight<T> {
    /// Returns the result of the call in flight for `name`, or runs `call` if there is none. If the caller whose call
    /// is running is cancelled, a waiting caller runs its own call instead.
    pub async fn share(&self, name: &str, call: impl Future<Output = T>) -> T {
        self.join(name).get_or_init(|| call).await.clone()
    }

    /// Returns the result cell of the call in flight for `name`, and creates the cell if there is no such call.
    fn join(&self, name: &str) -> Arc<OnceCell<T>> {
        let mut calls = self.0.lock();
        if let Some(in_flight) = calls.get(name).and_then(Weak::upgrade).filter(|call| !call.initialized()) {
            return in_flight;
        }
        // Finished calls are removed only when the table would grow, which amortises the cost of the scan.
        if calls.len() == calls.capacity() {
            calls.retain(|_, call| call.strong_count() > 0);
        }
        let call = Arc::new(OnceCell::new());
        calls.insert(name.into(), Arc::downgrade(&call));
        call
    }
}

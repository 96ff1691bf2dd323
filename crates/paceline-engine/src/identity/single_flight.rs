//! Request coalescing: all who need the same call at the same time share one.

use std::sync::{Arc, Weak};

use ahash::HashMap;
use compact_str::CompactString;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// The calls that are under way, by name.
pub struct SingleFlight<T>(Mutex<HashMap<CompactString, Weak<OnceCell<T>>>>);

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> SingleFlight<T> {
    /// The result of the call of this `name` that is under way, or else of `call`. If the caller whose call is running
    /// gives up, another's takes its place.
    pub async fn share(&self, name: &str, call: impl Future<Output = T>) -> T {
        self.join(name).get_or_init(|| call).await.clone()
    }

    fn join(&self, name: &str) -> Arc<OnceCell<T>> {
        let mut calls = self.0.lock();
        if let Some(in_flight) = calls.get(name).and_then(Weak::upgrade).filter(|call| !call.initialized()) {
            return in_flight;
        }
        // Finished calls are removed only when the table would grow, which makes that cost constant for each call.
        if calls.len() == calls.capacity() {
            calls.retain(|_, call| call.strong_count() > 0);
        }
        let call = Arc::new(OnceCell::new());
        calls.insert(name.into(), Arc::downgrade(&call));
        call
    }
}

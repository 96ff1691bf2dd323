//! Remembers an operator's latest resets, so that a request that was charged before a reset is not amended after it.
//!
//! The reset has already wiped such a charge out, so a refund would take away the units of other requests. Resets are
//! rare, so they are logged here instead of being marked in every entry of the table.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use paceline_core::claim::QuotaId;
use parking_lot::Mutex;

/// The most resets that are remembered.
const CAPACITY: usize = 256;

/// Selects counters by their quota and their joined key values.
pub type Selector = Arc<dyn Fn(QuotaId, &str) -> bool + Send + Sync>;

#[derive(Default)]
pub(in crate::store) struct ResetLog {
    count: AtomicU32,
    /// The latest resets, newest first.
    latest: Mutex<VecDeque<Selector>>,
}

impl ResetLog {
    /// Returns how many resets there have been, for a later call of [`ResetLog::covers_since`].
    #[inline]
    pub fn count(&self) -> u32 {
        self.count.load(Relaxed)
    }

    pub fn record(&self, selector: Selector) {
        let mut latest = self.latest.lock();
        latest.truncate(CAPACITY - 1);
        latest.push_front(selector);
        self.count.fetch_add(1, Relaxed);
    }

    /// Returns whether a key has been reset since the count of resets was `count`.
    pub fn covers_since(&self, count: u32, quota: QuotaId, key: &str) -> bool {
        if self.count() == count {
            return false;
        }
        let latest = self.latest.lock();
        latest.iter().take(self.count().wrapping_sub(count) as usize).any(|selects| selects(quota, key))
    }
}

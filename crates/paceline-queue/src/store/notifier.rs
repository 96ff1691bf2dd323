//! Wakes the drain when a lane has new work, so that the drain need not poll the store.
//!
//! Notifications are coalesced: however many arrive for a lane, the drain sees one, with the highest urgency (the
//! lowest number) among them.

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::message::Lane;

/// Tells the drain that a lane may have a message to send.
pub(super) struct LaneWakeup {
    pub id: i64,
    pub lane: Lane,
    pub urgency: u8,
}

/// The lanes that have new work which the drain has not yet heard of.
#[derive(Default)]
pub struct LaneNotifier {
    lanes: Mutex<HashMap<i64, (Lane, u8)>>,
    changed: Notify,
}

impl LaneNotifier {
    pub(super) fn notify(&self, wakeups: impl IntoIterator<Item = LaneWakeup>) {
        let mut lanes = self.lanes.lock();
        for LaneWakeup { id, lane, urgency } in wakeups {
            let (_, most_urgent) = lanes.entry(id).or_insert((lane, urgency));
            *most_urgent = urgency.min(*most_urgent);
        }
        if !lanes.is_empty() {
            self.changed.notify_one();
        }
    }

    /// Waits until some lanes have new work. Returns each of those lanes and its highest urgency, by the lane's id.
    pub async fn notified(&self) -> HashMap<i64, (Lane, u8)> {
        // `Notify` may still hold a permit for lanes that an earlier call has already taken.
        while self.lanes.lock().is_empty() {
            self.changed.notified().await;
        }
        std::mem::take(&mut self.lanes.lock())
    }
}

//! Remembers an outage across a restart.
//!
//! A new process would otherwise fill its congestion window again before it recognised the outage, and a crash loop would
//! make the whole backlog `unknown`. So the spent part of the probe budget is kept in the store while sends fail, and a
//! drain that finds it there starts with its breakers open.

use tokio::time::Instant;

use super::probe_budget::ProbeBudget;
use super::{Drain, Transport};

/// The setting that holds the [`ProbeBudget`] while sends fail.
const OUTAGE: &str = "outage";
/// Fewer losses in a row than this are isolated failures, and are not recorded.
const MIN_LOSSES: usize = 3;

impl<C: Transport> Drain<C> {
    /// Opens the upstream's breakers if sends were failing when the last process ended.
    pub(super) async fn resume_outage(&self) {
        let queue = self.transport.queue();
        let Some(text) = queue.store.settings(&[OUTAGE]).await.unwrap_or_default().remove(OUTAGE) else { return };
        let Ok(budget) = serde_json::from_str::<ProbeBudget>(&text) else { return };
        self.health.budget.replace(budget.resumed(Instant::now()));
        self.health.outage.trip();
        self.health.outage_for_failing_lanes.trip();
        self.recorded_outage.replace(Some(text));
        queue.lane_status.set_outage(Some("sends were failing before the restart".into()));
    }

    /// Stores the probe budget if it has changed, or removes it once the upstream has answered. After a failure of the
    /// store, the next call tries again.
    pub(super) async fn record_outage(&self) {
        let record = {
            let budget = self.health.budget.borrow();
            (budget.spent() >= MIN_LOSSES).then(|| serde_json::json!(*budget).to_string())
        };
        if record == *self.recorded_outage.borrow() {
            return;
        }
        // Nodes share the setting, and the latest record wins.
        let store = &self.transport.queue().store;
        if let Ok(mut stored) = store.settings(&[OUTAGE]).await
            && let Ok(true) = store.swap_setting(OUTAGE, stored.remove(OUTAGE), record.clone()).await
        {
            self.recorded_outage.replace(record);
        }
    }
}

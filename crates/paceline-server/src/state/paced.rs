//! Persists the scheduler's pauses, and its usage of limits over a minute or more, in the file `paced`.
//!
//! Without this file, a restart would spend a long quota of the upstream a second time, or ignore a pause.

use std::sync::Arc;

use ahash::HashMap;
use anyhow::Result;
use paceline_core::schedule::SavedScope;
use paceline_core::time::{Now, Wall};

use super::state_file::{Persistent, SaveBatch};
use crate::node::Node;

/// The scheduler of a node, seen as [`Persistent`] state.
pub(super) struct PacedUsage(pub Arc<Node>);

impl Persistent for PacedUsage {
    /// Version 1 had a whole sliding window in each entry. Such entries need no conversion.
    const VERSION: u32 = 2;
    type Entry = SavedScope;

    fn now(&self) -> Now {
        self.0.engine.now()
    }

    fn save(&self, batch: usize, snapshot: bool) -> Option<SaveBatch<SavedScope>> {
        let scopes = self.0.engine.turns.with(|scheduler, now| scheduler.save(batch, snapshot, now))?;
        // A scope's last entry replaces its earlier ones, so a snapshot serves as the changes too.
        Some(SaveBatch { snapshot: if snapshot { scopes.clone() } else { Vec::new() }, changes: scopes })
    }

    fn restore(&self, frames: impl Iterator<Item = Result<(Now, Vec<SavedScope>)>>, _: Wall) -> Result<()> {
        let mut latest = HashMap::default();
        for frame in frames {
            let (then, scopes) = frame?;
            for mut scope in scopes {
                if let Some((_, earlier)) = latest.remove(&scope.name()) {
                    scope = scope.after(earlier);
                }
                latest.insert(scope.name(), (then, scope));
            }
        }
        let Node { engine, policy, .. } = &*self.0;
        let policy = policy.load();
        let plans = engine.plans.read();
        for (then, scope) in latest.into_values() {
            engine.turns.with(|scheduler, now| scheduler.restore(scope, &policy, &plans, then, now));
        }
        Ok(())
    }
}

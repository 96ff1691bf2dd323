//! Persists the usage of the enforced quotas in the file `counters`, so that a restart hands out no fresh quota.
//!
//! Each shard of the table of counters is one batch, so a save locks one shard at a time.

use anyhow::Result;
use paceline_core::time::{Now, Wall};
use paceline_engine::store::{Counters, SHARDS, SavedKey};

use super::state_file::{Persistent, SaveBatch};

impl Persistent for Counters {
    const VERSION: u32 = 1;
    type Entry = SavedKey;

    fn now(&self) -> Now {
        self.clock().now()
    }

    fn save(&self, shard: usize, snapshot: bool) -> Option<SaveBatch<SavedKey>> {
        if shard >= SHARDS {
            return None;
        }
        // Dereferencing reaches the table's own `save`, which this method would otherwise hide.
        let (changes, snapshot) = (**self).save(shard, snapshot);
        Some(SaveBatch { changes, snapshot })
    }

    fn restore(&self, frames: impl Iterator<Item = Result<(Now, Vec<SavedKey>)>>, committed_at: Wall) -> Result<()> {
        let now = self.now();
        // The setback is how far the wall clock has been set back since the last commit, and is usually zero.
        let setback = committed_at - now.wall;
        for frame in frames {
            let (then, keys) = frame?;
            for key in keys {
                (**self).restore(key, then, setback, now);
            }
        }
        Ok(())
    }
}

//! What the file `counters` holds: the usage of the enforced quotas, a shard to a batch.

use anyhow::Result;
use paceline_core::time::{Now, Wall};
use paceline_engine::store::{Counters, SHARDS, Saved};

use super::state_file::{Persistent, SaveBatch};

impl Persistent for Counters {
    const VERSION: u32 = 1;
    type Entry = Saved;

    fn now(&self) -> Now {
        self.clock().now()
    }

    fn save(&self, shard: usize, snapshot: bool) -> Option<SaveBatch<Saved>> {
        let (changes, snapshot) = (shard < SHARDS).then(|| (**self).save(shard, snapshot))?;
        Some(SaveBatch { changes, snapshot })
    }

    fn restore(&self, frames: impl Iterator<Item = Result<(Now, Vec<Saved>)>>, committed_at: Wall) -> Result<()> {
        let now = self.now();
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

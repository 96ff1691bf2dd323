//! Persists the plans that were assigned at run time in the file `plans`, because the policy does not record them.

use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use compact_str::CompactString;
use paceline_core::plans::{AssignmentKey, Plans};
use paceline_core::time::{Now, Wall};
use serde::Deserialize;

use super::StateFolder;
use super::state_file::{Persistent, SaveBatch, StateFile};
use crate::node::Node;

/// A plan's holder, and the plan's name. An entry without a name takes the holder's plan back.
type Entry = (AssignmentKey, Option<CompactString>);

/// The plans of a node, seen as [`Persistent`] state.
pub(super) struct GivenPlans(Arc<Node>);

impl GivenPlans {
    /// Opens the journal. If there is none, migrates the file `plans.json` of format version 1, and deletes that file
    /// once its plans are in the journal.
    pub fn open(folder: &StateFolder, node: Arc<Node>) -> Result<StateFile<Self>> {
        let path = folder.file("plans");
        let json_path = folder.file("plans.json");
        if !path.exists() {
            let read = read_version_1(fs::read(&json_path));
            *node.engine.plans.write() =
                read.with_context(|| format!("cannot read {}, and left it as it is", json_path.display()))?;
        }
        let file = StateFile::open(path.clone(), Self(node))?;
        // On a full disk, `StateFile::open` succeeds without having written the journal.
        if path.exists() {
            // A file that cannot be deleted does no harm, because it is ignored from now on.
            _ = fs::remove_file(json_path);
        }
        Ok(file)
    }
}

/// Parses the result of reading `plans.json`. A missing file means that there are no plans.
fn read_version_1(bytes: std::io::Result<Vec<u8>>) -> Result<Plans> {
    #[derive(Deserialize)]
    struct Stored {
        version: u32,
        plans: serde_json::Value,
    }
    if bytes.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(Plans::default());
    }
    let Stored { version, plans } = serde_json::from_slice(&bytes?).context("it is damaged")?;
    ensure!(version <= 1, "it has format version {version}, from a newer paceline; this one reads version 1");
    serde_json::from_value(plans).context("it is damaged")
}

impl Persistent for GivenPlans {
    const VERSION: u32 = 2;
    type Entry = Entry;

    fn now(&self) -> Now {
        self.0.engine.now()
    }

    fn save(&self, batch: usize, snapshot: bool) -> Option<SaveBatch<Entry>> {
        if batch > 0 {
            return None;
        }
        let changed = self.0.engine.plans.write().take_unsaved();
        // A change between the two locks is saved again next time, which does no harm.
        let plans = self.0.engine.plans.read();
        let entry = |assignment: AssignmentKey| {
            let plan = plans.get(assignment.0, &assignment.1, &assignment.2).map(CompactString::from);
            (assignment, plan)
        };
        let snapshot = if snapshot { plans.assignments().map(entry).collect() } else { Vec::new() };
        Some(SaveBatch { changes: changed.into_iter().map(entry).collect(), snapshot })
    }

    fn restore(&self, frames: impl Iterator<Item = Result<(Now, Vec<Entry>)>>, _: Wall) -> Result<()> {
        let mut plans = self.0.engine.plans.write();
        for frame in frames {
            let (_, entries) = frame?;
            for ((source, key, value), plan) in entries {
                plans.set(source, &key, &value, plan.as_deref());
            }
        }
        Ok(())
    }
}

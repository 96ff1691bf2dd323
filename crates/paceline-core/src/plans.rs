//! Holds the plan assignments that are made at run time, by an operator or by the upstream.
//!
//! These assignments are kept apart from the policy's `[assign]` so that they survive a reload. Two dirty sets track
//! the changes that still have to be saved to disk and published to other nodes.

use ahash::{HashMap, HashSet};
use compact_str::CompactString;
use serde::{Deserialize, Serialize};

/// The origin of a plan assignment. An operator overrides the policy's `[assign]`, which overrides the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanSource {
    /// The admin API.
    Operator,
    /// A response from the upstream, or from the account look-up.
    Upstream,
}

/// The run-time plan assignments. They refer to keys and plans by name, because indexes change at a reload.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Plans {
    operator: PlansByKey,
    upstream: PlansByKey,
    /// The assignments that have changed since the last save. Tracking starts with the first save.
    #[serde(skip)]
    unsaved: Option<HashSet<AssignmentKey>>,
    /// The changes that have not been published to other nodes. Tracking starts with the first call of `unpublished`.
    #[serde(skip)]
    unpublished: Option<HashSet<AssignmentKey>>,
}

/// Identifies an assignment by its source, the key's name and the key's value.
pub type AssignmentKey = (PlanSource, CompactString, CompactString);

/// Plan names, indexed by the key's name and then by the key's value.
type PlansByKey = HashMap<CompactString, HashMap<CompactString, CompactString>>;

/// The most assignments that one source can make for one key. The limit bounds memory, and is far above real use.
const MAX_VALUES_PER_KEY: usize = 1_000_000;

impl Plans {
    /// Returns the plan that `source` assigned to `value` of `key`.
    pub fn get(&self, source: PlanSource, key: &str, value: &str) -> Option<&str> {
        let by_key = if source == PlanSource::Operator { &self.operator } else { &self.upstream };
        by_key.get(key)?.get(value).map(CompactString::as_str)
    }

    /// Assigns a plan, or removes the assignment if `plan` is `None`. Returns false if the key has too many
    /// assignments.
    pub fn set(&mut self, source: PlanSource, key: &str, value: &str, plan: Option<&str>) -> bool {
        let by_key = if source == PlanSource::Operator { &mut self.operator } else { &mut self.upstream };
        let values = by_key.entry(key.into()).or_default();
        let earlier = match plan {
            Some(_) if values.len() >= MAX_VALUES_PER_KEY && !values.contains_key(value) => return false,
            Some(plan) => values.insert(value.into(), plan.into()),
            None => values.remove(value),
        };
        if earlier.as_deref() != plan {
            for changed in [&mut self.unsaved, &mut self.unpublished].into_iter().flatten() {
                changed.insert((source, key.into(), value.into()));
            }
        }
        true
    }

    /// Applies a change from another node, unless this node has an unpublished change to the same assignment.
    pub fn apply_remote(&mut self, assignment: &AssignmentKey, plan: Option<&str>) {
        // The dirty set is detached, so that `set` does not queue the change to be published again.
        let unpublished = self.unpublished.take();
        if unpublished.as_ref().is_none_or(|unpublished| !unpublished.contains(assignment)) {
            self.set(assignment.0, &assignment.1, &assignment.2, plan);
        }
        self.unpublished = unpublished;
    }

    /// Returns the local changes that have not been published yet. The first call starts the tracking.
    pub fn unpublished(&mut self) -> &mut HashSet<AssignmentKey> {
        self.unpublished.get_or_insert_default()
    }

    /// Iterates over all assignments.
    pub fn assignments(&self) -> impl Iterator<Item = AssignmentKey> {
        let keys = [(PlanSource::Operator, &self.operator), (PlanSource::Upstream, &self.upstream)]
            .into_iter()
            .flat_map(|(source, by_key)| by_key.iter().map(move |(key, values)| (source, key, values)));
        keys.flat_map(|(source, key, values)| values.keys().map(move |value| (source, key.clone(), value.clone())))
    }

    /// Returns the assignments that have changed since the last call. The first call starts the tracking.
    pub fn take_unsaved(&mut self) -> HashSet<AssignmentKey> {
        self.unsaved.replace(HashSet::default()).unwrap_or_default()
    }
}

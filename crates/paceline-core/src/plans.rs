//! Plans given out while running, beside those that the policy assigns.

use ahash::{HashMap, HashSet};
use compact_str::CompactString;
use serde::{Deserialize, Serialize};

/// Where a plan came from. An operator's word beats the policy's `[assign]`, which beats the upstream's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The admin API.
    Operator,
    /// A response from the upstream, or from the account look-up.
    Upstream,
}

/// Plan names by key name and value. Names, not indexes, so that they outlive a reload.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Plans {
    operator: PlansByKey,
    upstream: PlansByKey,
    /// Whose plans have changed since they were last saved. They are noted only once something saves them.
    #[serde(skip)]
    unsaved: Option<HashSet<Holder>>,
    /// What other nodes have yet to hear of, if there are any.
    #[serde(skip)]
    unshared: Option<HashSet<Holder>>,
}

/// Who gave a plan, and to which value of which key.
pub type Holder = (Source, CompactString, CompactString);

type PlansByKey = HashMap<CompactString, HashMap<CompactString, CompactString>>;

/// Far more than anyone has customers on a plan, and little enough to keep in memory.
const MAX_VALUES_PER_KEY: usize = 1_000_000;

impl Plans {
    /// The plan that `source` gave to `value` of `key`.
    pub fn get(&self, source: Source, key: &str, value: &str) -> Option<&str> {
        let by_key = if source == Source::Operator { &self.operator } else { &self.upstream };
        by_key.get(key)?.get(value).map(CompactString::as_str)
    }

    /// Gives a plan out, or with `None` takes it back. Returns false if too many are given out already.
    pub fn set(&mut self, source: Source, key: &str, value: &str, plan: Option<&str>) -> bool {
        let by_key = if source == Source::Operator { &mut self.operator } else { &mut self.upstream };
        let values = by_key.entry(key.into()).or_default();
        let earlier = match plan {
            Some(_) if values.len() >= MAX_VALUES_PER_KEY && !values.contains_key(value) => return false,
            Some(plan) => values.insert(value.into(), plan.into()),
            None => values.remove(value),
        };
        if earlier.as_deref() != plan {
            for changed in [&mut self.unsaved, &mut self.unshared].into_iter().flatten() {
                changed.insert((source, key.into(), value.into()));
            }
        }
        true
    }

    /// Follows another node, unless this one has a change of its own to tell.
    pub fn follow(&mut self, holder: &Holder, plan: Option<&str>) {
        let unshared = self.unshared.take();
        if unshared.as_ref().is_none_or(|unshared| !unshared.contains(holder)) {
            self.set(holder.0, &holder.1, &holder.2, plan);
        }
        self.unshared = unshared;
    }

    /// Whose plans have changed here and are still to be shared. They are noted from the first call on.
    pub fn unshared(&mut self) -> &mut HashSet<Holder> {
        self.unshared.get_or_insert_default()
    }

    /// All who have a plan.
    pub fn holders(&self) -> impl Iterator<Item = Holder> {
        let keys = [(Source::Operator, &self.operator), (Source::Upstream, &self.upstream)]
            .into_iter()
            .flat_map(|(source, by_key)| by_key.iter().map(move |(key, values)| (source, key, values)));
        keys.flat_map(|(source, key, values)| values.keys().map(move |value| (source, key.clone(), value.clone())))
    }

    /// Whose plans have changed since the last call.
    pub fn take_unsaved(&mut self) -> HashSet<Holder> {
        self.unsaved.replace(HashSet::default()).unwrap_or_default()
    }
}

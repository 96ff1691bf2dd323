//! Chooses the key that places each quota's counters in a shard of a Redis Cluster.
//!
//! One script call can reach only one hash slot, so quotas that share a route must be sharded by a key that they all
//! have. The quotas are grouped with union-find, and each group gets one shard key.

use std::sync::Arc;

use crate::policy::{ACCOUNT, Key, KeyIndex, Quota, Route};

pub(super) fn assign_shard_keys(quotas: &mut [Quota], routes: &[Route], keys: &[Key]) {
    let mut parents: Vec<usize> = (0..quotas.len()).collect();
    for route in routes {
        // A caller paces both lists in one claim, so the two lists form one group.
        let mut linked = route.enforce.iter().chain(&route.pace);
        let Some(first) = linked.next().map(|&quota| find_root(&mut parents, quota)) else { continue };
        for &quota in linked {
            let other = find_root(&mut parents, quota);
            parents[other] = first;
        }
    }

    let mut common_keys: Vec<Vec<KeyIndex>> = quotas.iter().map(|quota| quota.per.clone()).collect();
    for (index, quota) in quotas.iter().enumerate() {
        let root = find_root(&mut parents, index);
        common_keys[root].retain(|key| quota.per.contains(key) && !(quota.across_accounts && *key == ACCOUNT));
    }
    for (index, Quota { per, base, plans, .. }) in quotas.iter_mut().enumerate() {
        let root = find_root(&mut parents, index);
        // Prefer the account, and then the first key by name. The order in the file is not used, because an edit may
        // change it.
        let key = common_keys[root].iter().min_by_key(|&&key| (key != ACCOUNT, &keys[key].name));
        for limit_set in [base].into_iter().chain(plans.iter_mut().map(|(_, limit_set)| limit_set)) {
            Arc::get_mut(limit_set).expect("nothing shares it yet").shard_key =
                per.iter().position(|own| Some(own) == key);
        }
    }
}

/// Returns the representative of the quota's group, with path halving.
fn find_root(parents: &mut [usize], mut quota: usize) -> usize {
    while parents[quota] != quota {
        parents[quota] = parents[parents[quota]];
        quota = parents[quota];
    }
    quota
}

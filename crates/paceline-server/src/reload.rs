//! Reloads the policy while the gateway runs.
//!
//! Usage, waiting requests and stored messages are kept by name outside the policy, so a reload loses none of them. The
//! new policy is checked first, and then replaces the old one in one atomic swap. After any error in the new policy,
//! the old policy stays in force.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use paceline_core::policy::Policy;
use paceline_queue::renames::RenameError;
use paceline_queue::store::StoreError;

use crate::node::Node;

const WATCH_EVERY: Duration = Duration::from_millis(400);

impl Node {
    /// Reloads the policy, and logs the result. Returns the warnings, or the errors for which the old policy stays.
    pub async fn reload(self: &Arc<Self>) -> Result<Vec<String>, String> {
        let _one_at_a_time = self.reloading.lock().await;
        let reloaded = self.replace_policy().await;
        self.reload_failed.store(reloaded.is_err(), Relaxed);
        match &reloaded {
            Ok(warnings) => {
                tracing::info!("the policy is reloaded");
                for warning in warnings {
                    tracing::warn!("{warning}");
                }
            }
            Err(errors) => tracing::error!("the policy is not reloaded, and the old one stays:\n{errors}"),
        }
        reloaded
    }

    /// Loads and checks the new policy, puts it in force, and brings the stored data in line with it.
    async fn replace_policy(self: &Arc<Self>) -> Result<Vec<String>, String> {
        let node = self.clone();
        // A large policy takes a while to parse, and this thread must keep serving the admin listener.
        let loaded = tokio::task::spawn_blocking(move || node.load_policy()).await;
        let (new, mut warnings) = loaded.unwrap_or_else(|error| Err(error.to_string()))?;
        let old = self.policy.load_full();
        let renames = match self.queue.plan_renames(&new, self.engine.now().wall).await {
            Ok(plan) => Ok(plan),
            // An outage of the queue's store must not keep an operator from changing the limits.
            Err(RenameError::Store(error)) if new.auth.accounts == old.auth.accounts => Err(error),
            Err(error) => return Err(format!("error: {error}")),
        };
        let has_shorter_pauses = new.upstream.max_pause < old.upstream.max_pause;
        self.engine.set_policy(&new);
        self.policy.store(Arc::new(new));
        self.queue.lane_status.policy_changed();

        // Each step runs even if an earlier step has failed.
        let renamed = match renames {
            Ok(plan) => plan.apply(self.engine.now().wall).await,
            Err(error) => Err(error),
        };
        let shortened = if has_shorter_pauses { self.clamp_stored_pauses().await } else { Ok(()) };
        let lost_routes = self.check_lost_routes().await;
        match shortened.and(renamed).and(lost_routes) {
            Ok(lost) => warnings.extend(lost),
            Err(error) => warnings.push(format!("the stored messages could not be checked against it: {error}")),
        }
        Ok(warnings)
    }

    /// Shortens the stored pauses that began under a longer `max_pause`.
    pub async fn clamp_stored_pauses(&self) -> Result<(), StoreError> {
        let latest = self.engine.now().wall + self.policy.load().upstream.max_pause;
        self.queue.shorten_pauses(latest, |_, _| true, |_| true).await
    }

    /// Returns a warning for each route that has stored messages which the policy no longer queues or paces, and
    /// updates `has_lost_routes`.
    pub async fn check_lost_routes(&self) -> Result<Vec<String>, StoreError> {
        let lost = self.queue.routes_lost_under(&self.policy.load_full()).await?;
        self.queue.lane_status.has_lost_routes.store(!lost.is_empty(), Relaxed);
        let warning = |(route, messages)| {
            format!(
                "stored messages of `{route}` are held, because no route queues or paces them now; \
                 {messages} are waiting, and go on when one does"
            )
        };
        Ok(lost.into_iter().map(warning).collect())
    }

    /// Loads and checks the new policy, and returns it with its warnings. This blocks on the file system.
    fn load_policy(&self) -> Result<(Policy, Vec<String>), String> {
        let old = self.policy.load_full();
        let new = self.source.load().map_err(|errors| errors.to_string())?.for_side(old.side);
        // A file that is being written is empty for a moment, and an empty policy is valid.
        if new.declared_routes().is_empty() && !old.declared_routes().is_empty() {
            return Err("error: the new policy has no routes; restart if you mean to drop every limit".into());
        }
        if new.auth.lookup != old.auth.lookup {
            return Err("error: a change to `auth.lookup` needs a restart".into());
        }
        self.mode.allows(&new)?;
        let mut warnings = new.warnings_after(&old);
        if self.engine.store.get().is_some_and(paceline_engine::store::redis::RedisStore::is_cluster) {
            let moved = |quota| format!("{quota} is now linked to other quotas, and starts afresh in other shards");
            warnings.extend(new.resharded_since(&old).map(moved));
        }
        Ok((new, warnings))
    }
}

/// Polls the policy's file, and reloads when the file has changed and then stayed the same for one interval.
///
/// Polling follows symbolic links, which file notifications do not. Kubernetes updates a ConfigMap by swapping a link.
pub(crate) fn watch(node: Arc<Node>, path: PathBuf) -> impl Future<Output = ()> {
    let file_version = move || FileVersion::of(&path);
    let mut loaded = file_version();
    async move {
        let mut seen = loaded;
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            let before = std::mem::replace(&mut seen, file_version());
            if seen == before && seen != loaded {
                loaded = seen;
                // `reload` logs its own result.
                _ = node.reload().await;
            }
        }
    }
}

/// The metadata that changes when a file is written or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileVersion {
    inode: u64,
    length: u64,
    ctime: i64,
    ctime_nsec: i64,
}

impl FileVersion {
    fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self { inode: file.ino(), length: file.len(), ctime: file.ctime(), ctime_nsec: file.ctime_nsec() })
    }
}

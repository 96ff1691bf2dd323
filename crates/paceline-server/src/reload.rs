//! Putting a new policy in force. Usage, waiters and the queue are kept by name elsewhere, so only a pointer moves.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use paceline_queue::store::StoreError;

use crate::node::Node;

const WATCH_EVERY: Duration = Duration::from_millis(400);

impl Node {
    /// Returns the warnings; or the errors, and then the old policy stays.
    pub async fn reload(self: &Arc<Self>) -> Result<Vec<String>, String> {
        let (_one_at_a_time, node) = (self.reloading.lock().await, self.clone());
        // A large policy takes a while to read, and the probes share this thread.
        let old = self.policy.load_full();
        let mut reloaded = tokio::task::spawn_blocking(move || node.swap_policy())
            .await
            .unwrap_or_else(|error| Err(error.to_string()));
        if let Ok(warnings) = &mut reloaded {
            self.queue.lane_status.policy_changed();
            let has_shorter_pauses = self.policy.load().upstream.max_pause < old.upstream.max_pause;
            let shortened = if has_shorter_pauses { self.clamp_stored_pauses().await } else { Ok(()) };
            match shortened.and(self.follow_renamed_accounts().await).and(self.check_lost_routes().await) {
                Ok(lost) => warnings.extend(lost),
                Err(error) => warnings.push(format!("the stored messages could not be checked against it: {error}")),
            }
        }
        self.reload_failed.store(reloaded.is_err(), Relaxed);
        match &reloaded {
            Ok(warnings) => {
                tracing::info!("the policy is reloaded");
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            }
            Err(errors) => tracing::error!("the policy is not reloaded, and the old one stays:\n{errors}"),
        }
        reloaded
    }

    /// Shortens the stored pauses that began under a longer `max_pause`.
    pub async fn clamp_stored_pauses(&self) -> Result<(), StoreError> {
        let latest = self.engine.now().wall + self.policy.load().upstream.max_pause;
        self.queue.shorten_pauses(latest, |_, _| true, |_| true).await
    }

    pub async fn follow_renamed_accounts(&self) -> Result<(), StoreError> {
        self.queue.follow_renamed_accounts(&self.policy.load_full(), self.engine.now().wall).await
    }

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

    fn swap_policy(&self) -> Result<Vec<String>, String> {
        let old = self.policy.load_full();
        let new = self.source.load().map_err(|errors| errors.to_string())?.read_by(old.side);
        // A file that is being written is empty for a moment, and an empty policy is a valid one.
        if new.declared_routes().is_empty() && !old.declared_routes().is_empty() {
            return Err("error: the new policy has no routes; restart if you mean to drop every limit".into());
        }
        if new.auth.lookup != old.auth.lookup {
            return Err("error: a change to `auth.lookup` needs a restart".into());
        }
        self.mode.allows(&new)?;
        let mut warnings = new.warnings_after(&old);
        if self.engine.store.get().is_some_and(paceline_engine::store::redis::Store::is_cluster) {
            let moved = |quota| format!("{quota} is now linked to other quotas, and starts afresh in other shards");
            warnings.extend(new.resharded_since(&old).map(moved));
        }
        self.engine.set_policy(&new);
        self.policy.store(Arc::new(new));
        Ok(warnings)
    }
}

/// Reloads when the file has changed and then stood still. It looks through links, which is how Kubernetes swaps a
/// ConfigMap, and which no file notification follows.
pub(crate) fn watch(node: Arc<Node>, path: PathBuf) -> impl Future<Output = ()> {
    let file_version =
        move || path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
    let mut loaded = file_version();
    async move {
        let mut seen = loaded;
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            let before = std::mem::replace(&mut seen, file_version());
            if seen == before && seen != loaded {
                loaded = seen;
                _ = node.reload().await;
            }
        }
    }
}

//! Rotates the credential of an account's stored messages, after asking the upstream whether the new key is valid.

use std::sync::Arc;

use anyhow::Result;
use compact_str::CompactString;
use http::HeaderMap;
use paceline_queue::api::RekeyResult;
use paceline_queue::drain::Verification;
use paceline_queue::rekey::ReplacementError;
use tokio::sync::oneshot;

use crate::node::Node;
use crate::threads::Threads;
use crate::upstream::Pool;

/// Why no message was moved.
pub(crate) enum RekeyError {
    /// The new key cannot replace the stored one, or the store failed.
    Replacement(ReplacementError),
    /// The upstream answers the new key with 401.
    Refused,
}

impl Node {
    /// Gives the messages of `account` the credential `key`, and moves them to the account that `key` belongs to.
    pub async fn rekey(self: &Arc<Self>, account: &str, key: &str) -> Result<RekeyResult, RekeyError> {
        let policy = self.policy.load_full();
        let replacement = self.queue.replacement(&policy, account, key).await.map_err(RekeyError::Replacement)?;
        let new_account = replacement.account.clone();
        // A key that cannot be checked is taken at the operator's word, since its messages can be moved again.
        let verification = self.verify_on_own_thread(new_account.clone(), replacement.headers()).await;
        if verification == Some(Verification::Unauthorized) {
            return Err(RekeyError::Refused);
        }
        let totals = self.queue.rekey(&policy, replacement, self.engine.now().wall).await;
        let totals = totals.map_err(|error| RekeyError::Replacement(error.into()))?;
        tracing::info!(from = ?account, to = ?new_account, messages = totals.moved, "messages have a new credential");
        let direct_successors = self.queue.lane_status.settings.read().direct_successors(account);
        Ok(RekeyResult {
            moved: totals.moved,
            left: totals.left,
            checked: verification == Some(Verification::Accepted),
            moved_before_to: direct_successors
                .into_iter()
                .filter(|other| *other != new_account)
                .map(String::from)
                .collect(),
            account: new_account.into(),
        })
    }

    /// Calls `auth.verify` from a new thread. Upstream connections belong to one thread, and the admin listener's thread
    /// has none.
    async fn verify_on_own_thread(
        self: &Arc<Self>,
        account: CompactString,
        headers: HeaderMap,
    ) -> Option<Verification> {
        let node = self.clone();
        let target = self.target.get()?.clone();
        let (reply, verified) = oneshot::channel();
        let verify = async move |_| {
            let verification = node.verify(&Pool::new(target), &account, &headers).await;
            // The receiver is gone only if the node is stopping.
            reply.send(verification).ok();
        };
        Threads::default().spawn("paceline-verify", verify).ok()?;
        verified.await.ok()?
    }
}

//! Giving an account's stored messages a new key, once the upstream has had a say about that key.

use std::sync::Arc;

use anyhow::Result;
use compact_str::CompactString;
use http::HeaderMap;
use paceline_queue::drain::Verification;
use paceline_queue::rekey::{RekeyTotals, ReplacementError};
use tokio::sync::oneshot;

use crate::node::Node;
use crate::threads::Threads;
use crate::upstream::Pool;

/// Why no message was moved.
pub(crate) enum NotRekeyed {
    Unfit(ReplacementError),
    /// The upstream answers the new key with 401.
    Refused,
}

/// What came of giving an account a new key.
#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Rekeyed {
    /// The account that the messages now belong to.
    account: CompactString,
    #[serde(flatten)]
    moved: RekeyTotals,
    /// Whether the upstream has accepted the new key.
    checked: bool,
    /// The other accounts that have been given this one's messages before.
    moved_before_to: Vec<CompactString>,
}

impl Node {
    pub async fn rekey(self: &Arc<Self>, account: &str, key: &str) -> Result<Rekeyed, NotRekeyed> {
        let policy = self.policy.load_full();
        let replacement = self.queue.replacement(&policy, account, key).await.map_err(NotRekeyed::Unfit)?;
        let heir = replacement.account.clone();
        // A key that cannot be checked is taken at the operator's word, since its messages can be moved again.
        let verification = self.verify_apart(heir.clone(), replacement.headers()).await;
        if verification == Some(Verification::Unauthorized) {
            return Err(NotRekeyed::Refused);
        }
        let moved = self.queue.rekey(&policy, replacement, self.engine.now().wall).await;
        let moved = moved.map_err(|error| NotRekeyed::Unfit(error.into()))?;
        tracing::info!(from = ?account, to = ?heir, messages = moved.moved, "messages have a new credential");
        let mut moved_before_to = self.queue.lane_status.settings.read().successors(account);
        moved_before_to.retain(|earlier| *earlier != heir);
        Ok(Rekeyed { account: heir, moved, checked: verification == Some(Verification::Accepted), moved_before_to })
    }

    /// On a thread of its own, because the caller's has no connections to the upstream.
    async fn verify_apart(self: &Arc<Self>, account: CompactString, headers: HeaderMap) -> Option<Verification> {
        let (node, target) = (self.clone(), self.target.get()?.clone());
        let (reply, verified) = oneshot::channel();
        let verify = async move |_| _ = reply.send(node.verify(&Pool::new(target), &account, &headers).await);
        Threads::default().spawn("paceline-verify", verify).ok()?;
        verified.await.ok()?
    }
}

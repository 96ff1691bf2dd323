//! Rotates the credential of an account's queued messages.
//!
//! Each message keeps the headers that it was accepted with, so revoking a key would strand the account's backlog. A
//! rekey seals the new credential into every message that may yet be sent. It works in batches and is idempotent, so a
//! rekey that was cut short can simply be run again.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use http::{HeaderMap, HeaderName, HeaderValue};
use paceline_core::policy::Auth;
use paceline_core::policy::Policy;
use paceline_core::time::Wall;

use crate::Queue;
use crate::message::{Selection, State};
use crate::store::{Filter, Rekey, Result, StoreError};

/// The states in which a message may yet be sent. Waiting messages come first, because the drain needs them soonest.
const SENDABLE: [State; 4] = [State::Waiting, State::Failed, State::Expired, State::Unknown];
/// The most passes over the messages. A message in flight cannot be moved, so it is left for a later pass.
const PASSES: usize = 20;
const BETWEEN_PASSES: Duration = Duration::from_millis(250);

/// A new credential for an account's messages.
pub struct Replacement {
    from: CompactString,
    /// The account that the new credential belongs to.
    pub account: CompactString,
    header: HeaderName,
    value: HeaderValue,
}

impl Replacement {
    /// The headers of a request that has nothing but this credential.
    pub fn headers(&self) -> HeaderMap {
        HeaderMap::from_iter([(self.header.clone(), self.value.clone())])
    }
}

/// Why a key cannot replace an account's credential. No error's text repeats the key.
#[derive(Debug, thiserror::Error)]
pub enum ReplacementError {
    /// The policy names no header.
    #[error("The policy has no [auth] header, so there is no credential to replace.")]
    NoHeader,
    /// The key is empty, or not fit for a header.
    #[error("The credential is empty, or has characters that no header can carry.")]
    Malformed,
    /// The policy gives the key to another account.
    #[error("The credential belongs to the account {0}.")]
    OtherAccount(CompactString),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// The outcome of a rekey.
#[derive(Default)]
pub struct RekeyTotals {
    /// How many messages have the new credential.
    pub moved: u64,
    /// How many messages kept the old credential, because they were in flight or held during every pass.
    pub left: u64,
}

impl Queue {
    /// Works out the header that carries `key`, and the account that `key` belongs to. The header gets the same form as
    /// the credential in the account's stored messages.
    pub async fn replacement(
        &self,
        policy: &Policy,
        account: &str,
        key: &str,
    ) -> std::result::Result<Replacement, ReplacementError> {
        let sample = self.sample_headers(account).await?;
        let auth = &policy.auth;
        let header = auth.header_in(&sample).or(auth.header.as_ref()).ok_or(ReplacementError::NoHeader)?;
        let key = Some(key.trim()).filter(|key| !key.is_empty());
        let value = key
            .and_then(|key| Auth::header_value(header, key, sample.get(header)))
            .ok_or(ReplacementError::Malformed)?;
        let is_listed = auth.accounts.values().any(|name| name == account);
        let owner = match auth.account(&value).filter(|_| auth.lookup.is_none()) {
            Some(owner) if is_listed && owner.name != account => {
                return Err(ReplacementError::OtherAccount(owner.name));
            }
            Some(owner) => owner.name,
            None => account.into(),
        };
        Ok(Replacement { from: account.into(), account: owner, header: header.clone(), value })
    }

    /// The headers of one of the account's messages. They are empty if the account has no message that may yet be sent.
    async fn sample_headers(&self, account: &str) -> Result<HeaderMap> {
        for state in SENDABLE {
            if let Some(headers) = self.newest_headers(account, state, 1).await?.pop() {
                return Ok(headers);
            }
        }
        Ok(HeaderMap::new())
    }

    /// The headers of an account's newest messages in `state`.
    pub(crate) async fn newest_headers(&self, account: &str, state: State, limit: usize) -> Result<Vec<HeaderMap>> {
        let lanes = Selection { account: Some(account.into()), sender: None };
        let messages = self.store.list(Filter { state: Some(state), lanes, limit, ..Filter::default() }).await?;
        let sealed = self.store.sealed_headers(messages.iter().map(|message| message.seq).collect()).await?;
        Ok(sealed.iter().filter_map(|(_, sealed)| Some(self.secret.open_headers(account, sealed)?.1)).collect())
    }

    /// Gives the new credential to every message of the account that may yet be sent.
    pub async fn rekey(&self, policy: &Policy, replacement: Replacement, now: Wall) -> Result<RekeyTotals> {
        let Replacement { from, account: to, header, value } = replacement;
        if from != to {
            // The succession is recorded first, so that a repeated request under the new key finds its message whether
            // or not that message has moved yet.
            let until = now + policy.queue.ttl + policy.queue.retention;
            self.record_successions(&[(from.clone(), to.clone())].into(), now, until).await?;
        }
        self.move_messages(from, to, Some((header, value))).await
    }

    /// Moves the messages that may yet be sent from one account to another, and sets their `credential` if one is given.
    /// The headers are sealed anew in either case, because the seal is bound to the account's name.
    pub(crate) async fn move_messages(
        &self,
        from: CompactString,
        to: CompactString,
        credential: Option<(HeaderName, HeaderValue)>,
    ) -> Result<RekeyTotals> {
        let reseal = {
            let secret = self.secret.clone();
            let from = from.clone();
            let to = to.clone();
            move |sealed: &[u8]| {
                let (query, mut headers) = secret.open_headers(&from, sealed)?;
                let mut has_changed = from != to;
                if let Some((header, value)) = &credential {
                    has_changed |= headers.insert(header, value.clone()).as_ref() != Some(value);
                }
                has_changed.then(|| secret.seal_headers(&to, query.as_deref(), &headers))
            }
        };
        let rekey = Rekey { from, to, reseal: Arc::new(reseal) };

        let mut total = RekeyTotals::default();
        for pass in 0..PASSES {
            if pass > 0 {
                tokio::time::sleep(BETWEEN_PASSES).await;
            }
            let RekeyTotals { moved, left } = self.rekey_pass(&rekey).await?;
            total = RekeyTotals { moved: total.moved + moved, left };
            if left == 0 {
                break;
            }
        }
        Ok(total)
    }

    /// Goes once through all the messages that may yet be sent.
    async fn rekey_pass(&self, rekey: &Rekey) -> Result<RekeyTotals> {
        let mut total = RekeyTotals::default();
        for state in SENDABLE {
            let mut next = Some(0);
            while let Some(after) = next {
                let batch = self.store.rekey(rekey.clone(), state, after).await?;
                total.moved += batch.moved;
                total.left += batch.left;
                next = batch.next;
            }
        }
        Ok(total)
    }
}

//! Credentials that the upstream has stopped accepting.
//!
//! Where an account is known by its one key, that key's 401 halts the account. But the messages of a named account, or
//! of the anonymous one, may each have another credential. There a refused credential's messages go with a spare one,
//! or else are parked, so that they hold up no others; one of them is tried now and then.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use ahash::HashMap;
use compact_str::CompactString;
use http::header::COOKIE;
use http::{HeaderMap, HeaderValue, StatusCode};
use paceline_core::policy::ANONYMOUS;
use paceline_core::policy::Policy;
use paceline_core::time::Wall;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::breaker::{Breaker, LONGEST_GAP};
use super::{Drain, Transport};
use crate::message::{Ready, Seq, State, fingerprint};

/// How many parked messages are remembered for probing, and how many of the newest are searched for a spare.
const SAMPLE_SIZE: usize = 16;
const LOOK_FOR_SPARES_EVERY: Duration = Duration::from_millis(500);
/// A spare that is forbidden this often, and has never sent a message, is taken to lack the right to.
const MAX_FORBIDDEN: u32 = 16;
/// How long a spare that does not work is left alone.
const SPARE_COOLDOWN: Duration = Duration::from_secs(600);

/// A fingerprint of everything in a request that may be a credential.
pub(super) type CredentialId = i64;

pub(super) fn credential_id(policy: &Policy, query: Option<&[u8]>, headers: &HeaderMap) -> CredentialId {
    let query = query.and_then(|query| str::from_utf8(query).ok()).unwrap_or_default();
    let named = policy.identifying_headers(headers).into_iter();
    let mut fields: Vec<&[u8]> = named.flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]).collect();
    // Where the policy says what the credential is, a session cookie would only make one key look like many.
    if policy.auth.header_in(headers).is_none() {
        fields.extend(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes));
        fields.extend(Policy::identifying_parameters(query).map(str::as_bytes));
    }
    fingerprint(&fields)
}

/// What an account's lanes share.
#[derive(Default)]
pub(super) struct AccountState {
    pub name: CompactString,
    /// Open while the upstream refuses the whole account.
    pub halt: Breaker,
    /// Whether its latest attempt went unanswered.
    pub is_failing: Cell<bool>,
    refused: RefCell<HashMap<CredentialId, Rc<RefusedCredential>>>,
    spares: RefCell<HashMap<HeaderValue, SpareRecord>>,
}

/// A credential that the upstream refuses.
struct RefusedCredential {
    credential: Option<HeaderValue>,
    reason: String,
    breaker: Breaker,
    /// Some of its parked messages, each with its attempts so far.
    parked: RefCell<Vec<(u32, Seq)>>,
    /// The one that is let through as a probe.
    probe: Cell<Option<Seq>>,
    /// Whether any of its messages has been seen since the last probe.
    is_in_use: Cell<bool>,
}

#[derive(Clone, Copy, Default)]
struct SpareRecord {
    has_sent: bool,
    forbidden: u32,
    cooldown_until: Option<Instant>,
}

impl AccountState {
    pub fn new(name: CompactString) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn has_refused_credentials(&self) -> bool {
        !self.refused.borrow().is_empty()
    }

    /// Whether a message is the probe of a refused credential.
    pub fn is_probe(&self, seq: Seq) -> bool {
        self.refused.borrow().values().any(|refused| refused.probe.get() == Some(seq))
    }

    pub fn probe_now(&self) {
        self.halt.probe_now();
        self.spares.borrow_mut().clear();
        self.refused.borrow().values().for_each(|refused| refused.breaker.probe_now());
    }

    /// Notes the answer to a message that went with a spare. Returns whether the spare may be why it was refused.
    pub fn judge_spare(&self, spare: HeaderValue, status: StatusCode) -> bool {
        let mut spares = self.spares.borrow_mut();
        let record = spares.entry(spare).or_default();
        record.has_sent |= status.is_success();
        let is_forbidden = status == StatusCode::FORBIDDEN && !record.has_sent;
        record.forbidden += u32::from(is_forbidden);
        if status == StatusCode::UNAUTHORIZED || is_forbidden && record.forbidden >= MAX_FORBIDDEN {
            *record = SpareRecord { cooldown_until: Some(Instant::now() + SPARE_COOLDOWN), ..SpareRecord::default() };
        }
        is_forbidden || status == StatusCode::UNAUTHORIZED
    }
}

impl<C: Transport> Drain<C> {
    /// The credential that stands in for the account's refused ones: one that has sent, or else the newest.
    fn spare(&self, account: &AccountState) -> Option<HeaderValue> {
        let mut spares = self.transport.queue().spares.of(&self.transport.policy(), &account.name);
        let refused = account.refused.borrow();
        let record = |spare: &HeaderValue| account.spares.borrow().get(spare).copied().unwrap_or_default();
        spares.retain(|spare| {
            record(spare).cooldown_until.is_none_or(|until| until <= Instant::now())
                && refused.values().all(|refused| refused.credential.as_ref() != Some(spare))
        });
        spares.into_iter().filter(|_| account.name != ANONYMOUS).max_by_key(|spare| record(spare).has_sent)
    }

    /// The spare that a message must go with, if its own credential is refused.
    pub(super) fn substitute(
        &self,
        account: &AccountState,
        credential_id: CredentialId,
        seq: Seq,
    ) -> Option<HeaderValue> {
        let refused = account.refused.borrow().get(&credential_id)?.clone();
        refused.is_in_use.set(true);
        self.spare(account).filter(|_| refused.probe.get() != Some(seq))
    }

    /// Why a message must be parked, if its credential is refused and nothing can stand in for it.
    pub(super) fn reason_to_park(
        &self,
        account: &AccountState,
        credential_id: CredentialId,
        message: &Ready,
    ) -> Option<String> {
        let refused = account.refused.borrow().get(&credential_id)?.clone();
        refused.is_in_use.set(true);
        if refused.probe.get() == Some(message.seq) || self.spare(account).is_some() {
            return None;
        }
        // Those with the fewest attempts are kept, because a message may be refused for a cause of its own.
        let mut parked = refused.parked.borrow_mut();
        parked.retain(|(_, seq)| *seq != message.seq);
        parked.push((message.attempts, message.seq));
        parked.sort_unstable();
        parked.truncate(SAMPLE_SIZE);
        Some(refused.reason.clone())
    }

    pub(super) fn note_credential_refused(
        self: &Rc<Self>,
        account: &Rc<AccountState>,
        credential_id: CredentialId,
        credential: Option<HeaderValue>,
        reason: String,
    ) {
        let known = account.refused.borrow().get(&credential_id).cloned();
        match known {
            Some(refused) => refused.probe.set(None),
            None => {
                tracing::warn!(account = ?account.name, reason, "the upstream refuses a credential; its messages keep waiting");
                let (breaker, parked, probe) = Default::default();
                let refused =
                    Rc::new(RefusedCredential { credential, reason, breaker, parked, probe, is_in_use: true.into() });
                refused.breaker.trip();
                account.refused.borrow_mut().insert(credential_id, refused.clone());
                self.invalidate_lanes(|lane| lane.account == account.name);
                let (drain, account) = (self.clone(), account.clone());
                spawn_local(async move {
                    drain.stopping.run_until_cancelled(drain.probe_credential(&account, &refused)).await;
                    account.refused.borrow_mut().remove(&credential_id);
                    drain.unpark_lanes(|lane| lane.account == account.name);
                    drain.release_account(&account);
                });
            }
        }
    }

    pub(super) fn note_credential_accepted(
        &self,
        account: &AccountState,
        credential_id: CredentialId,
        sent_at: Instant,
    ) {
        if account.refused.borrow().get(&credential_id).is_some_and(|refused| refused.breaker.close(sent_at)) {
            tracing::info!(account = ?account.name, "the upstream accepts a credential again");
        }
    }

    /// Probes a refused credential until it works again, or has no messages left.
    async fn probe_credential(&self, account: &AccountState, refused: &RefusedCredential) {
        while refused.breaker.is_open() {
            let is_due = timeout(LOOK_FOR_SPARES_EVERY, refused.breaker.probe_is_due()).await.is_ok();
            if is_due && refused.breaker.is_open() {
                refused.breaker.back_off(LONGEST_GAP);
                let is_in_use = refused.is_in_use.replace(false);
                if self.spare(account).is_none() {
                    self.look_for_spares(account).await;
                }
                if !(self.spare(account).is_none() && self.release_a_probe(refused).await || is_in_use) {
                    return;
                }
            }
            if !refused.parked.borrow().is_empty() && self.spare(account).is_some() {
                refused.parked.take();
                self.unpark_lanes(|lane| lane.account == account.name);
            }
        }
    }

    /// A message with a good credential may have come before a restart or to another node, and be behind a parked one.
    async fn look_for_spares(&self, account: &AccountState) {
        let (queue, policy) = (self.transport.queue(), self.transport.policy());
        let Some(header) = policy.auth.header.as_ref().filter(|_| policy.auth.names_accounts()) else { return };
        let newest = queue.newest_headers(&account.name, State::Waiting, SAMPLE_SIZE).await.unwrap_or_default();
        for credential in newest.iter().filter_map(|headers| headers.get(header)) {
            queue.spares.offer(&account.name, credential);
        }
    }

    /// Unparks one message. Returns false if none of those that are remembered is still waiting.
    async fn release_a_probe(&self, refused: &RefusedCredential) -> bool {
        let store = &self.transport.queue().store;
        let seqs = refused.parked.borrow().iter().map(|&(_, seq)| seq).collect();
        let Ok(messages) = store.get(seqs).await else { return true };
        let is_parked = |seq: Seq| messages.iter().any(|message| message.seq == seq && message.is_parked);
        refused.parked.borrow_mut().retain(|&(_, seq)| is_parked(seq));
        let Some((_, seq)) = refused.parked.borrow().first().copied() else { return false };
        refused.probe.set(Some(seq));
        _ = store.defer(seq, Wall(0)).await;
        true
    }
}

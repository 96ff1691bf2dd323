//! Isolates a credential that the upstream has stopped accepting, so that the account's other messages are still sent.
//!
//! Where an account is identified by its one key, a 401 halts the whole account, and this module is not involved. But
//! the messages of a named account, or of the anonymous account, may each have a different credential. There each
//! refused credential gets a circuit breaker of its own. Its messages are sent with a spare credential of the same
//! account, or else are parked, and one parked message at a time is released as a probe.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use ahash::HashMap;
use compact_str::CompactString;
use http::header::COOKIE;
use http::{HeaderMap, HeaderValue, StatusCode};
use paceline_core::policy::{ANONYMOUS, Policy};
use paceline_core::time::Wall;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::breaker::{Breaker, LONGEST_GAP};
use super::{Drain, Transport};
use crate::message::{Ready, Seq, State, fingerprint};

/// How many parked messages are remembered for probing, and how many of the newest messages are searched for a spare.
const SAMPLE_SIZE: usize = 16;
const LOOK_FOR_SPARES_EVERY: Duration = Duration::from_millis(500);
/// A spare that gets this many 403s, and has never sent a message, is taken to lack the permission to send.
const MAX_FORBIDDEN: u32 = 16;
/// How long a spare that does not work stays unused.
const SPARE_COOLDOWN: Duration = Duration::from_secs(600);

/// A fingerprint of everything in a request that may be a credential.
pub(super) type CredentialId = i64;

/// Computes the [`CredentialId`] of a request.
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

/// The state that an account's lanes share.
#[derive(Default)]
pub(super) struct AccountState {
    pub name: CompactString,
    /// The breaker that is open while the upstream refuses the whole account.
    pub halt: Breaker,
    /// Whether the account's latest attempt went unanswered.
    pub is_failing: Cell<bool>,
    refused: RefCell<HashMap<CredentialId, Rc<RefusedCredential>>>,
    spares: RefCell<HashMap<HeaderValue, SpareRecord>>,
}

/// A credential that the upstream refuses.
struct RefusedCredential {
    /// The value of the credential's header, which must not be chosen as a spare.
    credential: Option<HeaderValue>,
    reason: String,
    breaker: Breaker,
    /// A sample of the credential's parked messages, those with the fewest attempts first.
    parked: RefCell<Vec<ParkedMessage>>,
    /// The message that is let through as a probe.
    probe: Cell<Option<Seq>>,
    /// Whether a message with this credential has been seen since the last probe.
    is_in_use: Cell<bool>,
}

/// A candidate for probing a refused credential. Candidates sort by their attempts, and then by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ParkedMessage {
    attempts: u32,
    seq: Seq,
}

/// How the upstream has answered the messages that were sent with one spare.
#[derive(Clone, Copy, Default)]
struct SpareRecord {
    has_sent: bool,
    /// How many 403s the spare got before its first success.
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

    /// Makes all of the account's probes due at once, and gives every spare a fresh start.
    pub fn probe_now(&self) {
        self.halt.probe_now();
        self.spares.borrow_mut().clear();
        for refused in self.refused.borrow().values() {
            refused.breaker.probe_now();
        }
    }

    /// Records the answer to a message that was sent with a spare. Returns true if the message was refused, and the
    /// spare may be to blame.
    pub fn judge_spare(&self, spare: HeaderValue, status: StatusCode) -> bool {
        let mut spares = self.spares.borrow_mut();
        let record = spares.entry(spare).or_default();
        record.has_sent |= status.is_success();
        let is_forbidden = status == StatusCode::FORBIDDEN && !record.has_sent;
        record.forbidden += u32::from(is_forbidden);
        if status == StatusCode::UNAUTHORIZED || (is_forbidden && record.forbidden >= MAX_FORBIDDEN) {
            *record = SpareRecord { cooldown_until: Some(Instant::now() + SPARE_COOLDOWN), ..SpareRecord::default() };
        }
        is_forbidden || status == StatusCode::UNAUTHORIZED
    }
}

impl<C: Transport> Drain<C> {
    /// Chooses the credential that stands in for the account's refused credentials: the newest that has sent a message,
    /// or else the newest. Anonymous callers never borrow each other's credentials.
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

    /// Returns the spare to send a message with, if the message's own credential is refused and the message is no
    /// probe.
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

    /// Returns why a message must be parked, if its credential is refused and there is no spare. The message then
    /// becomes a candidate for probing.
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
        // The messages with the fewest attempts are kept, because a message may be refused for a cause of its own.
        let mut parked = refused.parked.borrow_mut();
        parked.retain(|candidate| candidate.seq != message.seq);
        parked.push(ParkedMessage { attempts: message.attempts, seq: message.seq });
        parked.sort_unstable();
        parked.truncate(SAMPLE_SIZE);
        Some(refused.reason.clone())
    }

    /// Records that the upstream has refused a credential. The first refusal opens the credential's breaker, and spawns
    /// a task that probes the credential and finally unparks the account's messages.
    pub(super) fn note_credential_refused(
        self: &Rc<Self>,
        account: &Rc<AccountState>,
        credential_id: CredentialId,
        credential: Option<HeaderValue>,
        reason: String,
    ) {
        let known = account.refused.borrow().get(&credential_id).cloned();
        if let Some(refused) = known {
            refused.probe.set(None);
            return;
        }

        tracing::warn!(
            account = ?account.name,
            reason,
            "the upstream refuses a credential; its messages keep waiting"
        );
        let refused = Rc::new(RefusedCredential {
            credential,
            reason,
            breaker: Breaker::default(),
            parked: RefCell::default(),
            probe: Cell::new(None),
            is_in_use: Cell::new(true),
        });
        refused.breaker.trip();
        account.refused.borrow_mut().insert(credential_id, refused.clone());
        self.invalidate_lanes(|lane| lane.account == account.name);

        let drain = self.clone();
        let account = account.clone();
        spawn_local(async move {
            drain.stopping.run_until_cancelled(drain.probe_credential(&account, &refused)).await;
            account.refused.borrow_mut().remove(&credential_id);
            drain.unpark_lanes(|lane| lane.account == account.name);
            drain.release_account(&account);
        });
    }

    /// Closes a credential's breaker, if the credential was refused before the accepted request was sent.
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

    /// Probes a refused credential until the upstream accepts it again, or no message uses it any more. Meanwhile,
    /// unparks the account's messages as soon as there is a spare.
    async fn probe_credential(&self, account: &AccountState, refused: &RefusedCredential) {
        while refused.breaker.is_open() {
            let is_due = timeout(LOOK_FOR_SPARES_EVERY, refused.breaker.probe_is_due()).await.is_ok();
            if is_due && refused.breaker.is_open() {
                refused.breaker.back_off(LONGEST_GAP);
                let is_in_use = refused.is_in_use.replace(false);
                if self.spare(account).is_none() {
                    self.look_for_spares(account).await;
                }
                let is_probing = self.spare(account).is_none() && self.release_a_probe(refused).await;
                if !is_probing && !is_in_use {
                    return;
                }
            }
            if !refused.parked.borrow().is_empty() && self.spare(account).is_some() {
                refused.parked.take();
                self.unpark_lanes(|lane| lane.account == account.name);
            }
        }
    }

    /// Takes spares from the account's newest stored messages. A message with a good credential may have been accepted
    /// before a restart or by another node, and may be held behind a parked message.
    async fn look_for_spares(&self, account: &AccountState) {
        let queue = self.transport.queue();
        let policy = self.transport.policy();
        let Some(header) = policy.auth.header.as_ref().filter(|_| policy.auth.has_named_accounts()) else { return };
        let newest = queue.newest_headers(&account.name, State::Waiting, SAMPLE_SIZE).await.unwrap_or_default();
        for credential in newest.iter().filter_map(|headers| headers.get(header)) {
            queue.spares.offer(&account.name, credential);
        }
    }

    /// Unparks one message as a probe. Returns false if none of the remembered messages is still parked.
    async fn release_a_probe(&self, refused: &RefusedCredential) -> bool {
        let store = &self.transport.queue().store;
        let seqs = refused.parked.borrow().iter().map(|candidate| candidate.seq).collect();
        let Ok(messages) = store.get(seqs).await else { return true };
        let is_parked = |seq: Seq| messages.iter().any(|message| message.seq == seq && message.is_parked);
        refused.parked.borrow_mut().retain(|candidate| is_parked(candidate.seq));
        let Some(seq) = refused.parked.borrow().first().map(|candidate| candidate.seq) else { return false };
        refused.probe.set(Some(seq));
        // Deferring to a time in the past unparks the message. If the store fails, the next probe tries again.
        _ = store.defer(seq, Wall(0)).await;
        true
    }
}

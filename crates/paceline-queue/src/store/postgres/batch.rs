//! The jobs that share one commit, and the replies to their callers.
//!
//! A batch becomes one call of `paceline.work`, where it is called a round. That function inserts all new messages
//! with one statement, so no two messages of a batch may have the same idempotency key.

use std::collections::VecDeque;

use ahash::HashSet;
use tokio::sync::oneshot;

use super::rows::{NewMessageRow, SettlementRow, ThrottleRow};
use crate::message::Seq;
use crate::store::{Accepted, Front, Result, StartedAttempt, StoreError, StoreErrorKind};

const MAX_JOBS: usize = 1_024;
/// A batch takes no more jobs once its bodies have this many bytes.
const MAX_BYTES: usize = 16 << 20;

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

/// One caller's request to the writer.
pub(super) enum Job {
    Accept(Box<NewMessageRow>, Reply<Accepted>),
    Begin(Seq, Reply<Option<StartedAttempt>>),
    Settle(SettlementRow, Vec<ThrottleRow>, Reply<()>),
    /// This read goes through the writer so that it sees every `Begin` that was submitted before it.
    Front(FrontRequest),
}

/// A request for up to `limit` messages from the front of a lane.
pub(super) struct FrontRequest {
    pub lane: i64,
    pub limit: usize,
    pub reply: Reply<Front>,
}

/// Jobs sorted by kind. Each list of replies is in the same order as its list of requests.
#[derive(Default)]
pub(super) struct Batch {
    pub accepts: Vec<NewMessageRow>,
    accept_replies: Vec<Reply<Accepted>>,
    pub begins: Vec<Seq>,
    pub begin_replies: Vec<Reply<Option<StartedAttempt>>>,
    pub settlements: Vec<SettlementRow>,
    pub throttles: Vec<ThrottleRow>,
    settle_replies: Vec<Reply<()>>,
    pub fronts: Vec<FrontRequest>,
}

impl Batch {
    /// Takes the oldest jobs. A message whose idempotency key is already in the batch stays for the next batch, where
    /// it will see this batch's result.
    pub fn take_from(jobs: &mut VecDeque<Job>) -> Self {
        let mut batch = Self::default();
        let mut bytes = 0;
        let mut postponed = Vec::new();
        let mut idempotency_keys = HashSet::default();
        let mut ordering_keys = HashSet::default();
        for _ in 0..MAX_JOBS {
            let Some(job) = jobs.pop_front_if(|_| bytes < MAX_BYTES) else { break };
            match job {
                Job::Accept(mut row, reply) => {
                    if let Some(key) = &row.key
                        && !idempotency_keys.insert(key.clone())
                    {
                        postponed.push(Job::Accept(row, reply));
                        continue;
                    }
                    bytes += row.body.len();
                    if let Some(ord) = row.ord {
                        row.follows_another = !ordering_keys.insert(ord);
                    }
                    batch.accepts.push(*row);
                    batch.accept_replies.push(reply);
                }
                Job::Begin(seq, reply) => {
                    batch.begins.push(seq);
                    batch.begin_replies.push(reply);
                }
                Job::Settle(row, throttles, reply) => {
                    batch.settlements.push(row);
                    batch.throttles.extend(throttles);
                    batch.settle_replies.push(reply);
                }
                Job::Front(request) => batch.fronts.push(request),
            }
        }
        for job in postponed.into_iter().rev() {
            jobs.push_front(job);
        }
        batch
    }

    pub fn changes_nothing(&self) -> bool {
        self.accepts.is_empty() && self.begins.is_empty() && self.settlements.is_empty()
    }

    /// Replies to the accepts and the settlements, given the results of `paceline.work`. Returns the rest of the
    /// results, which are the messages that were begun.
    pub fn reply_committed<'r>(&mut self, results: &'r [i64]) -> &'r [Seq] {
        for (reply, &result) in self.accept_replies.drain(..).zip(results) {
            // `paceline.admit` defines these codes.
            _ = reply.send(Ok(match result {
                0 => Accepted::Full,
                -1 => Accepted::KeyReused,
                negated @ ..-1 => Accepted::Repeated(-negated),
                seq => Accepted::Stored(seq),
            }));
        }
        for reply in self.settle_replies.drain(..) {
            _ = reply.send(Ok(()));
        }
        results.get(self.accepts.len()..).unwrap_or_default()
    }

    /// Tells the callers of the accepts that the outcome of their commit is unknown.
    pub fn reply_in_doubt(&mut self, error: &StoreError) {
        fail_all(self.accept_replies.drain(..), &error.clone().with_kind(StoreErrorKind::InDoubt));
    }

    /// Fails every job that has had no reply yet.
    pub fn fail(self, error: &StoreError) {
        fail_all(self.accept_replies, error);
        fail_all(self.begin_replies, error);
        fail_all(self.settle_replies, error);
        fail_all(self.fronts.into_iter().map(|request| request.reply), error);
    }
}

fn fail_all<T>(replies: impl IntoIterator<Item = Reply<T>>, error: &StoreError) {
    for reply in replies {
        _ = reply.send(Err(error.clone()));
    }
}

//! What gathers for one commit, and handing its results out.

use std::collections::VecDeque;

use ahash::HashSet;
use tokio::sync::oneshot;

use super::rows::{NewMessageRow, SettlementRow, ThrottleRow};
use crate::message::Seq;
use crate::store::{Accepted, Front, Result, StartedAttempt, StoreError};

const MAX_JOBS: usize = 1_024;
const MAX_BYTES: usize = 16 << 20;

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

pub(super) enum Job {
    Accept(Box<NewMessageRow>, Reply<Accepted>),
    Begin(Seq, Reply<Option<StartedAttempt>>),
    Settle(SettlementRow, Vec<ThrottleRow>, Reply<()>),
    /// It comes here so that it sees every `Begin` that was asked for before it.
    Front(i64, usize, Reply<Front>),
}

#[derive(Default)]
pub(super) struct Batch {
    pub accepts: Vec<NewMessageRow>,
    accept_replies: Vec<Reply<Accepted>>,
    pub begins: Vec<Seq>,
    pub begin_replies: Vec<Reply<Option<StartedAttempt>>>,
    pub settlements: Vec<SettlementRow>,
    pub throttles: Vec<ThrottleRow>,
    settle_replies: Vec<Reply<()>>,
    pub fronts: Vec<(i64, usize, Reply<Front>)>,
}

impl Batch {
    /// Takes jobs from the front, and leaves those that must see this round's result.
    pub fn take_from(jobs: &mut VecDeque<Job>) -> Self {
        let (mut batch, mut bytes, mut later) = (Self::default(), 0, Vec::new());
        let (mut keys, mut ords) = (HashSet::default(), HashSet::default());
        for _ in 0..MAX_JOBS {
            match jobs.pop_front_if(|_| bytes < MAX_BYTES) {
                None => break,
                Some(Job::Accept(row, reply)) if row.key.clone().is_some_and(|key| !keys.insert(key)) => {
                    later.push(Job::Accept(row, reply));
                }
                Some(Job::Accept(mut row, reply)) => {
                    bytes += row.body.len();
                    row.follows_another = row.ord.is_some_and(|ord| !ords.insert(ord));
                    batch.accepts.push(*row);
                    batch.accept_replies.push(reply);
                }
                Some(Job::Begin(seq, reply)) => {
                    batch.begins.push(seq);
                    batch.begin_replies.push(reply);
                }
                Some(Job::Settle(settlement_row, throttles, reply)) => {
                    batch.settlements.push(settlement_row);
                    batch.throttles.extend(throttles);
                    batch.settle_replies.push(reply);
                }
                Some(Job::Front(lane, limit, reply)) => batch.fronts.push((lane, limit, reply)),
            }
        }
        later.into_iter().rev().for_each(|job| jobs.push_front(job));
        batch
    }

    pub fn changes_nothing(&self) -> bool {
        self.accepts.is_empty() && self.begins.is_empty() && self.settlements.is_empty()
    }

    /// Answers the accepts and the settlements. Returns the messages that were begun.
    pub fn committed<'r>(&mut self, results: &'r [i64]) -> &'r [Seq] {
        for (reply, &result) in self.accept_replies.drain(..).zip(results) {
            _ = reply.send(Ok(match result {
                0 => Accepted::Full,
                -1 => Accepted::KeyReused,
                negated @ ..-1 => Accepted::Repeated(-negated),
                seq => Accepted::Stored(seq),
            }));
        }
        self.settle_replies.drain(..).for_each(|reply| _ = reply.send(Ok(())));
        results.get(self.accepts.len()..).unwrap_or_default()
    }

    /// Tells the accepts' callers that the answer to their commit is lost.
    pub fn leave_in_doubt(&mut self, error: &StoreError) {
        let error = StoreError { is_in_doubt: true, ..error.clone() };
        self.accept_replies.drain(..).for_each(|reply| _ = reply.send(Err(error.clone())));
    }

    /// Fails whoever has not been answered.
    pub fn fail(self, error: &StoreError) {
        self.accept_replies.into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
        self.begin_replies.into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
        self.settle_replies.into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
        self.fronts.into_iter().for_each(|(_, _, reply)| _ = reply.send(Err(error.clone())));
    }
}

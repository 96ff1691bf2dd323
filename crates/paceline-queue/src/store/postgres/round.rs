//! What gathers for one commit, and handing its results out.

use std::collections::VecDeque;

use ahash::HashSet;
use tokio::sync::oneshot;

use super::rows::{Arrival, Ending, Throttle};
use crate::message::Seq;
use crate::store::{Accepted, Begun, Front, Result, StoreError};

const MAX_JOBS: usize = 1_024;
const MAX_BYTES: usize = 16 << 20;

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

pub(super) enum Job {
    Accept(Box<Arrival>, Reply<Accepted>),
    Begin(Seq, Reply<Option<Begun>>),
    Settle(Ending, Vec<Throttle>, Reply<()>),
    /// It comes here so that it sees every `Begin` that was asked for before it.
    Front(i64, usize, Reply<Front>),
}

#[derive(Default)]
pub(super) struct Round {
    pub arrivals: Vec<Arrival>,
    accepting: Vec<Reply<Accepted>>,
    pub beginnings: Vec<Seq>,
    pub beginning: Vec<Reply<Option<Begun>>>,
    pub endings: Vec<Ending>,
    pub throttles: Vec<Throttle>,
    settling: Vec<Reply<()>>,
    pub fronts: Vec<(i64, usize, Reply<Front>)>,
}

impl Round {
    /// Takes jobs from the front, and leaves those that must see this round's result.
    pub fn gather(jobs: &mut VecDeque<Job>) -> Self {
        let (mut round, mut bytes, mut later) = (Self::default(), 0, Vec::new());
        let (mut keys, mut ords) = (HashSet::default(), HashSet::default());
        for _ in 0..MAX_JOBS {
            match jobs.pop_front_if(|_| bytes < MAX_BYTES) {
                None => break,
                Some(Job::Accept(arrival, reply)) if arrival.key.clone().is_some_and(|key| !keys.insert(key)) => {
                    later.push(Job::Accept(arrival, reply));
                }
                Some(Job::Accept(mut arrival, reply)) => {
                    bytes += arrival.body.len();
                    arrival.follows_another = arrival.ord.is_some_and(|ord| !ords.insert(ord));
                    round.arrivals.push(*arrival);
                    round.accepting.push(reply);
                }
                Some(Job::Begin(seq, reply)) => {
                    round.beginnings.push(seq);
                    round.beginning.push(reply);
                }
                Some(Job::Settle(ending, throttles, reply)) => {
                    round.endings.push(ending);
                    round.throttles.extend(throttles);
                    round.settling.push(reply);
                }
                Some(Job::Front(lane, limit, reply)) => round.fronts.push((lane, limit, reply)),
            }
        }
        later.into_iter().rev().for_each(|job| jobs.push_front(job));
        round
    }

    pub fn changes_nothing(&self) -> bool {
        self.arrivals.is_empty() && self.beginnings.is_empty() && self.endings.is_empty()
    }

    /// Answers the accepts and the settlements. Returns the messages that were begun.
    pub fn committed<'r>(&mut self, results: &'r [i64]) -> &'r [Seq] {
        for (reply, &result) in self.accepting.drain(..).zip(results) {
            _ = reply.send(Ok(match result {
                0 => Accepted::Full,
                -1 => Accepted::KeyReused,
                negated @ ..-1 => Accepted::Repeated(-negated),
                seq => Accepted::Stored(seq),
            }));
        }
        self.settling.drain(..).for_each(|reply| _ = reply.send(Ok(())));
        results.get(self.arrivals.len()..).unwrap_or_default()
    }

    /// Tells the accepts' callers that the answer to their commit is lost.
    pub fn leave_in_doubt(&mut self, error: &StoreError) {
        let error = StoreError { is_in_doubt: true, ..error.clone() };
        self.accepting.drain(..).for_each(|reply| _ = reply.send(Err(error.clone())));
    }

    /// Fails whoever has not been answered.
    pub fn fail(self, error: &StoreError) {
        self.accepting.into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
        self.beginning.into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
        self.settling.into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
        self.fronts.into_iter().for_each(|(_, _, reply)| _ = reply.send(Err(error.clone())));
    }
}

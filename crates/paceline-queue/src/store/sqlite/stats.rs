//! The counts that the writer keeps in memory: messages by state, and the backlog of each lane and account.
//!
//! Counting in SQL would cost a scan, and a table of counts would add a page to every commit. The counts in memory
//! change with the transaction, and an undo log takes the changes back if the transaction fails.

use ahash::HashMap;
use compact_str::CompactString;
use rusqlite::{Connection, Result};

use super::sql::CachedQueries;
use crate::message::{Lane, Seq, State};
use crate::store::Backlog;
use crate::store::notifier::LaneWakeup;

/// The counters for the whole queue. A transaction begins by copying them, so that it can roll them back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Counters {
    pub by_state: [i64; 7],
    /// The latest sequence number given to a message or a row of `endings`.
    pub last_seq: Seq,
    /// Whether the table `events` may hold webhooks that wait for an attempt to end.
    pub has_webhooks: bool,
}

/// The size of a backlog, or a change to that size.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct BacklogSize {
    pub messages: i64,
    pub bytes: i64,
}

impl BacklogSize {
    fn add(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }

    fn negated(self) -> Self {
        Self { messages: -self.messages, bytes: -self.bytes }
    }
}

struct LaneBacklog {
    lane: Lane,
    messages: i64,
}

/// The counts, including the changes of the open transaction.
#[derive(Default)]
pub(super) struct QueueStats {
    pub counters: Counters,
    lanes: HashMap<i64, LaneBacklog>,
    accounts: HashMap<CompactString, BacklogSize>,
    /// This transaction's changes to the backlogs, each with its lane's id.
    undo_log: Vec<(i64, BacklogSize)>,
    /// The lanes to wake after the commit, and the highest urgency of each.
    wakeups: HashMap<i64, u8>,
}

impl QueueStats {
    pub fn account_backlog(&self, account: &str) -> BacklogSize {
        self.accounts.get(account).copied().unwrap_or_default()
    }

    pub fn add_to_backlog(&mut self, id: i64, lane: &Lane, size: BacklogSize) {
        self.lanes.entry(id).or_insert_with(|| LaneBacklog { lane: lane.clone(), messages: 0 });
        self.adjust_backlog(id, size);
    }

    /// Takes one message of `bytes` bytes off a lane's backlog.
    pub fn remove_from_backlog(&mut self, id: i64, bytes: i64) {
        self.adjust_backlog(id, BacklogSize { messages: 1, bytes }.negated());
    }

    /// Changes the backlog of a known lane and of its account.
    pub fn adjust_backlog(&mut self, id: i64, change: BacklogSize) {
        self.undo_log.push((id, change));
        self.apply(id, change);
    }

    fn apply(&mut self, id: i64, change: BacklogSize) {
        let Some(LaneBacklog { lane, messages }) = self.lanes.get_mut(&id) else { return };
        *messages += change.messages;
        if let Some(total) = self.accounts.get_mut(&lane.account) {
            total.add(change);
        } else {
            self.accounts.insert(lane.account.clone(), change);
        }
    }

    pub fn count_transition(&mut self, from: State, to: State) {
        self.counters.by_state[from as usize] -= 1;
        self.counters.by_state[to as usize] += 1;
    }

    /// Arranges for the drain to be notified of this lane once the transaction is committed.
    pub fn queue_wakeup(&mut self, lane: i64, urgency: u8) {
        let most_urgent = self.wakeups.entry(lane).or_insert(urgency);
        *most_urgent = urgency.min(*most_urgent);
    }

    /// Keeps the transaction's changes. Returns the lanes to wake.
    pub fn commit(&mut self) -> Vec<LaneWakeup> {
        self.forget_empty_lanes();
        let wakeup = |(id, urgency)| Some(LaneWakeup { id, lane: self.lanes.get(&id)?.lane.clone(), urgency });
        self.wakeups.drain().filter_map(wakeup).collect()
    }

    pub fn roll_back(&mut self, before: Counters) {
        for (id, change) in self.undo_log.clone() {
            self.apply(id, change.negated());
        }
        self.forget_empty_lanes();
        self.wakeups.clear();
        // A commit that failed may yet be on disk, so its sequence numbers are not used again.
        self.counters = Counters { last_seq: self.counters.last_seq, ..before };
    }

    /// Clears the undo log, and drops the lanes and accounts that the transaction has left empty.
    fn forget_empty_lanes(&mut self) {
        for (id, _) in std::mem::take(&mut self.undo_log) {
            if self.lanes.get(&id).is_some_and(|backlog| backlog.messages == 0)
                && let Some(LaneBacklog { lane, .. }) = self.lanes.remove(&id)
                && self.account_backlog(&lane.account).messages == 0
            {
                self.accounts.remove(&lane.account);
            }
        }
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        let lanes = self.lanes.values().filter(|backlog| backlog.messages > 0);
        lanes.map(|backlog| Backlog { lane: backlog.lane.clone(), messages: backlog.messages.unsigned_abs() }).collect()
    }

    /// Stores the changed counts of the finished states. Recovery counts the other two states from the lane index.
    pub fn save_counters(&self, db: &Connection, before: Counters) -> Result<()> {
        for state in finished_states() {
            let count = self.counters.by_state[state as usize];
            if count != before.by_state[state as usize] {
                db.set_meta(state.name(), count)?;
            }
        }
        Ok(())
    }

    /// Reads back what [`Self::save_counters`] has stored.
    pub fn load_counters(&mut self, db: &Connection) -> Result<()> {
        for state in finished_states() {
            self.counters.by_state[state as usize] = db.meta(state.name())?.unwrap_or(0);
        }
        Ok(())
    }
}

fn finished_states() -> impl Iterator<Item = State> {
    State::ALL.into_iter().filter(|state| !state.is_in_backlog())
}

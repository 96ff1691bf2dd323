//! The counts that the writer keeps in memory, so that no question costs a scan and no message a further page.

use ahash::HashMap;
use compact_str::CompactString;
use rusqlite::Result;

use super::pending_writes::PendingIndexWrites;
use super::{SIZE, Tx, text, wall};
use crate::message::{Lane, Seq, State};
use crate::store::{Backlog, Counts};

/// The numbers that a failed transaction puts back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Counters {
    pub by_state: [i64; 7],
    /// The latest number of a message or an ending.
    pub last: Seq,
    pub has_webhooks: bool,
}

/// Some messages that are in line, or a change to them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub messages: i64,
    pub bytes: i64,
}

impl Load {
    fn add(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }

    fn negated(self) -> Self {
        Self { messages: -self.messages, bytes: -self.bytes }
    }
}

#[derive(Default)]
pub(super) struct QueueStats {
    pub counters: Counters,
    pub pending: PendingIndexWrites,
    lanes: HashMap<i64, (Lane, i64)>,
    accounts: HashMap<CompactString, Load>,
    /// This transaction's changes to the lanes.
    changes: Vec<(i64, Load)>,
    wakeups: HashMap<i64, u8>,
}

impl QueueStats {
    pub fn backlog(&self, account: &str) -> Load {
        self.accounts.get(account).copied().unwrap_or_default()
    }

    pub fn enter(&mut self, id: i64, lane: &Lane, load: Load) {
        self.lanes.entry(id).or_insert_with(|| (lane.clone(), 0));
        self.change(id, load);
    }

    pub fn leave(&mut self, id: i64, bytes: i64) {
        self.change(id, Load { messages: 1, bytes }.negated());
    }

    fn change(&mut self, id: i64, load: Load) {
        self.changes.push((id, load));
        self.add(id, load);
    }

    fn add(&mut self, id: i64, load: Load) {
        let Some((lane, count)) = self.lanes.get_mut(&id) else { return };
        *count += load.messages;
        match self.accounts.get_mut(&lane.account) {
            Some(total) => total.add(load),
            None => _ = self.accounts.insert(lane.account.clone(), load),
        }
    }

    pub fn moved(&mut self, from: State, to: State) {
        self.counters.by_state[from as usize] -= 1;
        self.counters.by_state[to as usize] += 1;
    }

    /// The bell will ring for this lane, once the transaction is committed.
    pub fn queue_wakeup(&mut self, lane: i64, urgency: u8) {
        self.wakeups.entry(lane).and_modify(|best| *best = urgency.min(*best)).or_insert(urgency);
    }

    pub fn commit(&mut self) -> Vec<(i64, Lane, u8)> {
        self.forget_empty_lanes();
        self.pending.commit();
        self.wakeups.drain().filter_map(|(id, urgency)| Some((id, self.lanes.get(&id)?.0.clone(), urgency))).collect()
    }

    pub fn roll_back(&mut self, before: Counters) {
        self.changes.clone().into_iter().for_each(|(id, load)| self.add(id, load.negated()));
        self.forget_empty_lanes();
        self.wakeups.clear();
        self.pending.roll_back(before.last);
        // A commit that failed may yet be on disk, so its numbers are not used again.
        self.counters = Counters { last: self.counters.last, ..before };
    }

    fn forget_empty_lanes(&mut self) {
        for (id, _) in std::mem::take(&mut self.changes) {
            if self.lanes.get(&id).is_some_and(|(_, count)| *count == 0)
                && let Some((lane, _)) = self.lanes.remove(&id)
                && self.backlog(&lane.account).messages == 0
            {
                self.accounts.remove(&lane.account);
            }
        }
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        let lanes = self.lanes.values().filter(|(_, count)| *count > 0);
        lanes.map(|(lane, count)| Backlog { lane: lane.clone(), messages: count.unsigned_abs() }).collect()
    }
}

impl Tx {
    /// Rebuilds the books, and makes `unknown` whatever a crash left on its way.
    pub fn recover(&mut self) -> Result<()> {
        for state in &State::ALL[2..] {
            self.stats.counters.by_state[*state as usize] = self.meta(state.name())?.unwrap_or(0);
        }
        self.remove_finished_entries()?;
        let sql = "SELECT id, messages, account, route, sender
                   FROM (SELECT lane AS id, count(*) AS messages, min(seq) AS first FROM line GROUP BY lane)
                   JOIN messages ON seq = first";
        for (id, messages, lane) in self.query_all(sql, [], |row| Ok((row.get(0)?, row.get(1)?, lane(row, 2)?)))? {
            self.stats.enter(id, &lane, Load { messages, bytes: 0 });
            self.stats.queue_wakeup(id, 0);
            self.stats.counters.by_state[State::Waiting as usize] += messages;
        }
        self.recover_index_ops()?;
        self.recover_bytes()?;
        self.stats.counters.has_webhooks = true;
        self.mark_sending_unknown()?;
        self.execute_cached("UPDATE idempotency SET answer = x'' WHERE seq IS NULL AND answer IS NULL", []).map(drop)
    }

    fn recover_bytes(&mut self) -> Result<()> {
        let mut by_lane = HashMap::<i64, i64>::default();
        let sql = format!("SELECT lane, {SIZE} FROM messages INDEXED BY messages_expiry WHERE state = 0");
        self.query_all(&sql, [], |row| {
            row.try_into().map(|(lane, bytes): (i64, i64)| *by_lane.entry(lane).or_default() += bytes)
        })?;
        by_lane.into_iter().for_each(|(lane, bytes)| self.stats.change(lane, Load { messages: 0, bytes }));
        Ok(())
    }

    /// The last thing in each transaction.
    pub fn save_counters(&mut self, before: Counters) -> Result<()> {
        if self.stats.counters.has_webhooks && self.stats.counters.by_state[1..] != before.by_state[1..] {
            self.retry_webhooks()?;
        }
        let counts = State::ALL.into_iter().zip(self.stats.counters.by_state).zip(before.by_state).skip(2);
        counts
            .filter(|((_, now), before)| now != before)
            .try_for_each(|((state, count), _)| self.set_meta(state.name(), count))
    }

    pub fn counts(&self) -> Result<Counts> {
        let sql = "SELECT seq FROM messages INDEXED BY messages_by_state WHERE state = 0 ORDER BY seq LIMIT 1";
        let oldest = self.query_opt(sql, [], |row| wall(row, 0))?;
        let is_failing = self.is_failing || self.space.is_short();
        Ok(Counts { by_state: self.stats.counters.by_state.map(i64::unsigned_abs), oldest, is_failing })
    }
}

/// From the columns `account, route, sender`.
pub(super) fn lane(row: &rusqlite::Row, first: usize) -> Result<Lane> {
    Ok(Lane { account: text(row, first)?, route: text(row, first + 1)?, sender: text(row, first + 2)? })
}

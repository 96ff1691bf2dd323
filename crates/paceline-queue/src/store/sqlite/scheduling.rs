//! Decides which messages of a lane go next, from the lane index together with its pending writes.
//!
//! Flushing a lane on every call would undo the gain of batching. The frequent operations (`front`, `is_held` and
//! `dequeue`) therefore flush a lane only when its pending writes could change the result.

use paceline_core::time::Wall;
use rusqlite::Result;

use super::Tx;
use super::lane_index::{EntryKey, LaneIndex, UNORDERED};
use super::pending_writes::{OpKind, Partition};
use super::sql::CachedQueries;
use crate::message::Seq;
use crate::store::Front;

/// With this many finished messages still at a lane's front, removing their entries is cheaper than skipping them.
const MAX_SKIPPED: usize = 24;

impl Tx {
    pub fn front(&mut self, lane: i64, limit: usize) -> Result<Front> {
        let ops = self.pending.ops(Partition::Lane(lane));
        let finished: Vec<Seq> = ops.iter().filter(|op| op.kind == OpKind::Remove).map(|op| op.seq).collect();
        if finished.len() < MAX_SKIPPED {
            let front = LaneIndex(&self.db).front(lane, limit, self.now, &finished)?;
            // A pending message is newer than every indexed message, so it enters a full front only if it is more
            // urgent than the last message there.
            let urgency_to_beat = match front.ready.last() {
                Some(last) if front.ready.len() == limit => last.urgency,
                _ => u8::MAX,
            };
            if !ops.iter().any(|op| matches!(op.kind, OpKind::Insert(urgency) if urgency < urgency_to_beat)) {
                return Ok(front);
            }
        }
        self.flush(Partition::Lane(lane))?;
        LaneIndex(&self.db).front(lane, limit, self.now, &[])
    }

    /// Returns whether a message in the backlog must wait for another message with its ordering key.
    pub fn is_held(&mut self, key: EntryKey) -> Result<bool> {
        if let Some(is_held) = LaneIndex(&self.db).is_held(key)? {
            return Ok(is_held);
        }
        self.flush(Partition::Lane(key.lane))?;
        Ok(LaneIndex(&self.db).is_held(key)?.unwrap_or(true))
    }

    /// Puts a retried message back in its lane, in its original place if that is still possible.
    pub fn requeue(&mut self, key: EntryKey, urgency: u8) -> Result<()> {
        self.flush(Partition::Lane(key.lane))?;
        LaneIndex(&self.db).insert(key, urgency)?;
        self.stats.queue_wakeup(key.lane, urgency);
        LaneIndex(&self.db).move_ahead_of_later(key)
    }

    /// Takes a finished message out of its lane, and releases the next message with its ordering key. The caller has
    /// just written the message's row of `endings`.
    pub fn dequeue(&mut self, key: EntryKey, was_sending: bool) -> Result<()> {
        let ops = self.pending.ops(Partition::Lane(key.lane));
        let may_have_pending_successor = key.ord != UNORDERED && ops.iter().any(|op| op.fingerprint == key.ord);
        if was_sending
            && !may_have_pending_successor
            && LaneIndex(&self.db).first_other_with_ordering_key(key)?.is_none()
        {
            return self.defer_lane_op(OpKind::Remove, key);
        }
        self.flush(Partition::Lane(key.lane))?;
        let was_held = self.is_held(key)?;
        let index = LaneIndex(&self.db);
        index.remove(key)?;
        if let Some((seq, urgency)) = index.first_other_with_ordering_key(key)?
            && !was_held
        {
            index.release(EntryKey { seq, ..key })?;
            self.stats.queue_wakeup(key.lane, urgency);
        }
        Ok(())
    }

    pub fn defer(&mut self, seq: Seq, not_before: Wall) -> Result<()> {
        if let Some(key) = self.flushed_key(seq)?
            && let Some(urgency) = LaneIndex(&self.db).defer(key, not_before)?
        {
            self.stats.queue_wakeup(key.lane, urgency);
        }
        Ok(())
    }

    pub fn shorten_waits(&mut self, lanes: &[i64], until: Wall) -> Result<()> {
        for &lane in lanes {
            LaneIndex(&self.db).shorten_waits(lane, until)?;
            self.stats.queue_wakeup(lane, 0);
        }
        Ok(())
    }

    pub fn park(&mut self, seqs: &[Seq]) -> Result<()> {
        for &seq in seqs {
            if let Some(key) = self.flushed_key(seq)? {
                LaneIndex(&self.db).park(key)?;
            }
        }
        Ok(())
    }

    /// Returns the key of a message in the backlog, after flushing its lane so that its entry is in the table.
    fn flushed_key(&mut self, seq: Seq) -> Result<Option<EntryKey>> {
        let sql = "SELECT lane, ord, seq FROM messages WHERE seq = ? AND state = 0";
        let key = self.db.query_opt(sql, [seq], EntryKey::read)?;
        if let Some(key) = key {
            self.flush(Partition::Lane(key.lane))?;
        }
        Ok(key)
    }
}

//! The plan lists every row of the file with its state, by matching the rows against the ledger's entries.
//!
//! Users edit their files between runs, so rows are matched by key and not by position. If an edit could make a row
//! that was already sent look new, the comparison fails instead of risking a second message.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, anyhow, bail, ensure};
use paceline_core::request::Fields;
use paceline_queue::message::State;

use super::address::{self, Country};
use super::args::Args;
use super::counted;
use super::keys::{Key, RowKeys, Version1Keys, column_tag, recipient, recipient_tag};
use super::ledger::{Entry, EntryId, Ledger};
use super::source::{Source, SourceRow, ValidRow};

const MAX_ROWS: usize = 10_000_000;
/// Reading stops after this many invalid rows, because the file or the template must be the wrong one.
const MAX_ROW_ERRORS: usize = 100_000;

/// The 48 bytes of a row that are kept in memory.
pub struct PlannedRow {
    pub key: Key,
    /// A hash that is equal for rows that would give one person the same message.
    message: u64,
    pub number: u32,
    /// The number of earlier rows that have the same key.
    pub occurrence: u32,
    recipient: u32,
    /// The [`body_tag`] of the row's body.
    body: u32,
    /// The row's ledger entry, or zero if it has none.
    pub entry: EntryId,
    pub state: State,
    /// Whether the row is invalid. Such a row is kept only to find out whether format version 1, which was less strict,
    /// sent it.
    is_invalid: bool,
    /// Whether format version 1 of the ledger would have read the row's phone number as a different number.
    was_read_as_another_number: bool,
}

/// A row that cannot be sent. Errors sort by row number.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct RowError {
    pub number: u32,
    pub reason: String,
}

#[derive(Default)]
pub struct Plan {
    /// The valid rows. They are sorted by key until [`Plan::compare`] puts them in the file's order.
    pub rows: Vec<PlannedRow>,
    pub row_errors: Vec<RowError>,
    /// The keys of bodies that were sent under an id which has since left the file or been given another body.
    pub orphaned: HashSet<Key>,
    /// The sorted numbers of the rows that format version 1 sent to a misreading of their phone number.
    pub misread: Vec<u32>,
    /// Each row's current keys, by its keys under format version 1.
    new_keys: HashMap<Key, Key>,
    /// Each row's current recipient tag, by the tags that format version 1 may have given it.
    new_recipients: HashMap<u32, u32>,
}

/// How the ledger's entries, other than the failed ones, compare with the file.
#[derive(Default)]
struct Comparison {
    /// The number of entries that match a row.
    found: u64,
    /// The number of matched entries whose row now has a different recipient.
    redirected: u64,
    /// The recipients of the entries that match no row.
    vanished: Vec<u32>,
}

impl PlannedRow {
    fn new(number: u32, keys: RowKeys, message: u64, is_invalid: bool) -> Self {
        let RowKeys { key, body, recipient } = keys;
        Self {
            key,
            message,
            number,
            occurrence: 0,
            recipient,
            body: body_tag(&body),
            entry: 0,
            state: State::Waiting,
            is_invalid,
            was_read_as_another_number: false,
        }
    }

    /// Whether the row has been submitted to a queue and has not failed.
    fn may_have_been_sent(&self) -> bool {
        self.entry != 0 && self.state != State::Failed
    }
}

impl Plan {
    /// Reads and validates every row. The ledger is consulted only to learn whether version 1 keys are needed.
    pub fn read(source: &Source, ledger: &Ledger) -> Result<Self> {
        let mut plan = Self::default();
        let needs_version_1 = ledger.has_version_1_entries()?;
        source.read(&mut |SourceRow { number, row, version_1_keys }| {
            let old = if needs_version_1 { version_1_keys() } else { None };
            match row {
                Ok(row) => {
                    let was_read_as_another_number = needs_version_1 && plan.record_version_1_keys(&row, old);
                    plan.rows.push(PlannedRow {
                        was_read_as_another_number,
                        ..PlannedRow::new(number, row.keys, row.message, false)
                    });
                }
                Err(reason) => {
                    plan.row_errors.push(RowError { number, reason });
                    if let Some(old) = old {
                        plan.rows.push(PlannedRow::new(number, old.keys, number.into(), true));
                    }
                }
            }
            ensure!(plan.rows.len() <= MAX_ROWS, "it has over {MAX_ROWS} rows");
            if let Some(RowError { number, reason }) = plan.row_errors.first() {
                ensure!(
                    plan.row_errors.len() <= MAX_ROW_ERRORS,
                    "over {MAX_ROW_ERRORS} rows are bad, from row {number}: {reason}"
                );
            }
            Ok(())
        })?;

        plan.rows.sort_unstable_by_key(|row| (u128::from_be_bytes(row.key), row.number));
        for duplicates in plan.rows.chunk_by_mut(|a, b| a.key == b.key) {
            let first = duplicates[0].number;
            for (occurrence, row) in (1..).zip(&mut duplicates[1..]) {
                row.occurrence = occurrence;
                if !row.is_invalid
                    && let Some(name) = &source.id_column
                {
                    let reason = format!("`{name}` is the same as in row {first}");
                    plan.row_errors.push(RowError { number: row.number, reason });
                }
            }
        }
        plan.rows.retain(|row| row.occurrence == 0 || source.id_column.is_none());
        Ok(plan)
    }

    /// Records the keys under which format version 1 may have stored a row, including other spellings of its phone
    /// number. Returns whether that version would have sent the row to a different number.
    fn record_version_1_keys(&mut self, row: &ValidRow, old: Option<Version1Keys>) -> bool {
        let to = Fields::of(row.body).as_ref().and_then(recipient).unwrap_or_default();
        for spelling in address::unnormalized_spellings(&to) {
            self.new_recipients.entry(recipient_tag(&spelling)).or_insert(row.keys.recipient);
        }
        let Some(Version1Keys { keys, recipient }) = old.filter(|old| old.keys != row.keys) else { return false };
        self.new_keys.extend([(keys.key, row.keys.key), (keys.body, row.keys.body)]);
        self.new_recipients.insert(keys.recipient, row.keys.recipient);
        recipient.is_some_and(|old| old != to && address::phone_number(&old, Some(Country::Any)) != Ok(to))
    }

    /// Matches the ledger's entries to the rows, and turns repeated messages into row errors unless they are allowed.
    ///
    /// The inner error means that the new rows may be edited copies of sent rows. It is separate from the outer error
    /// so that the caller can report invalid rows first.
    pub fn compare(&mut self, ledger: &Ledger, id_column: Option<&str>, args: &Args) -> Result<Result<()>> {
        let mut comparison = Comparison::default();
        let id_tag = id_column.map(column_tag);
        ledger.scan(|entry| {
            let id_cell = id_tag.and_then(|tag| entry.cells.iter().find(|cell| cell.starts_with(&tag)));
            let key = match (id_cell, id_column) {
                (Some(cell), _) => *cell,
                (None, Some(name)) if entry.state != State::Failed => {
                    bail!("some rows that were sent had no `{name}`; choose an --id-column that the file had then")
                }
                (None, _) => entry.body_key,
            };
            self.match_entry(&entry, key, id_column.is_some(), &mut comparison);
            Ok(())
        })?;

        // A row that is invalid now, but was sent under format version 1, counts as sent.
        let already_sent: HashSet<u32> =
            self.rows.iter().filter(|row| row.is_invalid && row.may_have_been_sent()).map(|row| row.number).collect();
        self.row_errors.retain(|error| !already_sent.contains(&error.number));
        self.rows.retain(|row| !row.is_invalid || row.may_have_been_sent());
        if !args.allow_repeats {
            self.refuse_repeats(args.retry_failed);
        }
        self.misread.sort_unstable();
        self.rows.sort_unstable_by_key(|row| row.number);
        self.row_errors.sort_unstable();
        Ok(self.duplicate_risk(comparison, id_column).map_or(Ok(()), Err))
    }

    /// Assigns `entry` to an unmatched row that has `key`, and counts the result in `comparison`.
    fn match_entry(&mut self, entry: &Entry, key: Key, has_ids: bool, comparison: &mut Comparison) {
        let current_key = |key: Key| self.new_keys.get(&key).filter(|_| entry.is_version_1).copied().unwrap_or(key);
        let bodies = [entry.body_key, current_key(entry.body_key)];
        let new_recipient = self.new_recipients.get(&entry.recipient).filter(|_| entry.is_version_1).copied();
        let index = self.unmatched_row(key).or_else(|| self.unmatched_row(current_key(key)));
        let may_have_been_sent = entry.state != State::Failed;
        let Some(row) = index.map(|index| &mut self.rows[index]) else {
            if may_have_been_sent {
                comparison.vanished.push(new_recipient.unwrap_or(entry.recipient));
                if has_ids {
                    self.orphaned.extend(bodies);
                }
            }
            return;
        };
        row.entry = entry.id;
        row.state = entry.state;
        if !may_have_been_sent {
            return;
        }
        comparison.found += 1;
        if entry.recipient != 0 && row.recipient != entry.recipient {
            if new_recipient != Some(row.recipient) {
                comparison.redirected += 1;
            } else if row.was_read_as_another_number {
                self.misread.push(row.number);
            }
        }
        if bodies.iter().all(|body| body_tag(body) != row.body) {
            self.orphaned.extend(bodies);
        }
    }

    /// Finds the first row with `key` that has no entry yet. The binary search relies on the rows being sorted by key,
    /// and on rows with equal keys being matched in order.
    fn unmatched_row(&self, key: Key) -> Option<usize> {
        let wanted = (u128::from_be_bytes(key), true);
        let index = self.rows.partition_point(|row| (u128::from_be_bytes(row.key), row.entry == 0) < wanted);
        self.rows.get(index).filter(|row| row.key == key).map(|_| index)
    }

    /// Turns rows that repeat a message into row errors. Among the rows with the same message, the rows that were sent
    /// are kept. If none was sent, the first failed row is kept, or else the first row.
    fn refuse_repeats(&mut self, retries_failed: bool) {
        self.rows.sort_unstable_by_key(|row| (row.message, !row.may_have_been_sent(), row.entry == 0, row.number));
        self.rows.dedup_by(|row, first| {
            let is_repeat =
                row.message == first.message && (row.entry == 0 || retries_failed && !row.may_have_been_sent());
            if is_repeat {
                let reason = format!(
                    "it gives the same person the same message as row {}; --allow-repeats sends both",
                    first.number
                );
                self.row_errors.push(RowError { number: row.number, reason });
            }
            is_repeat
        });
    }

    /// Returns an error if sending the new rows might give some people a second message.
    fn duplicate_risk(&self, comparison: Comparison, id_column: Option<&str>) -> Option<anyhow::Error> {
        let Comparison { found, redirected, vanished } = comparison;
        let new: Vec<u32> = self.rows.iter().filter(|row| row.entry == 0).map(|row| row.recipient).collect();
        let gone = counted(vanished.len(), "sent message");
        let others = counted(new.len(), "new one");
        match id_column {
            Some(name) if 2 * redirected > found => Some(anyhow!(
                "{redirected} rows have the `{name}` of a message that went to somebody else. For another list, add --campaign NAME"
            )),
            _ if vanished.is_empty() || new.is_empty() => None,
            // A campaign that stopped early has many new rows for other people, so the overlap is tested both ways.
            Some(_) if !is_mostly_among(&new, &vanished) && !is_mostly_among(&vanished, &new) => None,
            Some(name) => Some(anyhow!(
                "the file no longer has {gone}, and its new rows go mostly to the same people. \
                 They may have been sent before under another id, so nothing is sent.\n\
                 To go on with the same mailing, put the old values of `{name}` back, or name another column with --id-column\n\
                 To start a new mailing to every row: --campaign NAME"
            )),
            None => Some(anyhow!(
                "the file no longer has {gone}, and has {others}. If a row or the template \
                 was mended, some people would get a second message, so nothing is sent.\n\
                 To go on with the same mailing, name a column that tells the rows apart: --id-column NAME\n\
                 To start a new mailing to every row: --campaign NAME"
            )),
        }
    }

    pub fn count(&self, state: State) -> usize {
        self.rows.iter().filter(|row| row.state == state).count()
    }
}

/// Whether over half of the recipients in `some` are also in `others`. The tag zero means no recipient, and never
/// matches.
fn is_mostly_among(some: &[u32], others: &[u32]) -> bool {
    let others: HashSet<u32> = others.iter().copied().collect();
    2 * some.iter().filter(|&recipient| *recipient != 0 && others.contains(recipient)).count() > some.len()
}

/// The first four bytes of a body's key, which are enough to notice that the body has changed.
fn body_tag(&[a, b, c, d, ..]: &Key) -> u32 {
    u32::from_be_bytes([a, b, c, d])
}

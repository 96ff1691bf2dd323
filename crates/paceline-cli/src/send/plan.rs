//! Checking every row, and finding each in the ledger.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, anyhow, bail, ensure};
use paceline_queue::message::State;
use paceline_queue::ycloud::Fields;

use super::address::{self, Country};
use super::args::Args;
use super::counted;
use super::keys::{Key, RowKeys, Version1Keys, column_tag, recipient, recipient_tag};
use super::ledger::{Entry, EntryId, Ledger};
use super::source::{Source, SourceRow, ValidRow};

const MAX_ROWS: usize = 10_000_000;
/// With more, it is the wrong file or the wrong template.
const MAX_ROW_ERRORS: usize = 100_000;

/// A row, in the 48 bytes that are kept of it in memory.
pub struct PlannedRow {
    pub key: Key,
    /// The same for rows that would give one person the same message.
    message: u64,
    pub number: u32,
    /// How many rows before it have the same key.
    pub occurrence: u32,
    recipient: u32,
    /// Its [`body_tag`].
    body: u32,
    /// Zero if it has none.
    pub entry: EntryId,
    pub state: State,
    /// Whether it is bad now, and is here only in case it was sent when rows were read less strictly.
    is_invalid: bool,
    /// Whether format version 1 of the ledger would have taken its number for somebody else's.
    was_read_as_another_number: bool,
}

#[derive(Default)]
pub struct Plan {
    /// The good rows. Once they have been compared with the ledger, they are in the file's order.
    pub rows: Vec<PlannedRow>,
    /// The bad rows' numbers and faults.
    pub row_errors: Vec<(u32, String)>,
    /// The bodies that were sent under an id that has left the file, or has another body now.
    pub orphaned: HashSet<Key>,
    /// The rows that went, under format version 1 of the ledger, to another reading of their number. They are in order.
    pub misread: Vec<u32>,
    /// The keys and recipients that rows have now, by those that they had under format version 1.
    new_keys: HashMap<Key, Key>,
    new_recipients: HashMap<u32, u32>,
}

/// How the rows that have gone compare with the file.
#[derive(Default)]
struct Comparison {
    found: u64,
    /// Those that are found by their id, but have another recipient now.
    redirected: u64,
    /// The recipients of those that are no longer in the file.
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

    fn may_have_been_sent(&self) -> bool {
        self.entry != 0 && self.state != State::Failed
    }
}

impl Plan {
    pub fn read(source: &Source, ledger: &Ledger) -> Result<Self> {
        let mut plan = Self::default();
        let needs_version_1 = ledger.has_version_1_entries()?;
        source.read(&mut |SourceRow { number, row, version_1_keys }| {
            let old = needs_version_1.then(version_1_keys).flatten();
            match row {
                Ok(row) => {
                    let was_read_as_another_number = needs_version_1 && plan.record_version_1_keys(&row, old);
                    plan.rows.push(PlannedRow {
                        was_read_as_another_number,
                        ..PlannedRow::new(number, row.keys, row.message, false)
                    });
                }
                Err(error) => {
                    plan.row_errors.push((number, error));
                    plan.rows.extend(old.map(|old| PlannedRow::new(number, old.keys, number.into(), true)));
                }
            }
            ensure!(plan.rows.len() <= MAX_ROWS, "it has over {MAX_ROWS} rows");
            if let [(number, error), ..] = &plan.row_errors[..] {
                ensure!(
                    plan.row_errors.len() <= MAX_ROW_ERRORS,
                    "over {MAX_ROW_ERRORS} rows are bad, from row {number}: {error}"
                );
            }
            Ok(())
        })?;

        plan.rows.sort_unstable_by_key(|row| (u128::from_be_bytes(row.key), row.number));
        for duplicates in plan.rows.chunk_by_mut(|a, b| a.key == b.key) {
            let first = duplicates[0].number;
            for (occurrence, row) in (1..).zip(&mut duplicates[1..]) {
                row.occurrence = occurrence;
                if let Some(name) = source.id_column.as_ref().filter(|_| !row.is_invalid) {
                    plan.row_errors.push((row.number, format!("`{name}` is the same as in row {first}")));
                }
            }
        }
        plan.rows.retain(|row| row.occurrence == 0 || source.id_column.is_none());
        Ok(plan)
    }

    /// Notes what format version 1 may know a row by: as it stands, and as it stood before its number was mended.
    /// Returns whether that version would have sent it to somebody else.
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

    /// Finds each row's entry in the ledger, and makes faults of the repeats that are not allowed. If the file may hold
    /// old rows in a new form, the inner error says so: that is no time to guess.
    pub fn compare(&mut self, ledger: &Ledger, id_column: Option<&str>, args: &Args) -> Result<Result<()>> {
        let mut comparison = Comparison::default();
        let id_column = id_column.map(|name| (name, column_tag(name)));
        ledger.scan(|entry| {
            let key = match id_column.map(|(name, tag)| (name, entry.cells.iter().find(|cell| cell.starts_with(&tag))))
            {
                Some((_, Some(cell))) => *cell,
                Some((name, None)) if entry.state != State::Failed => {
                    bail!("some rows that were sent had no `{name}`; choose an --id-column that the file had then")
                }
                _ => entry.body_key,
            };
            self.match_entry(&entry, key, id_column.is_some(), &mut comparison);
            Ok(())
        })?;

        let already_sent: HashSet<u32> =
            self.rows.iter().filter(|row| row.is_invalid && row.may_have_been_sent()).map(|row| row.number).collect();
        self.row_errors.retain(|(number, _)| !already_sent.contains(number));
        self.rows.retain(|row| !row.is_invalid || row.may_have_been_sent());
        if !args.allow_repeats {
            self.refuse_repeats(args.retry_failed);
        }
        self.misread.sort_unstable();
        self.rows.sort_unstable_by_key(|row| row.number);
        self.row_errors.sort_unstable();
        Ok(self.duplicate_risk(comparison, id_column.map(|(name, _)| name)).map_or(Ok(()), Err))
    }

    fn match_entry(&mut self, entry: &Entry, key: Key, has_ids: bool, comparison: &mut Comparison) {
        let current_key = |key: Key| self.new_keys.get(&key).filter(|_| entry.is_version_1).copied().unwrap_or(key);
        let bodies = [entry.body_key, current_key(entry.body_key)];
        let new_recipient = self.new_recipients.get(&entry.recipient).filter(|_| entry.is_version_1).copied();
        let index = self.unmatched_row(key).or_else(|| self.unmatched_row(current_key(key)));
        let may_have_been_sent = entry.state != State::Failed;
        let Some(row) = index.map(|index| &mut self.rows[index]) else {
            if may_have_been_sent {
                comparison.vanished.push(new_recipient.unwrap_or(entry.recipient));
                self.orphaned.extend(bodies.into_iter().filter(|_| has_ids));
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

    /// The first row with `key` that has no entry yet. Of rows with one key, those that have an entry come first.
    fn unmatched_row(&self, key: Key) -> Option<usize> {
        let wanted = (u128::from_be_bytes(key), true);
        let index = self.rows.partition_point(|row| (u128::from_be_bytes(row.key), row.entry == 0) < wanted);
        self.rows.get(index).filter(|row| row.key == key).map(|_| index)
    }

    /// Of the rows with one message, those that have gone stay, or else the first that has failed, or else the first.
    fn refuse_repeats(&mut self, retries_failed: bool) {
        self.rows.sort_unstable_by_key(|row| (row.message, !row.may_have_been_sent(), row.entry == 0, row.number));
        self.rows.dedup_by(|row, first| {
            let is_repeat =
                row.message == first.message && (row.entry == 0 || retries_failed && !row.may_have_been_sent());
            if is_repeat {
                let error = format!(
                    "it gives the same person the same message as row {}; --allow-repeats sends both",
                    first.number
                );
                self.row_errors.push((row.number, error));
            }
            is_repeat
        });
    }

    /// Why sending the new rows might give some people a second message.
    fn duplicate_risk(&self, comparison: Comparison, id_column: Option<&str>) -> Option<anyhow::Error> {
        let Comparison { found, redirected, vanished } = comparison;
        let new: Vec<u32> = self.rows.iter().filter(|row| row.entry == 0).map(|row| row.recipient).collect();
        let (gone, others) = (counted(vanished.len(), "sent message"), counted(new.len(), "new one"));
        match id_column {
            Some(name) if 2 * redirected > found => Some(anyhow!(
                "{redirected} rows have the `{name}` of a message that went to somebody else. For another list, add --campaign NAME"
            )),
            _ if vanished.is_empty() || new.is_empty() => None,
            // A campaign that was stopped early has many new rows for other people, so it counts both ways.
            Some(name) => (is_mostly_among(&new, &vanished) || is_mostly_among(&vanished, &new)).then(|| anyhow!(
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

/// Whether over half of some recipients are among `others`. Zero stands for none.
fn is_mostly_among(some: &[u32], others: &[u32]) -> bool {
    let others: HashSet<u32> = others.iter().copied().collect();
    2 * some.iter().filter(|&recipient| *recipient != 0 && others.contains(recipient)).count() > some.len()
}

/// Tells whether a body has changed.
fn body_tag(&[a, b, c, d, ..]: &Key) -> u32 {
    u32::from_be_bytes([a, b, c, d])
}

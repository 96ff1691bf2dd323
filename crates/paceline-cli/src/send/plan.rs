//! Checking every row, and working out which are still to go.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use paceline_core::plans::Plans;
use paceline_queue::message::State;
use paceline_queue::ycloud::Fields;

use super::ledger::{Entry, EntryId, Ledger, Prepared};
use super::source::{Key, Row, Source, column_tag, key_of};

const MAX_ROWS: usize = 10_000_000;
/// With more, it is the wrong file or the wrong template.
const MAX_FAULTS: usize = 100_000;
/// Past this many senders and recipients, the estimate of the time leaves the rest out.
const MAX_SCOPES: usize = 50_000;

/// A row, in the 40 bytes that are kept of it in memory.
pub struct Planned {
    key: Key,
    pub number: u32,
    /// How many rows before it have the same key.
    occurrence: u32,
    /// With `--id-column`, its [`recipient_tag`].
    recipient: u32,
    /// Its [`body_tag`].
    body: u32,
    /// Zero if it has none.
    pub entry: EntryId,
    pub state: State,
}

pub struct Plan {
    /// The good rows, in the file's order.
    pub rows: Vec<Planned>,
    /// The bad rows' numbers and faults.
    pub faults: Vec<(u32, String)>,
    /// The bodies that were sent under an id that has left the file, or has another body now.
    orphaned: HashSet<Key>,
}

/// The rows to send in this run, kept on disk so that the file may change meanwhile.
pub struct Work {
    pub count: u64,
    /// How long the policy's limits make it take.
    pub duration: Duration,
    spool: BufReader<File>,
}

impl Plan {
    pub fn check(source: &Source) -> Result<Self> {
        let (mut rows, mut faults) = (Vec::new(), Vec::new());
        source.read(&mut |number, row| {
            match row {
                Ok(Row { key, body_key, body, .. }) => {
                    let recipient = source
                        .id_column
                        .as_ref()
                        .and_then(|_| Fields::of(body))
                        .map_or(0, |fields| recipient_tag(&fields));
                    let body = body_tag(&body_key);
                    rows.push(Planned { key, number, occurrence: 0, recipient, body, entry: 0, state: State::Waiting })
                }
                Err(fault) => faults.push((number, fault)),
            }
            ensure!(rows.len() <= MAX_ROWS, "it has over {MAX_ROWS} rows");
            ensure!(
                faults.len() <= MAX_FAULTS,
                "over {MAX_FAULTS} rows are bad, from row {}: {}",
                faults[0].0,
                faults[0].1
            );
            Ok(())
        })?;

        rows.sort_unstable_by_key(|row| (u128::from_be_bytes(row.key), row.number));
        for twins in rows.chunk_by_mut(|a, b| a.key == b.key) {
            let first = twins[0].number;
            for (occurrence, row) in (1..).zip(&mut twins[1..]) {
                row.occurrence = occurrence;
                faults.extend(
                    source.id_column.iter().map(|name| (row.number, format!("`{name}` is the same as in row {first}"))),
                );
            }
        }
        rows.retain(|row| row.occurrence == 0 || source.id_column.is_none());
        faults.sort_unstable();
        Ok(Self { rows, faults, orphaned: HashSet::new() })
    }

    /// Finds each row's entry in the ledger. It refuses to guess when the file may hold old rows in a new form.
    pub fn compare(&mut self, ledger: &Ledger, id_column: Option<&str>) -> Result<()> {
        let (mut vanished, mut found, mut redirected) = (0, 0, 0);
        let id_column = id_column.map(|name| (name, column_tag(name)));
        ledger.scan(|Entry { id, state, body_key, recipient, cells }| {
            let has_gone = state != State::Failed;
            let key = match id_column.map(|(name, tag)| (name, cells.iter().find(|cell| cell.starts_with(&tag)))) {
                Some((_, Some(cell))) => *cell,
                Some((name, None)) if has_gone => {
                    bail!("some rows that were sent had no `{name}`; choose an --id-column that the file had then")
                }
                _ => body_key,
            };
            // Of rows with one key, those that have an entry come first.
            let next = self.rows.partition_point(|row| {
                (u128::from_be_bytes(row.key), row.entry == 0) < (u128::from_be_bytes(key), true)
            });
            match self.rows.get_mut(next).filter(|row| row.key == key) {
                Some(row) => {
                    (row.entry, row.state) = (id, state);
                    found += u64::from(has_gone);
                    redirected += u64::from(has_gone && row.recipient != recipient);
                    self.orphaned.extend((has_gone && row.body != body_tag(&body_key)).then_some(body_key));
                }
                None if has_gone && id_column.is_some() => _ = self.orphaned.insert(body_key),
                None => vanished += u64::from(has_gone),
            }
            Ok(())
        })?;
        self.rows.sort_unstable_by_key(|row| row.number);
        if let Some((name, _)) = id_column.filter(|_| 2 * redirected > found) {
            bail!(
                "{redirected} rows have the `{name}` of a message that went to somebody else. For another list, add --campaign NAME"
            );
        }

        let new = self.rows.iter().filter(|row| row.entry == 0).count();
        if vanished > 0 && new > 0 {
            bail!(
                "{vanished} messages that were sent are no longer in the file, and {new} others are. If a row or the template \
                 was mended, some people would get a second message, so nothing is sent.\n\
                 To go on with the same mailing, name a column that tells the rows apart: --id-column NAME\n\
                 To start a new mailing to every row: --campaign NAME"
            );
        }
        Ok(())
    }

    pub fn count(&self, state: State) -> usize {
        self.rows.iter().filter(|row| row.state == state).count()
    }

    /// Reads the file again, for the first `limit` rows that are still to go.
    pub fn prepare(
        &self,
        source: &Source,
        campaign: &str,
        retry_failed: bool,
        limit: Option<u64>,
        spool: File,
    ) -> Result<Work> {
        let is_due = |(_, row): &(usize, &Planned)| row.entry == 0 || retry_failed && row.state == State::Failed;
        let mut due = self
            .rows
            .iter()
            .enumerate()
            .filter(is_due)
            .take(limit.map_or(usize::MAX, |limit| limit as usize))
            .peekable();
        let (mut spool, mut count, mut loads, plans) =
            (BufWriter::with_capacity(1 << 18, spool), 0, HashMap::new(), Plans::default());
        if due.peek().is_some() {
            source.read(&mut |number, row| {
                let Some((index, planned)) = due.next_if(|(_, planned)| planned.number == number) else {
                    return Ok(());
                };
                let row =
                    row.ok().filter(|row| row.key == planned.key).context("it changed while it was being read")?;
                ensure!(
                    !self.orphaned.contains(&row.body_key),
                    "row {number} was sent before under another id; have the ids changed?"
                );
                for part in row.classified.claim(&row.classified.route.pace, &plans).parts {
                    let name = (part.allowance.id, part.key);
                    if !part.allowance.limits.is_empty() && (loads.len() < MAX_SCOPES || loads.contains_key(&name)) {
                        loads.entry(name).or_insert_with(|| (part.allowance.clone(), 0)).1 +=
                            u64::from(row.classified.route.cost);
                    }
                }
                count += 1;
                let bytes = postcard::to_stdvec(&prepared(index, planned, &row, campaign)?)?;
                Ok([&(bytes.len() as u32).to_le_bytes(), &bytes[..]]
                    .iter()
                    .try_for_each(|part| spool.write_all(part))?)
            })?;
            ensure!(due.peek().is_none(), "{} changed while it was being read", source.path.display());
        }
        let mut spool = spool.into_inner().map_err(|error| error.into_error())?;
        spool.rewind()?;
        let times =
            loads.values().flat_map(|(allowance, units)| allowance.limits.iter().map(|limit| limit.time_for(*units)));
        Ok(Work { count, duration: times.max().unwrap_or_default(), spool: BufReader::new(spool) })
    }
}

/// Tells whether a body has changed.
fn body_tag(&[a, b, c, d, ..]: &Key) -> u32 {
    u32::from_be_bytes([a, b, c, d])
}

/// Tells recipients apart without keeping them. Zero if the body has no `to`.
fn recipient_tag(fields: &Fields) -> u32 {
    fields.text("to").map_or(0, |to| u32::from_be_bytes(column_tag(&to)))
}

/// A body without an `externalId` gets one that is the same in every run.
fn prepared(index: usize, planned: &Planned, row: &Row, campaign: &str) -> Result<Prepared> {
    let fields = Fields::of(row.body).context("a checked body is a JSON object")?;
    let (external_id, body) = match fields.text("externalId") {
        Some(own) => (own, row.body.into()),
        None => {
            let id = format!(
                "pl-{}",
                hex::encode(&key_of(&[campaign.as_bytes(), &row.key, &planned.occurrence.to_be_bytes()])[..12])
            );
            let body = fields.with(&[("externalId", &id)]);
            (id, body)
        }
    };
    let replaces = Some(planned.entry).filter(|&entry| entry != 0);
    Ok(Prepared {
        index: index as u32,
        replaces,
        body_key: row.body_key,
        recipient: recipient_tag(&fields),
        cells: (row.cells)(),
        external_id,
        body: String::from_utf8(body)?,
    })
}

impl Work {
    /// Up to `count` more rows.
    pub fn take(&mut self, count: usize) -> Result<Vec<Prepared>> {
        let mut rows = Vec::new();
        while rows.len() < count && !self.spool.fill_buf()?.is_empty() {
            let mut length = [0; 4];
            std::io::Read::read_exact(&mut self.spool, &mut length)?;
            let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
            std::io::Read::read_exact(&mut self.spool, &mut bytes)?;
            rows.push(postcard::from_bytes(&bytes)?);
        }
        Ok(rows)
    }
}

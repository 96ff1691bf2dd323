//! The spool is a temporary file that holds the rows to send in this run, as length-prefixed records. Spooling keeps
//! large campaigns out of memory, and lets the user edit the input file while a run is in progress.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use paceline_core::plans::Plans;
use paceline_core::request::Fields;
use paceline_queue::message::State;

use super::Args;
use super::keys::key_of;
use super::ledger::PreparedRow;
use super::plan::{Plan, PlannedRow};
use super::source::{Source, SourceRow, ValidRow};

/// The time estimate tracks at most this many keys, such as senders or recipients, for each quota.
const MAX_SCOPES: usize = 50_000;

pub struct Spool {
    /// The number of rows that were spooled.
    pub count: u64,
    /// The estimated time to send all the rows at the policy's limits.
    pub duration: Duration,
    file: BufReader<File>,
}

impl Spool {
    /// Reads the input a second time, and writes the rows that are still due to the temporary file.
    pub fn prepare(args: &Args, source: &Source, plan: &Plan, file: File) -> Result<Self> {
        let is_due =
            |(_, row): &(usize, &PlannedRow)| row.entry == 0 || args.retry_failed && row.state == State::Failed;
        let limit = args.limit.map_or(usize::MAX, |limit| limit as usize);
        let mut due = plan.rows.iter().enumerate().filter(is_due).take(limit).peekable();
        let mut file = BufWriter::with_capacity(1 << 18, file);
        let mut count = 0;
        // For each quota and each of its keys, this holds the limits and the total cost of the rows.
        let mut loads = HashMap::<_, HashMap<_, _>>::new();
        let plans = Plans::default();
        if due.peek().is_some() {
            source.read(&mut |SourceRow { number, row, .. }| {
                let Some((index, planned)) = due.next_if(|(_, planned)| planned.number == number) else {
                    return Ok(());
                };
                let row =
                    row.ok().filter(|row| row.keys.key == planned.key).context("it changed while it was being read")?;
                ensure!(
                    !plan.orphaned.contains(&row.keys.body),
                    "row {number} was sent before under another id; have the ids changed?"
                );
                let claim = row.classified.claim(&row.classified.route.pace, &plans).capped();
                for part in claim.parts.into_iter().filter(|part| !part.limit_set.limits.is_empty()) {
                    let scopes = loads.entry(part.limit_set.id).or_default();
                    if scopes.len() < MAX_SCOPES || scopes.contains_key(&part.key) {
                        let (_, units) = scopes.entry(part.key).or_insert_with(|| (part.limit_set.clone(), 0));
                        *units += u64::from(part.cost);
                    }
                }
                count += 1;
                let bytes = postcard::to_stdvec(&prepare_row(index, planned, &row, &args.campaign)?)?;
                file.write_all(&(bytes.len() as u32).to_le_bytes())?;
                Ok(file.write_all(&bytes)?)
            })?;
            ensure!(due.peek().is_none(), "{} changed while it was being read", source.path.display());
        }
        let mut file = file.into_inner().map_err(|error| error.into_error())?;
        file.rewind()?;
        let scopes = loads.values().flat_map(HashMap::values);
        let times = scopes.flat_map(|(limit_set, units)| limit_set.limits.iter().map(|limit| limit.time_for(*units)));
        Ok(Self { count, duration: times.max().unwrap_or_default(), file: BufReader::new(file) })
    }

    /// Reads up to `count` more rows from the spool.
    pub fn take(&mut self, count: usize) -> Result<Vec<PreparedRow>> {
        let mut rows = Vec::new();
        while rows.len() < count && !self.file.fill_buf()?.is_empty() {
            let mut length = [0; 4];
            self.file.read_exact(&mut length)?;
            let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
            self.file.read_exact(&mut bytes)?;
            rows.push(postcard::from_bytes(&bytes)?);
        }
        Ok(rows)
    }
}

/// Converts a row for the spool. A body without an `externalId` is given an id that is the same in every run.
fn prepare_row(index: usize, planned: &PlannedRow, row: &ValidRow, campaign: &str) -> Result<PreparedRow> {
    let fields = Fields::of(row.body).context("a checked body is a JSON object")?;
    let (external_id, body) = match fields.text("externalId") {
        Some(own) => (own, row.body.into()),
        None => {
            let digest = key_of(&[campaign.as_bytes(), &row.keys.key, &planned.occurrence.to_be_bytes()]);
            let id = format!("pl-{}", hex::encode(&digest[..12]));
            let body = fields.with(&[("externalId", &id)]);
            (id, body)
        }
    };
    Ok(PreparedRow {
        index: index as u32,
        replaces: (planned.entry != 0).then_some(planned.entry),
        body_key: row.keys.body,
        recipient: row.keys.recipient,
        cells: (row.cells)(),
        external_id,
        body: String::from_utf8(body)?,
    })
}

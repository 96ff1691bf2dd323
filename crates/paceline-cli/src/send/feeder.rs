//! Keeping the queue supplied with a few seconds of rows, and noting what becomes of them.
//!
//! The pacing and the retries are the queue's. Handing over no more than it needs is what makes stopping quick, and
//! an edited file safe: the few rows that wait there are simply withdrawn.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use http::request::Parts;
use paceline_queue::drain::Hold;
use paceline_queue::message::{Change, State};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::client::QueueClient;
use super::ledger::{EntryId, EntryOutcome, Ledger, OpenEntry, PreparedRow};
use super::plan::Plan;
use super::progress::Progress;
use super::spool::Spool;

const POLL_INTERVAL: Duration = Duration::from_millis(150);
/// How many rows are in the queue at once: this long a supply, within these bounds.
const WINDOW_SECONDS: f64 = 1.5;
const SUPPLY: (usize, usize) = (512, 8_192);
const MAX_CONCURRENT_SUBMITS: usize = 64;
/// Another's queue may have forgotten an `Idempotency-Key` that is older.
const IDEMPOTENCY_KEY_TTL_SECONDS: i64 = 86_400;

pub struct Feeder<'f> {
    ledger: &'f mut Ledger,
    client: &'f QueueClient,
    open: Vec<OpenEntry>,
    /// The entries closed since the plan was last brought up to date.
    closed: Vec<(EntryId, EntryOutcome)>,
    /// Each open entry's place in the plan.
    plan_indexes: HashMap<EntryId, u32>,
    /// Whether the queue may have forgotten what it has sent, so that a message it calls unsent may have gone.
    queue_may_be_stale: bool,
}

impl<'f> Feeder<'f> {
    /// Takes back what an interrupted run left in the queue, and finds out what became of the rest.
    pub async fn resume(ledger: &'f mut Ledger, client: &'f QueueClient, queue_may_be_stale: bool) -> Result<()> {
        let entries = ledger.open_entries()?;
        let ids: Vec<&str> = entries.iter().filter_map(|entry| entry.message_id.as_deref()).collect();
        let found = client.look_up(&ids, false).await?;
        let status = |entry: &OpenEntry| Some(found.get(entry.message_id.as_ref()?)?.status);
        // After a rekey, the queue shows this key the messages of the one that it has replaced.
        let mut queues: HashSet<String> =
            entries.iter().filter(|entry| status(entry).is_some()).map(|entry| entry.queue.clone()).collect();
        queues.insert(client.name.clone());
        let is_findable =
            |entry: &OpenEntry| match client.is_embedded() && QueueClient::embedded_account(&entry.queue).is_some() {
                true => true,
                false => {
                    queues.contains(&entry.queue)
                        && (entry.message_id.is_some() || entry.age_in_seconds < IDEMPOTENCY_KEY_TTL_SECONDS)
                }
            };
        let may_have_changed =
            |entry: &OpenEntry| !entry.has_failed || status(entry).is_some_and(|state| state != State::Failed);
        let (open, lost): (Vec<OpenEntry>, Vec<OpenEntry>) =
            entries.into_iter().filter(may_have_changed).partition(is_findable);
        if let Some(OpenEntry { queue, .. }) =
            lost.iter().find(|entry| entry.age_in_seconds < IDEMPOTENCY_KEY_TTL_SECONDS)
        {
            bail!(
                "an interrupted run left rows with {queue}. Run it once more with the same --via and key, or move them \
                 to this key with `paceline queue rekey`; after a day, they count as unknown"
            );
        }
        ledger.update(&[], &lost.iter().map(|entry| (entry.id, unknown_outcome())).collect::<Vec<_>>())?;
        let (queued, unconfirmed) = open.into_iter().partition(|entry| entry.message_id.is_some());
        let mut feeder = Self { open: queued, queue_may_be_stale, ..Self::new(ledger, client) };
        feeder.reconcile_unconfirmed(unconfirmed).await?;
        feeder.withdraw().await
    }

    pub fn new(ledger: &'f mut Ledger, client: &'f QueueClient) -> Self {
        Self {
            ledger,
            client,
            open: Vec::new(),
            closed: Vec::new(),
            plan_indexes: HashMap::new(),
            queue_may_be_stale: false,
        }
    }

    /// The fate of a row that the queue says it has not sent.
    fn unsent(&self) -> EntryOutcome {
        let note = Some("its queue was lost or restored, and may have sent it before".into());
        if self.queue_may_be_stale { EntryOutcome { note, ..unknown_outcome() } } else { EntryOutcome::default() }
    }

    /// Sends until the work is done, `stop` is set, or something stands in the way. Then nothing is left waiting.
    pub async fn run(
        &mut self,
        plan: &mut Plan,
        spool: &mut Spool,
        head: &Parts,
        progress: &mut Progress,
        stop: &CancellationToken,
    ) -> Result<()> {
        let fed = self.supply(plan, spool, head, progress, stop).await;
        let withdrawn = self.withdraw().await;
        self.apply_outcomes(plan, progress);
        fed.and(withdrawn)
    }

    async fn supply(
        &mut self,
        plan: &mut Plan,
        spool: &mut Spool,
        head: &Parts,
        progress: &mut Progress,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (mut window, mut polled_at) = (SUPPLY.0, Instant::now());
        while !stop.is_cancelled() {
            let rows = spool.take(window.saturating_sub(self.open.len()))?;
            if rows.is_empty() && self.open.is_empty() {
                break;
            }
            let entries = self.ledger.insert(&rows, &self.client.name)?;
            for (row, entry) in rows.iter().zip(&entries) {
                let planned = &mut plan.rows[row.index as usize];
                (planned.entry, planned.state) = (entry.id, State::Waiting);
                self.plan_indexes.insert(entry.id, row.index);
            }
            self.submit(head, rows.into_iter().zip(entries), stop).await?;
            stop.run_until_cancelled(sleep(POLL_INTERVAL.saturating_sub(polled_at.elapsed()))).await;
            if stop.is_cancelled() {
                break;
            }

            let hold = self.poll(false).await?;
            let rate =
                self.closed.len() as f64 / std::mem::replace(&mut polled_at, Instant::now()).elapsed().as_secs_f64();
            window = ((rate * WINDOW_SECONDS) as usize).max(window * 9 / 10).clamp(SUPPLY.0, SUPPLY.1);
            self.apply_outcomes(plan, progress);
            match hold {
                Some(Hold::Halted(reason)) => bail!("the provider refuses this account: {reason}"),
                hold => progress.show(hold),
            }
        }
        Ok(())
    }

    /// Rows to one recipient go in one after another, to keep their order.
    async fn submit(
        &mut self,
        head: &Parts,
        rows: impl Iterator<Item = (PreparedRow, OpenEntry)>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (client, failure) = (self.client, OnceCell::new());
        let submit_chain = async |chain: Vec<(PreparedRow, OpenEntry)>| {
            let mut entries = Vec::new();
            for (row, mut entry) in chain {
                if failure.get().is_none() && !stop.is_cancelled() {
                    entry.message_id = client
                        .submit(head, &entry.idempotency_key, row.body)
                        .await
                        .map_err(|error| failure.set(error))
                        .ok();
                }
                entries.push(entry);
            }
            entries
        };
        let entries = stream::iter(group_by_recipient(rows))
            .map(submit_chain)
            .buffer_unordered(MAX_CONCURRENT_SUBMITS)
            .concat()
            .await;
        let (queued, unconfirmed): (Vec<_>, _) = entries.into_iter().partition(|entry| entry.message_id.is_some());
        self.ledger.update(&queued, &[])?;
        self.open.extend(queued);
        let confirmed = self.reconcile_unconfirmed(unconfirmed).await;
        failure.into_inner().map_or(confirmed, Err)
    }

    /// Asks the queue whether it has the entries that it never answered for, and forgets those that it has not.
    async fn reconcile_unconfirmed(&mut self, entries: Vec<OpenEntry>) -> Result<()> {
        let ids = self
            .client
            .ids_by_idempotency_key(&entries.iter().map(|entry| entry.idempotency_key.as_str()).collect::<Vec<_>>())
            .await?;
        let entries = entries.into_iter().zip(ids).map(|(entry, message_id)| OpenEntry { message_id, ..entry });
        let (queued, unsent): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.message_id.is_some());
        let unsent: Vec<_> = unsent.iter().map(|entry| (entry.id, self.unsent())).collect();
        self.ledger.update(&queued, &unsent)?;
        self.open.extend(queued);
        self.closed.extend(unsent);
        Ok(())
    }

    /// Closes the entries whose messages have finished. Returns what holds the others back.
    async fn poll(&mut self, withdraw: bool) -> Result<Option<Hold>> {
        let ids: Vec<&str> = self.open.iter().filter_map(|entry| entry.message_id.as_deref()).collect();
        let (mut found, mut closed, mut hold) = (self.client.look_up(&ids, withdraw).await?, Vec::new(), None);
        let unsent = self.unsent();
        self.open.retain(|entry| {
            let outcome = match entry.message_id.as_ref().and_then(|id| found.remove(id)) {
                None => unknown_outcome(),
                Some(message) if message.status.is_in_line() => {
                    hold = hold.take().filter(|hold| matches!(hold, Hold::Halted(_))).or(message.held_by);
                    return true;
                }
                // A run withdraws its own rows when it stops, and those are still to be sent.
                Some(message)
                    if matches!(message.status, State::Cancelled | State::Expired)
                        && message.note.as_deref() != Some(Change::CANCELLED_NOTE) =>
                {
                    unsent.clone()
                }
                Some(message) => {
                    EntryOutcome { state: Some(message.status), provider_id: message.provider_id, note: message.note }
                }
            };
            closed.push((entry.id, outcome));
            false
        });
        self.ledger.update(&[], &closed)?;
        self.closed.extend(closed);
        Ok(hold)
    }

    /// Cancels what is waiting, and waits for what is on its way.
    async fn withdraw(&mut self) -> Result<()> {
        // From the back, so that nothing overtakes a withdrawn message to the same recipient.
        self.open.sort_unstable_by_key(|entry| Reverse(entry.id));
        self.poll(true).await?;
        while !self.open.is_empty() {
            sleep(POLL_INTERVAL).await;
            self.poll(true).await?;
        }
        Ok(())
    }

    fn apply_outcomes(&mut self, plan: &mut Plan, progress: &mut Progress) {
        for (entry, outcome) in self.closed.drain(..) {
            let Some(place) = self.plan_indexes.remove(&entry) else { continue };
            let row = &mut plan.rows[place as usize];
            (row.entry, row.state) = outcome.state.map_or((0, State::Waiting), |state| (entry, state));
            outcome.state.inspect(|&state| progress.add(state));
        }
    }
}

/// Each recipient's rows, in their order.
fn group_by_recipient(rows: impl Iterator<Item = (PreparedRow, OpenEntry)>) -> Vec<Vec<(PreparedRow, OpenEntry)>> {
    let (mut group_by_recipient, mut by_recipient) = (Vec::new(), HashMap::new());
    for row @ (_, OpenEntry { id, recipient, .. }) in rows {
        let chain =
            *by_recipient.entry(Some(recipient).filter(|&tag| tag != 0).ok_or(id)).or_insert(group_by_recipient.len());
        group_by_recipient.resize_with(group_by_recipient.len().max(chain + 1), Vec::new);
        group_by_recipient[chain].push(row);
    }
    group_by_recipient
}

fn unknown_outcome() -> EntryOutcome {
    EntryOutcome {
        state: Some(State::Unknown),
        provider_id: None,
        note: Some("the queue no longer knows of it".into()),
    }
}

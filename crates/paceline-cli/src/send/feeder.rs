//! Submits rows to the queue through a sliding window, and records the outcome of each row in the ledger.
//!
//! The queue does the pacing and the retries. The window holds only enough rows to keep the queue busy, so a run stops
//! quickly: it withdraws the few rows that are waiting, and the user may then edit the file. Every row is in the ledger
//! before the queue sees it.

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
/// The window, which is the number of rows in the queue at once, covers this many seconds at the measured rate.
const WINDOW_SECONDS: f64 = 1.5;
const MIN_WINDOW: usize = 512;
const MAX_WINDOW: usize = 8_192;
const MAX_CONCURRENT_SUBMITS: usize = 64;
/// The queue of a running `pace` may have forgotten an `Idempotency-Key` that is older than this.
const IDEMPOTENCY_KEY_TTL_SECONDS: i64 = 86_400;

/// Tracks the rows that are in the queue, from their submission to their outcome.
pub struct Feeder<'f> {
    ledger: &'f mut Ledger,
    client: &'f QueueClient,
    open: Vec<OpenEntry>,
    /// The entries closed since the plan was last brought up to date.
    closed: Vec<(EntryId, EntryOutcome)>,
    /// The index in the plan of each open entry's row.
    plan_indexes: HashMap<EntryId, u32>,
    /// Whether the queue was lost or restored, so that a message which it reports as unsent may have been sent.
    queue_may_be_stale: bool,
}

impl<'f> Feeder<'f> {
    /// Recovers from an interrupted run: withdraws the rows that still wait in the queue, and records the outcomes of
    /// the others.
    pub async fn resume(ledger: &'f mut Ledger, client: &'f QueueClient, queue_may_be_stale: bool) -> Result<()> {
        let entries = ledger.open_entries()?;
        let ids: Vec<&str> = entries.iter().filter_map(|entry| entry.message_id.as_deref()).collect();
        let found = client.look_up(&ids, false).await?;
        let status = |entry: &OpenEntry| Some(found.get(entry.message_id.as_ref()?)?.status);
        // After a rekey, the current key can see the messages that were queued under the key that it replaced.
        let mut queues: HashSet<String> =
            entries.iter().filter(|entry| status(entry).is_some()).map(|entry| entry.queue.clone()).collect();
        queues.insert(client.name.clone());
        let is_findable = |entry: &OpenEntry| {
            let is_in_embedded_queue = client.is_embedded() && QueueClient::embedded_account(&entry.queue).is_some();
            let has_usable_id = entry.message_id.is_some() || entry.age_in_seconds < IDEMPOTENCY_KEY_TTL_SECONDS;
            is_in_embedded_queue || (queues.contains(&entry.queue) && has_usable_id)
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
        let lost: Vec<_> = lost.iter().map(|entry| (entry.id, unknown_outcome())).collect();
        ledger.update(&[], &lost)?;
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

    /// The outcome to record for a row that the queue reports as not sent.
    fn unsent_outcome(&self) -> EntryOutcome {
        if self.queue_may_be_stale {
            EntryOutcome {
                note: Some("its queue was lost or restored, and may have sent it before".into()),
                ..unknown_outcome()
            }
        } else {
            EntryOutcome::default()
        }
    }

    /// Sends until the spool is empty, `stop` is cancelled, or an error occurs. In every case, it then withdraws the
    /// rows that still wait in the queue.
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

    /// Alternately fills the window and polls the queue for outcomes.
    async fn supply(
        &mut self,
        plan: &mut Plan,
        spool: &mut Spool,
        head: &Parts,
        progress: &mut Progress,
        stop: &CancellationToken,
    ) -> Result<()> {
        let mut window = MIN_WINDOW;
        let mut polled_at = Instant::now();
        let failed = self.ledger.open_entries()?.into_iter().filter(|entry| entry.has_failed);
        let mut failed: HashMap<EntryId, OpenEntry> = failed.map(|entry| (entry.id, entry)).collect();
        while !stop.is_cancelled() {
            let rows = spool.take(window.saturating_sub(self.open.len()))?;
            if rows.is_empty() && self.open.is_empty() {
                break;
            }
            let rows = self.supersede_failed(rows, &mut failed).await?;
            let entries = self.ledger.insert(&rows, &self.client.name)?;
            for (row, entry) in rows.iter().zip(&entries) {
                let planned = &mut plan.rows[row.index as usize];
                planned.entry = entry.id;
                planned.state = State::Waiting;
                self.plan_indexes.insert(entry.id, row.index);
            }
            self.submit(head, rows.into_iter().zip(entries), stop).await?;
            stop.run_until_cancelled(sleep(POLL_INTERVAL.saturating_sub(polled_at.elapsed()))).await;
            if stop.is_cancelled() {
                break;
            }

            let hold = self.poll(false).await?;
            let rate = self.closed.len() as f64 / polled_at.elapsed().as_secs_f64();
            polled_at = Instant::now();
            // The window grows at once, but shrinks by at most a tenth for each poll.
            window = ((rate * WINDOW_SECONDS) as usize).max(window * 9 / 10).clamp(MIN_WINDOW, MAX_WINDOW);
            self.apply_outcomes(plan, progress);
            match hold {
                Some(Hold::Halted(reason)) => bail!("the provider refuses this account: {reason}"),
                hold => progress.show(hold),
            }
        }
        Ok(())
    }

    /// Cancels the failed message of each row that is being retried, so that an operator's retry cannot send it too.
    /// Returns the rows to submit. If an operator has got to a message first, its row follows that message instead.
    async fn supersede_failed(
        &mut self,
        rows: Vec<PreparedRow>,
        failed: &mut HashMap<EntryId, OpenEntry>,
    ) -> Result<Vec<PreparedRow>> {
        let ids: Vec<&str> = rows.iter().filter_map(|row| failed.get(&row.replaces?)?.message_id.as_deref()).collect();
        let found = self.client.supersede(&ids).await?;
        let is_taken_over = |entry: &OpenEntry| {
            let message = entry.message_id.as_ref().and_then(|id| found.get(id));
            message.is_some_and(|message| message.note.as_deref() != Some(Change::SUPERSEDED_NOTE))
        };
        let mut to_submit = Vec::new();
        for row in rows {
            match row.replaces.and_then(|id| failed.remove(&id)).filter(is_taken_over) {
                Some(entry) => {
                    self.plan_indexes.insert(entry.id, row.index);
                    self.open.push(entry);
                }
                None => to_submit.push(row),
            }
        }
        Ok(to_submit)
    }

    /// Submits rows concurrently, except that the rows for one recipient are submitted in order. No further submission
    /// starts after the first error.
    async fn submit(
        &mut self,
        head: &Parts,
        rows: impl Iterator<Item = (PreparedRow, OpenEntry)>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let client = self.client;
        let failure = OnceCell::new();
        let submit_chain = async |chain: Vec<(PreparedRow, OpenEntry)>| {
            let mut entries = Vec::new();
            for (row, mut entry) in chain {
                if failure.get().is_none() && !stop.is_cancelled() {
                    match client.submit(head, &entry.idempotency_key, row.body).await {
                        Ok(message_id) => entry.message_id = Some(message_id),
                        Err(error) => {
                            failure.get_or_init(|| error);
                        }
                    }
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

    /// Looks up, by idempotency key, the entries whose submission was never acknowledged. An entry that the queue has
    /// stays open, and the others are closed as unsent.
    async fn reconcile_unconfirmed(&mut self, entries: Vec<OpenEntry>) -> Result<()> {
        let keys: Vec<&str> = entries.iter().map(|entry| entry.idempotency_key.as_str()).collect();
        let ids = self.client.ids_by_idempotency_key(&keys).await?;
        let entries = entries.into_iter().zip(ids).map(|(entry, message_id)| OpenEntry { message_id, ..entry });
        let (queued, unsent): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.message_id.is_some());
        let unsent: Vec<_> = unsent.iter().map(|entry| (entry.id, self.unsent_outcome())).collect();
        self.ledger.update(&queued, &unsent)?;
        self.open.extend(queued);
        self.closed.extend(unsent);
        Ok(())
    }

    /// Closes the entries whose messages have finished, and returns the reason that the others are held, if any.
    async fn poll(&mut self, withdraw: bool) -> Result<Option<Hold>> {
        let ids: Vec<&str> = self.open.iter().filter_map(|entry| entry.message_id.as_deref()).collect();
        let mut found = self.client.look_up(&ids, withdraw).await?;
        let mut closed = Vec::new();
        let mut hold = None;
        let unsent = self.unsent_outcome();
        self.open.retain(|entry| {
            let outcome = match entry.message_id.as_ref().and_then(|id| found.remove(id)) {
                None => unknown_outcome(),
                Some(message) if message.status.is_in_backlog() => {
                    // A halt ends the run, so no other hold may replace it.
                    if !matches!(hold, Some(Hold::Halted(_))) {
                        hold = message.held_by;
                    }
                    return true;
                }
                // A message that expired or that a run withdrew is still due, unlike a message that a user cancelled.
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

    /// Cancels the messages that are waiting, and waits for the messages in flight to finish.
    async fn withdraw(&mut self) -> Result<()> {
        // The newest messages are cancelled first, so that none overtakes a withdrawn message to the same recipient.
        self.open.sort_unstable_by_key(|entry| Reverse(entry.id));
        self.poll(true).await?;
        while !self.open.is_empty() {
            sleep(POLL_INTERVAL).await;
            self.poll(true).await?;
        }
        Ok(())
    }

    /// Applies the outcomes of the newly closed entries to the plan and to the progress bar.
    fn apply_outcomes(&mut self, plan: &mut Plan, progress: &mut Progress) {
        for (entry, outcome) in self.closed.drain(..) {
            let Some(index) = self.plan_indexes.remove(&entry) else { continue };
            let row = &mut plan.rows[index as usize];
            if let Some(state) = outcome.state {
                row.entry = entry;
                row.state = state;
                progress.add(state);
            } else {
                row.entry = 0;
                row.state = State::Waiting;
            }
        }
    }
}

/// Groups rows by recipient, in their original order. A row without a recipient forms a group by itself.
fn group_by_recipient(rows: impl Iterator<Item = (PreparedRow, OpenEntry)>) -> Vec<Vec<(PreparedRow, OpenEntry)>> {
    let mut groups: Vec<Vec<_>> = Vec::new();
    let mut group_of_recipient = HashMap::new();
    for (row, entry) in rows {
        let index = match entry.recipient {
            0 => groups.len(),
            recipient => *group_of_recipient.entry(recipient).or_insert(groups.len()),
        };
        if index == groups.len() {
            groups.push(Vec::new());
        }
        groups[index].push((row, entry));
    }
    groups
}

/// The outcome of a row whose message can no longer be found.
fn unknown_outcome() -> EntryOutcome {
    EntryOutcome {
        state: Some(State::Unknown),
        provider_id: None,
        note: Some("the queue no longer knows of it".into()),
    }
}

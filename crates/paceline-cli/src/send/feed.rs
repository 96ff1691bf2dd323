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
use super::ledger::{EntryId, Fate, Ledger, Open, Prepared};
use super::plan::Plan;
use super::progress::Progress;
use super::work::Work;

const TICK: Duration = Duration::from_millis(150);
/// How many rows are in the queue at once: this long a supply, within these bounds.
const SUPPLY_SECONDS: f64 = 1.5;
const SUPPLY: (usize, usize) = (512, 8_192);
const AT_ONCE: usize = 64;
/// Another's queue may have forgotten an `Idempotency-Key` that is older.
const KEY_LIFE_SECONDS: i64 = 86_400;

pub struct Feed<'f> {
    ledger: &'f mut Ledger,
    client: &'f QueueClient,
    open: Vec<Open>,
    /// The entries closed since the plan was last brought up to date.
    closed: Vec<(EntryId, Fate)>,
    /// Each open entry's place in the plan.
    places: HashMap<EntryId, u32>,
    /// Whether the queue may have forgotten what it has sent, so that a message it calls unsent may have gone.
    doubts_the_queue: bool,
}

impl<'f> Feed<'f> {
    /// Takes back what an interrupted run left in the queue, and finds out what became of the rest.
    pub async fn resume(ledger: &'f mut Ledger, client: &'f QueueClient, doubts_the_queue: bool) -> Result<()> {
        let entries = ledger.open_entries()?;
        let ids: Vec<&str> = entries.iter().filter_map(|entry| entry.message_id.as_deref()).collect();
        let found = client.look_up(&ids, false).await?;
        let status = |entry: &Open| Some(found.get(entry.message_id.as_ref()?)?.status);
        // After a rekey, the queue shows this key the messages of the one that it has replaced.
        let mut queues: HashSet<String> =
            entries.iter().filter(|entry| status(entry).is_some()).map(|entry| entry.queue.clone()).collect();
        queues.insert(client.name.clone());
        let is_findable = |entry: &Open| match client.is_own() && QueueClient::own_account(&entry.queue).is_some() {
            true => true,
            false => {
                queues.contains(&entry.queue) && (entry.message_id.is_some() || entry.age_in_seconds < KEY_LIFE_SECONDS)
            }
        };
        let may_have_changed =
            |entry: &Open| !entry.has_failed || status(entry).is_some_and(|state| state != State::Failed);
        let (open, lost): (Vec<Open>, Vec<Open>) = entries.into_iter().filter(may_have_changed).partition(is_findable);
        if let Some(Open { queue, .. }) = lost.iter().find(|entry| entry.age_in_seconds < KEY_LIFE_SECONDS) {
            bail!(
                "an interrupted run left rows with {queue}. Run it once more with the same --via and key, or move them \
                 to this key with `paceline queue rekey`; after a day, they count as unknown"
            );
        }
        ledger.update(&[], &lost.iter().map(|entry| (entry.id, forgotten())).collect::<Vec<_>>())?;
        let (queued, unconfirmed) = open.into_iter().partition(|entry| entry.message_id.is_some());
        let mut feed = Self { open: queued, doubts_the_queue, ..Self::new(ledger, client) };
        feed.confirm(unconfirmed).await?;
        feed.withdraw().await
    }

    pub fn new(ledger: &'f mut Ledger, client: &'f QueueClient) -> Self {
        Self { ledger, client, open: Vec::new(), closed: Vec::new(), places: HashMap::new(), doubts_the_queue: false }
    }

    /// The fate of a row that the queue says it has not sent.
    fn unsent(&self) -> Fate {
        let note = Some("its queue was lost or restored, and may have sent it before".into());
        if self.doubts_the_queue { Fate { note, ..forgotten() } } else { Fate::default() }
    }

    /// Sends until the work is done, `stop` is set, or something stands in the way. Then nothing is left waiting.
    pub async fn run(
        &mut self,
        plan: &mut Plan,
        work: &mut Work,
        head: &Parts,
        progress: &mut Progress,
        stop: &CancellationToken,
    ) -> Result<()> {
        let fed = self.supply(plan, work, head, progress, stop).await;
        let withdrawn = self.withdraw().await;
        self.report_to(plan, progress);
        fed.and(withdrawn)
    }

    async fn supply(
        &mut self,
        plan: &mut Plan,
        work: &mut Work,
        head: &Parts,
        progress: &mut Progress,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (mut wanted, mut polled_at) = (SUPPLY.0, Instant::now());
        while !stop.is_cancelled() {
            let rows = work.take(wanted.saturating_sub(self.open.len()))?;
            if rows.is_empty() && self.open.is_empty() {
                break;
            }
            let entries = self.ledger.enter(&rows, &self.client.name)?;
            for (row, entry) in rows.iter().zip(&entries) {
                let planned = &mut plan.rows[row.index as usize];
                (planned.entry, planned.state) = (entry.id, State::Waiting);
                self.places.insert(entry.id, row.index);
            }
            self.submit(head, rows.into_iter().zip(entries), stop).await?;
            stop.run_until_cancelled(sleep(TICK.saturating_sub(polled_at.elapsed()))).await;
            if stop.is_cancelled() {
                break;
            }

            let hold = self.poll(false).await?;
            let rate =
                self.closed.len() as f64 / std::mem::replace(&mut polled_at, Instant::now()).elapsed().as_secs_f64();
            wanted = ((rate * SUPPLY_SECONDS) as usize).max(wanted * 9 / 10).clamp(SUPPLY.0, SUPPLY.1);
            self.report_to(plan, progress);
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
        rows: impl Iterator<Item = (Prepared, Open)>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (client, failure) = (self.client, OnceCell::new());
        let submit_chain = async |chain: Vec<(Prepared, Open)>| {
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
        let entries = stream::iter(chains(rows)).map(submit_chain).buffer_unordered(AT_ONCE).concat().await;
        let (queued, unconfirmed): (Vec<_>, _) = entries.into_iter().partition(|entry| entry.message_id.is_some());
        self.ledger.update(&queued, &[])?;
        self.open.extend(queued);
        let confirmed = self.confirm(unconfirmed).await;
        failure.into_inner().map_or(confirmed, Err)
    }

    /// Asks the queue whether it has the entries that it never answered for, and forgets those that it has not.
    async fn confirm(&mut self, entries: Vec<Open>) -> Result<()> {
        let ids = self
            .client
            .queued_with(&entries.iter().map(|entry| entry.idempotency_key.as_str()).collect::<Vec<_>>())
            .await?;
        let entries = entries.into_iter().zip(ids).map(|(entry, message_id)| Open { message_id, ..entry });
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
            let fate = match entry.message_id.as_ref().and_then(|id| found.remove(id)) {
                None => forgotten(),
                Some(message) if message.status.is_in_backlog() => {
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
                    Fate { state: Some(message.status), provider_id: message.provider_id, note: message.note }
                }
            };
            closed.push((entry.id, fate));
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
            sleep(TICK).await;
            self.poll(true).await?;
        }
        Ok(())
    }

    fn report_to(&mut self, plan: &mut Plan, progress: &mut Progress) {
        for (entry, fate) in self.closed.drain(..) {
            let Some(place) = self.places.remove(&entry) else { continue };
            let row = &mut plan.rows[place as usize];
            (row.entry, row.state) = fate.state.map_or((0, State::Waiting), |state| (entry, state));
            fate.state.inspect(|&state| progress.add(state));
        }
    }
}

/// Each recipient's rows, in their order.
fn chains(rows: impl Iterator<Item = (Prepared, Open)>) -> Vec<Vec<(Prepared, Open)>> {
    let (mut chains, mut by_recipient) = (Vec::new(), HashMap::new());
    for row @ (_, Open { id, recipient, .. }) in rows {
        let chain = *by_recipient.entry(Some(recipient).filter(|&tag| tag != 0).ok_or(id)).or_insert(chains.len());
        chains.resize_with(chains.len().max(chain + 1), Vec::new);
        chains[chain].push(row);
    }
    chains
}

fn forgotten() -> Fate {
    Fate { state: Some(State::Unknown), provider_id: None, note: Some("the queue no longer knows of it".into()) }
}

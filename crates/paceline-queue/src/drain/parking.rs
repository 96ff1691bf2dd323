//! Parks the messages that cannot be sent for a cause of their own, to avoid head-of-line blocking in their lane.
//!
//! A message is parked if the policy has lost its route, or if the upstream refuses its credential and no spare exists.
//! The store records that a message is parked, but the cause is known only in memory. So when a lane's task starts, and
//! whenever a cause may have ended, all of the lane's messages are unparked and checked again.

use ahash::HashMap;
use tokio::time::sleep;

use super::credentials::{CredentialId, credential_id};
use super::lane::LaneState;
use super::{Drain, Hold, STORE_RETRY_DELAY, Transport};
use crate::message::{Lane, Ready, Seq};
use crate::store::{Front, Result};

const UNROUTED: &str = "no route of the policy queues or paces them";

impl<C: Transport> Drain<C> {
    /// Makes the selected lanes unpark their messages before they next read their fronts.
    pub(super) fn unpark_lanes(&self, is_selected: impl Fn(&Lane) -> bool) {
        for lane in self.lanes.borrow().values().filter(|lane| is_selected(&lane.names)) {
            lane.must_unpark.set(true);
            lane.invalidate_prefetch();
        }
    }

    /// Reads a lane's front from the store, after unparking the lane's messages if that has been asked for.
    pub(super) async fn front(&self, lane: &LaneState, limit: usize) -> Result<Front> {
        let queue = self.transport.queue();
        lane.mark_fresh();
        if lane.must_unpark.take() {
            queue.lane_status.set_parked(lane.id, None);
            loop {
                match queue.store.unpark(lane.id).await {
                    Ok(true) => {} // More messages may be parked.
                    Ok(false) => break,
                    Err(error) => {
                        lane.must_unpark.set(true);
                        return Err(error);
                    }
                }
            }
        }
        queue.store.front(lane.id, limit).await
    }

    /// Parks the messages that cannot be sent, and returns the others.
    pub(super) async fn park_unsendable(&self, lane: &LaneState, mut ready: Vec<Ready>) -> Vec<Ready> {
        let queue = self.transport.queue();
        let policy = self.transport.policy();
        let credential_ids = self.credential_ids(lane, &ready).await;
        let mut parked = Vec::new();
        let mut last_hold = None;
        ready.retain(|message| {
            let hold = if message.routing.has_lost_its_route(&lane.names.route, &policy) {
                Some(Hold::Unrouted(UNROUTED.into()))
            } else if let Some(&credential_id) = credential_ids.get(&message.seq) {
                self.reason_to_park(&lane.account, credential_id, message).map(Hold::Halted)
            } else {
                None
            };
            let is_sendable = hold.is_none();
            if !is_sendable {
                parked.push(message.seq);
                last_hold = hold;
            }
            is_sendable
        });
        let Some(hold) = last_hold else { return ready };

        let is_unrouted = matches!(hold, Hold::Unrouted(_));
        let is_new_hold = queue.lane_status.set_parked(lane.id, Some(hold));
        if is_new_hold && is_unrouted && self.note_lost_route(&lane.names.route) {
            tracing::warn!(route = ?lane.names.route, "stored messages are held, because {UNROUTED}");
        }
        if queue.store.park(parked).await.is_err() {
            sleep(STORE_RETRY_DELAY).await;
        }
        ready
    }

    /// Records a lost route, and returns true the first time under each policy. One warning for a route is enough,
    /// however many senders the route has.
    fn note_lost_route(&self, route: &str) -> bool {
        self.lost_routes.borrow_mut().insert(route.into())
    }

    /// Returns the id of each message's credential. Unless the upstream refuses one of the account's credentials,
    /// returns an empty map without reading the store.
    async fn credential_ids(&self, lane: &LaneState, ready: &[Ready]) -> HashMap<Seq, CredentialId> {
        if ready.is_empty() || !lane.account.has_refused_credentials() {
            return HashMap::default();
        }
        let queue = self.transport.queue();
        let policy = self.transport.policy();
        let seqs = ready.iter().map(|message| message.seq).collect();
        let sealed = queue.store.sealed_headers(seqs).await.unwrap_or_default();
        let identify = |(seq, sealed): (Seq, Vec<u8>)| {
            let (query, headers) = queue.secret.open_headers(&lane.names.account, &sealed)?;
            Some((seq, credential_id(&policy, query.as_deref(), &headers)))
        };
        sealed.into_iter().filter_map(identify).collect()
    }
}

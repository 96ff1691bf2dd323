//! Setting aside the messages that cannot go for a cause of their own, so that the rest of their lane can.
//!
//! The causes are known only in memory. So whenever one may have ended, and when a lane starts, all of the lane's
//! messages are put back and looked at again.

use ahash::HashMap;
use tokio::time::sleep;

use super::credentials::{CredentialId, credential_id};
use super::lane::LaneState;
use super::{Drain, Hold, STORE_RETRY_DELAY, Transport};
use crate::message::{Lane, Ready, Seq};
use crate::store::{Front, Result};

const UNROUTED: &str = "no route of the policy queues or paces them";

impl<C: Transport> Drain<C> {
    /// Has the lanes that `is_meant` picks put their parked messages back.
    pub(super) fn unpark_lanes(&self, is_selected: impl Fn(&Lane) -> bool) {
        for lane in self.lanes.borrow().values().filter(|lane| is_selected(&lane.names)) {
            lane.must_unpark.set(true);
            lane.invalidate_prefetch();
        }
    }

    /// The store's front of a lane, after any messages that are due to be put back.
    pub(super) async fn front(&self, lane: &LaneState, limit: usize) -> Result<Front> {
        let queue = self.transport.queue();
        lane.mark_fresh();
        if lane.must_unpark.take() {
            queue.lane_status.set_parked(lane.id, None);
            while queue.store.unpark(lane.id).await.inspect_err(|_| lane.must_unpark.set(true))? {}
        }
        queue.store.front(lane.id, limit).await
    }

    /// Parks those of the messages that cannot go, and returns the others.
    pub(super) async fn park_unsendable(&self, lane: &LaneState, mut ready: Vec<Ready>) -> Vec<Ready> {
        let (queue, policy) = (self.transport.queue(), self.transport.policy());
        let credential_ids = self.credential_ids(lane, &ready).await;
        let mut hold = None;
        let cannot_go = |message: &mut Ready| {
            let own_hold = if message.routing.has_lost_its_route(&lane.names.route, &policy) {
                Some(Hold::Unrouted(UNROUTED.into()))
            } else {
                let credential_id = credential_ids.get(&message.seq);
                credential_id
                    .and_then(|&credential_id| self.reason_to_park(&lane.account, credential_id, message))
                    .map(Hold::Halted)
            };
            own_hold.map(|own_hold| hold = Some(own_hold)).is_some()
        };
        let parked: Vec<Seq> = ready.extract_if(.., cannot_go).map(|message| message.seq).collect();
        let Some(hold) = hold else { return ready };

        let is_unrouted = matches!(hold, Hold::Unrouted(_));
        if queue.lane_status.set_parked(lane.id, Some(hold)) && is_unrouted && self.note_lost_route(&lane.names.route) {
            tracing::warn!(route = ?lane.names.route, "stored messages are held, because {UNROUTED}");
        }
        if queue.store.park(parked).await.is_err() {
            sleep(STORE_RETRY_DELAY).await;
        }
        ready
    }

    /// One line for each route and policy is enough, however many senders it has.
    fn note_lost_route(&self, route: &str) -> bool {
        self.lost_routes.borrow_mut().insert(route.into())
    }

    /// The messages' credentials are read only while the upstream refuses one of the account's.
    async fn credential_ids(&self, lane: &LaneState, ready: &[Ready]) -> HashMap<Seq, CredentialId> {
        if ready.is_empty() || !lane.account.has_refused_credentials() {
            return HashMap::default();
        }
        let (queue, policy) = (self.transport.queue(), self.transport.policy());
        let sealed =
            queue.store.sealed_headers(ready.iter().map(|message| message.seq).collect()).await.unwrap_or_default();
        let identify = |(seq, sealed): (Seq, Vec<u8>)| {
            let (query, headers) = queue.secret.open_headers(&lane.names.account, &sealed)?;
            Some((seq, credential_id(&policy, query.as_deref(), &headers)))
        };
        sealed.into_iter().filter_map(identify).collect()
    }
}

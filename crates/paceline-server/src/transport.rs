//! This module connects the queue's drain to the gateway's upstream client, policy and metrics.
//!
//! The queue crate has no HTTP client, so it sends through the [`drain::Transport`] trait. The drain has a thread and a
//! pool of its own, so a backlog never takes a worker's connections.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use paceline_core::judge::Outcome;
use paceline_core::policy::Policy;
use paceline_engine::Engine;
use paceline_engine::pacing::RetryState;
use paceline_queue::{Queue, drain};
use tokio_util::sync::CancellationToken;

use crate::listener::TrackedBody;
use crate::metrics::{Recorder, RequestOutcome, RequestRecord};
use crate::node::Node;
use crate::provider;
use crate::upstream::{Body, Pool, Target};

struct Transport {
    node: Arc<Node>,
    pool: Rc<Pool>,
    recorder: Recorder,
}

/// Drains the queue on the current thread until `stopping` is cancelled.
pub(crate) async fn drain(node: Arc<Node>, target: Arc<Target>, stopping: CancellationToken) {
    drain::run(Transport { recorder: node.metrics.recorder(), node, pool: Pool::new(target) }, stopping).await;
}

impl drain::Transport for Transport {
    type Body = TrackedBody;

    fn queue(&self) -> &Queue {
        &self.node.queue
    }

    fn policy(&self) -> Arc<Policy> {
        self.node.policy.load_full()
    }

    fn engine(&self) -> &Engine {
        &self.node.engine
    }

    fn ids_from_send_reply(&self, reply: &[u8]) -> drain::ProviderIds {
        provider::ids_from_send_reply(reply)
    }

    fn attempted(&self, policy: &Arc<Policy>, retry_state: &RetryState, took: Duration) {
        let Some(request) = retry_state.request() else { return };
        let mut record = RequestRecord::default();
        record.outcome = RequestOutcome::Drained;
        record.classified(request);
        record.paced(retry_state);
        self.recorder.record(policy, request.route, &record, took.into());
    }

    async fn verify(&self, account: &str, headers: &HeaderMap) -> Option<drain::Verification> {
        self.node.verify(&self.pool, account, headers).await
    }

    async fn send(
        &self,
        request: Request<Bytes>,
        departing: impl FnMut() -> bool,
    ) -> Result<Response<Body>, (Outcome, String)> {
        self.pool
            .send(request.map(Body::from), &self.policy().upstream, None, departing)
            .await
            .map_err(|failure| (failure.outcome(), failure.cause))
    }
}

//! The thread that drains the queue, with an upstream pool of its own.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use paceline::Policy;
use paceline::engine::{Course, Enforcer, Turns};
use paceline_core::judge::Outcome;
use paceline_queue::{Queue, drain};
use tokio_util::sync::CancellationToken;

use crate::metrics::{Fate, Record, Recorder};
use crate::node::Node;
use crate::upstream::{Pool, Target};

struct Courier {
    node: Arc<Node>,
    pool: Rc<Pool>,
    recorder: Recorder,
}

pub(crate) async fn drain(node: Arc<Node>, target: Arc<Target>, stopping: CancellationToken) {
    drain::run(Courier { recorder: node.metrics.recorder(), node, pool: Pool::new(target) }, stopping).await;
}

impl drain::Courier for Courier {
    fn queue(&self) -> &Queue {
        &self.node.queue
    }

    fn policy(&self) -> Arc<Policy> {
        self.node.policy.load_full()
    }

    fn turns(&self) -> &Turns {
        &self.node.turns
    }

    fn enforcer(&self) -> &Enforcer {
        &self.node.enforcer
    }

    fn attempted(&self, policy: &Arc<Policy>, course: &Course, took: Duration) {
        let (Some((request, _)), mut record) = (course.under_policy, Record::default()) else { return };
        record.fate = Fate::Drained;
        record.classified(request);
        record.paced(course);
        self.recorder.record(policy, request.route, &record, took.into());
    }

    async fn verify(&self, account: &str, headers: &HeaderMap) -> Option<drain::Verification> {
        self.node.verify(&self.pool, account, headers).await
    }

    async fn send(
        &self,
        request: Request<Bytes>,
        departing: impl FnMut() -> bool,
    ) -> Result<Response<Bytes>, (Outcome, String)> {
        self.pool
            .fetch(request, &self.policy().upstream, departing)
            .await
            .map_err(|failure| (failure.outcome(), failure.cause))
    }
}

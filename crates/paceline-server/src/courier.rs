//! The thread that drains the queue, with an upstream pool of its own.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use paceline::Policy;
use paceline::engine::{Enforcer, Turns};
use paceline_core::judge::Outcome;
use paceline_queue::{Queue, drain};
use tokio_util::sync::CancellationToken;

use crate::node::Node;
use crate::upstream::{Pool, Target};

struct Courier {
    node: Arc<Node>,
    pool: Rc<Pool>,
}

pub(crate) async fn drain(node: Arc<Node>, target: Arc<Target>, stopping: CancellationToken) {
    drain::run(Courier { node, pool: Pool::new(target) }, stopping).await;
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

    async fn send(
        &self,
        request: Request<Bytes>,
        departing: impl FnMut(),
    ) -> Result<Response<Bytes>, (Outcome, String)> {
        self.pool
            .fetch(request, &self.policy().upstream, departing)
            .await
            .map_err(|failure| (failure.outcome(), failure.cause))
    }
}

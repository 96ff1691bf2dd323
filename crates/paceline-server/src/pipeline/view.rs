//! This module implements [`RequestView`], through which the engine reads a request without depending on hyper.

use std::net::IpAddr;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use paceline_core::problem::Problem;
use paceline_core::time::Span;
use paceline_engine::RequestView;
use paceline_engine::identity::CredentialCache;

use super::Exchange;

impl RequestView for Exchange<'_> {
    fn head(&self) -> &Parts {
        &self.head
    }

    fn peer(&self) -> Option<IpAddr> {
        Some(self.connection_state.peer)
    }

    fn read_body(&mut self) -> impl Future<Output = Result<(), Problem<'static>>> {
        self.buffer()
    }

    fn body(&self) -> Option<&[u8]> {
        self.body.as_bytes().map(|bytes| &bytes[..])
    }

    async fn call_lookup(&mut self, call: Request<Bytes>, timeout: Span) -> Result<Response<Bytes>, String> {
        let pool = self.connection_state.worker.lookup_pool.as_ref().ok_or("it is not set up")?;
        let fetched = tokio::time::timeout(timeout.into(), pool.fetch(call, &self.policy.upstream, || true)).await;
        fetched.map_err(|_| "no answer in time")?.map_err(|failure| failure.cause)
    }

    fn with_credential_cache<R>(&self, act: impl FnOnce(&mut CredentialCache) -> R) -> R {
        self.connection_state.with_credential_cache(self.policy, act)
    }
}

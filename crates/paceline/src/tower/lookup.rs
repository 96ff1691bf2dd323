//! This module is the HTTP client with which [`PolicyLayer`](super::PolicyLayer) calls `auth.lookup`.
//!
//! Each call blocks a thread of its own, so that the layer works on any async runtime. The engine caches the results
//! and bounds the concurrent calls, so there are few such threads.

use bytes::Bytes;
use http::{Request, Response};
use paceline_core::time::Span;
use paceline_engine::pacing::MAX_ERROR_BODY;
use tokio::sync::oneshot;
use ureq::Agent;

/// A blocking HTTP client with an async interface.
#[derive(Clone)]
pub(super) struct LookupClient(Agent);

impl LookupClient {
    pub fn new() -> Self {
        // The call carries a customer's credential, which must reach no proxy and follow no redirect.
        let config = Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
        #[cfg(feature = "lookup-tls")]
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
        let config = config.tls_config(
            ureq::tls::TlsConfig::builder()
                .root_certs(ureq::tls::RootCerts::PlatformVerifier)
                .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
                .build(),
        );
        Self(config.build().into())
    }

    /// Sends `request` without its body. The error describes the cause of a failure, for the log.
    pub async fn call(&self, request: Request<Bytes>, timeout: Span) -> Result<Response<Bytes>, String> {
        if request.uri().scheme_str() == Some("https") && !cfg!(feature = "lookup-tls") {
            return Err("an https:// URL needs paceline's feature `lookup-tls`".into());
        }
        let agent = self.0.clone();
        let call = move || {
            let request = agent.configure_request(request.map(drop)).timeout_global(Some(timeout.into())).build();
            let (head, mut body) = agent.run(request)?.into_parts();
            let body = body.with_config().limit(MAX_ERROR_BODY as u64).read_to_vec()?;
            Ok::<_, ureq::Error>(Response::from_parts(head, Bytes::from(body)))
        };
        let (sender, receiver) = oneshot::channel();
        let thread = std::thread::Builder::new().name("paceline-lookup".into());
        thread.spawn(move || drop(sender.send(call()))).map_err(|error| error.to_string())?;
        let result = receiver.await.map_err(|error| error.to_string())?;
        result.map_err(|error| error.to_string())
    }
}

//! This module drives one client connection: first the TLS handshake, if any, and then HTTP/1.1 or HTTP/2.
//!
//! Both stages watch for the worker's request to shut down, so a silent client cannot hold a connection open.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};

use super::connection_state::{ConnectionState, Shutdown};
use crate::pipeline;
use crate::upstream::LocalExecutor;
use crate::write_batch::BatchedStream;

pub(super) type HttpBuilder = Builder<LocalExecutor>;

/// The most bytes in a request's line and headers.
const MAX_HEAD: usize = 64 << 10;

pub(super) fn http_builder() -> HttpBuilder {
    let mut http = Builder::new(LocalExecutor);
    // Copying a small body behind its head costs less than a vectored write.
    http.http1().writev(false).max_buf_size(MAX_HEAD).header_read_timeout(None);
    http.http2().timer(TokioTimer::new()).max_header_list_size(MAX_HEAD as u32).max_concurrent_streams(256);
    http
}

/// Serves a connection until the client closes it or the worker shuts it down.
pub(super) async fn serve(stream: BatchedStream, connection_state: Rc<ConnectionState>) {
    let Some(tls) = &connection_state.worker.tls else { return serve_http(stream, &connection_state).await };
    // The TLS future is boxed, so that it does not enlarge the task of a plain connection.
    Box::pin(async {
        let handshake = tokio::select! {
            handshake = tls.accept(stream) => handshake,
            _ = poll_fn(|cx| connection_state.poll_shutdown(cx)) => return,
        };
        if let Ok(stream) = handshake {
            serve_http(stream, &connection_state).await;
        }
    })
    .await;
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    connection_state: &Rc<ConnectionState>,
) {
    let service = service_fn({
        let connection_state = connection_state.clone();
        move |request| pipeline::handle(request, connection_state.clone())
    });
    let mut connection =
        pin!(connection_state.worker.http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    poll_fn(|cx| {
        match connection_state.poll_shutdown(cx) {
            Poll::Ready(Shutdown::Immediate) => return Poll::Ready(()),
            Poll::Ready(Shutdown::Graceful) => connection.as_mut().graceful_shutdown(),
            Poll::Pending => {}
        }
        // A connection error is the client's doing, and is not logged.
        connection.as_mut().poll(cx).map(drop)
    })
    .await;
}

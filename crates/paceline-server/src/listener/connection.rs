//! One client connection: the TLS handshake, then HTTP/1.1 or HTTP/2.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};

use super::link::{Link, Order};
use crate::outbox::Socket;
use crate::pipeline;
use crate::upstream::OnThisThread;

pub(super) type Http = Builder<OnThisThread>;

/// The most bytes in a request's line and headers.
const MAX_HEAD: usize = 64 << 10;

pub(super) fn http() -> Http {
    let mut http = Builder::new(OnThisThread);
    // Copying a small body behind its head costs less than a vectored write.
    http.http1().writev(false).max_buf_size(MAX_HEAD).header_read_timeout(None);
    http.http2().timer(TokioTimer::new()).max_header_list_size(MAX_HEAD as u32).max_concurrent_streams(256);
    http
}

pub(super) async fn serve(stream: Socket, link: Rc<Link>) {
    let Some(tls) = &link.worker.tls else { return speak(stream, &link).await };
    // Boxed, so that plain connections do not carry the room for it.
    Box::pin(async {
        let handshake = tokio::select! {
            handshake = tls.accept(stream) => handshake,
            _ = poll_fn(|cx| link.poll_order(cx)) => return,
        };
        if let Ok(stream) = handshake {
            speak(stream, &link).await;
        }
    })
    .await;
}

async fn speak(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, link: &Rc<Link>) {
    let service = service_fn({
        let link = link.clone();
        move |request| pipeline::handle(request, link.clone())
    });
    let mut connection = pin!(link.worker.http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    poll_fn(|cx| {
        match link.poll_order(cx) {
            Poll::Ready(Order::Close) => return Poll::Ready(()),
            Poll::Ready(Order::Finish) => connection.as_mut().graceful_shutdown(),
            Poll::Pending => {}
        }
        // A client that breaks its connection is no fault of ours to report.
        connection.as_mut().poll(cx).map(drop)
    })
    .await;
}

//! WebSocket upgrades. The handshake counts as one request, which is in flight until either side closes.

use std::rc::Rc;

use http::Response;
use http::header::UPGRADE;
use http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::listener::ConnectionState;
use crate::upstream::Body;

/// Whether the request asks for one.
pub(super) fn is_requested(head: &Parts) -> bool {
    head.headers.contains_key(UPGRADE)
}

/// Passes the upstream's 101 on, and from then on copies bytes both ways. Whatever its body holds is held to the end.
pub(super) fn spawn_tunnel(client: OnUpgrade, response: &mut Response<Body>, connection_state: Rc<ConnectionState>) {
    let (body, upstream) = (std::mem::take(response.body_mut()), hyper::upgrade::on(response));
    tokio::task::spawn_local(async move {
        let _held = (connection_state, body);
        if let Ok((client, upstream)) = tokio::try_join!(client, upstream) {
            _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(upstream)).await;
        }
    });
}

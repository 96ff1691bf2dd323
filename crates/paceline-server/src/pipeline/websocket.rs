//! This module tunnels a WebSocket between the client and the upstream.
//!
//! The handshake counts as one request, which stays in flight until the tunnel closes.

use std::rc::Rc;

use http::Response;
use http::header::UPGRADE;
use http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::listener::ConnectionState;
use crate::upstream::Body;

/// Whether a normalized request asks for a WebSocket. Normalizing removes every other kind of `Upgrade`.
pub(super) fn is_requested(head: &Parts) -> bool {
    head.headers.contains_key(UPGRADE)
}

/// Spawns a task that copies bytes both ways, once the upstream's 101 has reached the client.
pub(super) fn spawn_tunnel(client: OnUpgrade, response: &mut Response<Body>, connection_state: Rc<ConnectionState>) {
    let body = std::mem::take(response.body_mut());
    let upstream = hyper::upgrade::on(response);
    tokio::task::spawn_local(async move {
        // The body's observers keep the request in flight, and the state keeps the connection counted.
        let _body = body;
        let _connection_state = connection_state;
        if let Ok((client, upstream)) = tokio::try_join!(client, upstream) {
            _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(upstream)).await;
        }
    });
}

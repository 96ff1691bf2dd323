//! WebSocket upgrades. The handshake counts as one request, which is in flight until either side closes.

use std::rc::Rc;

use http::Response;
use http::header::UPGRADE;
use http::request::Parts;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use paceline::engine::Permit;

use crate::listener::Link;
use crate::upstream::Body;

/// The client's side of the upgrade that the request asks for.
pub(super) fn requested(head: &mut Parts) -> Option<OnUpgrade> {
    head.extensions.remove::<OnUpgrade>().filter(|_| head.headers.contains_key(UPGRADE))
}

/// Passes the upstream's 101 on, and from then on copies bytes both ways.
pub(super) fn join(
    client: OnUpgrade,
    mut response: Response<Incoming>,
    link: Rc<Link>,
    permit: Option<Permit>,
) -> Response<Body> {
    let upstream = hyper::upgrade::on(&mut response);
    tokio::task::spawn_local(async move {
        let _held = (link, permit);
        if let Ok((client, upstream)) = tokio::try_join!(client, upstream) {
            _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(upstream)).await;
        }
    });
    response.map(|_| Body::default())
}

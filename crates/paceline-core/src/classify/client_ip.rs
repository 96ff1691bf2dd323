//! Determines the client's address behind trusted proxies. Forwarding headers from any other peer are ignored, because
//! a client can forge them.

use std::net::IpAddr;

use http::HeaderMap;

use crate::policy::Server;
use crate::request::address::parse;

impl Server {
    /// Returns whether forwarding headers from `peer` are trusted.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|network| network.contains(&peer.to_canonical()))
    }

    /// Walks `X-Forwarded-For` from the right, and stops at the first address that is not a trusted proxy.
    pub(super) fn client_ip(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        if !self.trusts(peer) {
            return peer;
        }
        let lines = headers.get_all("x-forwarded-for").into_iter().rev();
        let mut client = peer;
        for hop in lines.flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b',')) {
            match str::from_utf8(hop).ok().and_then(parse) {
                Some(address) if self.trusts(client) => client = address,
                _ => break,
            }
        }
        client
    }
}

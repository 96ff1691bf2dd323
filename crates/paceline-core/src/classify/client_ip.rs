//! The client's address, behind any proxies that the policy trusts.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use compact_str::{CompactString, ToCompactString, format_compact};
use http::HeaderMap;

use crate::policy::Server;

impl Server {
    /// Whether forwarding headers from `peer` are believed.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|network| network.contains(&peer.to_canonical()))
    }

    /// Walks `X-Forwarded-For` from its end: only what a trusted proxy appended is true.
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

/// An address, with or without a port.
pub(super) fn parse(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    text.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|socket| socket.ip()))
}

/// An IPv6 subscriber holds a whole /64, so that is one client.
pub(super) fn key_value(address: IpAddr) -> CompactString {
    match address.to_canonical() {
        IpAddr::V4(address) => address.to_compact_string(),
        IpAddr::V6(address) => format_compact!("{}/64", Ipv6Addr::from_bits(address.to_bits() >> 64 << 64)),
    }
}

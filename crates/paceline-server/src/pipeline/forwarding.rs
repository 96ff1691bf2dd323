//! This module makes the changes that a proxy must make to a message that it forwards (RFC 9110, section 7.6).
//!
//! Hop-by-hop headers are removed in both directions. On the owner's side, forwarding headers such as `X-Forwarded-For`
//! are kept only if a trusted proxy sent them, so a client cannot forge its address.

use http::header::{self, CONNECTION, CONTENT_LENGTH, EXPECT, FORWARDED, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Version};
use http_body::Body as _;
use paceline_core::policy::Side;
use paceline_core::problem::{Problem, ProblemKind};
use smallvec::SmallVec;

use super::Exchange;
use crate::upstream::Body;

static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

impl Exchange<'_> {
    /// Rejects a transfer coding that could not be forwarded.
    ///
    /// A request with both `Content-Length` and `chunked` is framed by `chunked`. hyper drops the length and closes the
    /// connection afterwards, as RFC 9112, section 6.1, allows.
    pub(super) fn check_framing(&self) -> Result<(), Problem<'static>> {
        if self.body.size_hint().exact().is_some() {
            return Ok(());
        }
        let mut codings = self.head.headers.get_all(TRANSFER_ENCODING).iter();
        let Some(coding) = codings.next() else { return Ok(()) };
        if equals_ignoring_case(coding, "chunked") && codings.next().is_none() {
            return Ok(());
        }
        let message = "The length of the request's body is ambiguous. A chunked request has no other transfer coding.";
        Err(Problem::new(ProblemKind::BadRequest, message))
    }

    /// In decide mode, takes the method and URI of the original request from the headers of a forward-auth request.
    ///
    /// Envoy sends no such headers, because its request line is already that of the original request.
    pub(super) fn apply_forward_auth_headers(&mut self) -> Result<(), Problem<'static>> {
        let malformed = || Problem::new(ProblemKind::BadRequest, "X-Forwarded-Method or X-Forwarded-Uri is malformed.");
        if let Some(method) = self.head.headers.get("x-forwarded-method") {
            self.head.method = method.as_bytes().try_into().map_err(|_| malformed())?;
        }
        if let Some(uri) = self.head.headers.get("x-forwarded-uri") {
            self.head.uri = uri.as_bytes().try_into().map_err(|_| malformed())?;
        }
        Ok(())
    }

    /// Rewrites the head as the upstream will see it, so that no limit's key is read from a header that is later
    /// dropped.
    pub(super) fn normalize_request(&mut self) -> Result<(), Problem<'static>> {
        let head = &mut self.head;
        let is_trusted = self.is_trusted || self.policy.side == Side::Caller;
        let headers = &mut head.headers;
        if let Some(host) = head.uri.authority().and_then(|authority| authority.as_str().try_into().ok()) {
            headers.insert(HOST, host);
        }
        let upstream_uri = self.connection_state.worker.pool.target.upstream_uri(std::mem::take(&mut head.uri));
        head.uri = match upstream_uri {
            Some(uri) if head.method != Method::CONNECT => uri,
            _ => return Err(Problem::new(ProblemKind::BadRequest, "The request has no path.")),
        };

        let is_spoofable = |name: &HeaderName| {
            let text = name.as_str();
            name == FORWARDED
                || text.starts_with("x-forwarded-")
                || ["x-real-ip", "paceline-message-id"].contains(&text)
        };
        let unwanted = hop_by_hop(headers, |name| !is_trusted && is_spoofable(name));
        if unwanted.is_empty() {
            return Ok(());
        }
        // Only a WebSocket upgrade is forwarded. After `h2c`, a caller could send any number of requests uncounted.
        let is_websocket = head.version == Version::HTTP_11
            && head.method == Method::GET
            && headers.get(UPGRADE).is_some_and(|protocol| equals_ignoring_case(protocol, "websocket"));
        let wants_trailers =
            headers.get_all(TE).iter().flat_map(tokens).any(|token| token.eq_ignore_ascii_case(b"trailers"));
        for name in &unwanted {
            headers.remove(name);
        }
        if is_websocket {
            headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        } else if wants_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        Ok(())
    }

    /// Builds the request for the upstream, by moving the URI, the headers and the body out of the exchange.
    pub(super) fn take_upstream_request(&mut self) -> Request<Body> {
        let mut headers = std::mem::take(&mut self.head.headers);
        headers.remove(EXPECT);
        // On the caller's side, a request reaches the provider without added headers.
        if self.policy.side == Side::Owner {
            headers.insert(&self.policy.responses.request_id, self.id.clone().into());
            self.add_forwarded_headers(&mut headers);
        }
        let mut request = Request::new(std::mem::take(&mut self.body));
        *request.method_mut() = self.head.method.clone();
        *request.uri_mut() = std::mem::take(&mut self.head.uri);
        *request.version_mut() = self.head.version;
        *request.headers_mut() = headers;
        request
    }

    /// Adds the `X-Forwarded-*` headers. Values that are already present came from a trusted proxy, and are kept.
    fn add_forwarded_headers(&self, headers: &mut HeaderMap) {
        let peer = &self.connection_state.peer_header;
        let chain = if self.is_trusted {
            let hops: Vec<&[u8]> = headers.get_all(&FORWARDED_FOR).iter().chain([peer]).map(|v| v.as_bytes()).collect();
            hops.join(&b", "[..]).try_into().expect("each piece was valid")
        } else {
            peer.clone()
        };
        headers.insert(&FORWARDED_FOR, chain);
        let scheme = if self.connection_state.is_tls() {
            const { HeaderValue::from_static("https") }
        } else {
            const { HeaderValue::from_static("http") }
        };
        headers.entry(&FORWARDED_PROTO).or_insert(scheme);
        if let Some(host) = headers.get(HOST).cloned() {
            headers.entry(&FORWARDED_HOST).or_insert(host);
        }
    }
}

/// Removes from the upstream's response whatever describes the upstream's connection rather than the client's.
pub(super) fn prepare_response(mut response: Response<Body>) -> Response<Body> {
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    let unwanted = hop_by_hop(headers, |name| name == header::ALT_SVC);
    if unwanted.contains(&TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    for name in &unwanted {
        headers.remove(name);
    }
    response
}

/// Returns the names of the hop-by-hop headers, and the names that `is_also_unwanted` selects.
///
/// One pass over the headers costs less than a look-up for each name.
fn hop_by_hop(headers: &HeaderMap, is_also_unwanted: impl Fn(&HeaderName) -> bool) -> SmallVec<[HeaderName; 4]> {
    let mut names = SmallVec::new();
    for (name, value) in headers {
        let is_hop = match name.as_str() {
            "connection" => {
                let named = tokens(value).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
                names.extend(named.filter_map(|token| HeaderName::from_bytes(token).ok()));
                true
            }
            "keep-alive" | "proxy-connection" | "proxy-authenticate" | "proxy-authorization" => true,
            "te" | "transfer-encoding" | "upgrade" => true,
            _ => is_also_unwanted(name),
        };
        if is_hop {
            names.push(name.clone());
        }
    }
    names
}

/// Splits a comma-separated header value into its items.
fn tokens(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

fn equals_ignoring_case(value: &HeaderValue, word: &str) -> bool {
    value.as_bytes().eq_ignore_ascii_case(word.as_bytes())
}

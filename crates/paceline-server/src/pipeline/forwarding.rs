//! What a proxy changes in a message that it passes on (RFC 9110, section 7.6).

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
    /// Refuses a transfer coding that could not be passed on. A request that has `Content-Length` beside `chunked` is framed
    /// by the latter: hyper drops the length and closes the connection afterwards, as RFC 9112, section 6.1, allows.
    pub(super) fn check_framing(&self) -> Result<(), Problem<'static>> {
        if self.body.size_hint().exact().is_some() {
            return Ok(());
        }
        let mut codings = self.head.headers.get_all(TRANSFER_ENCODING).iter();
        let Some(coding) = codings.next() else { return Ok(()) };
        let is_plain = equals_ignoring_case(coding, "chunked") && codings.next().is_none();
        let message = "The length of the request's body is ambiguous. A chunked request has no other transfer coding.";
        is_plain.then_some(()).ok_or_else(|| Problem::new(ProblemKind::BadRequest, message))
    }

    /// Makes the head that of the request which another proxy is asking about. Envoy sends that request's own line.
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

    /// Makes the head what the upstream will see, so that keys are read from nothing that is dropped later.
    pub(super) fn normalize_request(&mut self) -> Result<(), Problem<'static>> {
        let bad = |message| Problem::new(ProblemKind::BadRequest, message);
        let (head, is_trusted) = (&mut self.head, self.is_trusted || self.policy.side == Side::Caller);
        let headers = &mut head.headers;
        if let Some(host) = head.uri.authority().and_then(|authority| authority.as_str().try_into().ok()) {
            headers.insert(HOST, host);
        }
        let upstream_uri = self.connection_state.worker.pool.target.upstream_uri(std::mem::take(&mut head.uri));
        head.uri =
            upstream_uri.filter(|_| head.method != Method::CONNECT).ok_or_else(|| bad("The request has no path."))?;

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
        // No other upgrade goes through: after `h2c`, a caller could send any number of requests uncounted.
        let is_websocket = head.version == Version::HTTP_11
            && head.method == Method::GET
            && headers.get(UPGRADE).is_some_and(|protocol| equals_ignoring_case(protocol, "websocket"));
        let wants_trailers =
            headers.get_all(TE).iter().flat_map(tokens).any(|token| token.eq_ignore_ascii_case(b"trailers"));
        unwanted.iter().for_each(|name| _ = headers.remove(name));
        if is_websocket {
            headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        } else if wants_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        Ok(())
    }

    /// The request for the upstream. It leaves the exchange without headers or body.
    pub(super) fn take_upstream_request(&mut self) -> Request<Body> {
        let mut headers = std::mem::take(&mut self.head.headers);
        headers.remove(EXPECT);
        // A caller's requests reach the provider as the caller made them.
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

    /// Any of these headers that is still there came from a trusted proxy.
    fn add_forwarded_headers(&self, headers: &mut HeaderMap) {
        let peer = &self.connection_state.peer_header;
        let chain = if self.is_trusted {
            let hops: Vec<&[u8]> = headers.get_all(&FORWARDED_FOR).iter().chain([peer]).map(|v| v.as_bytes()).collect();
            hops.join(&b", "[..]).try_into().expect("each piece was valid")
        } else {
            peer.clone()
        };
        headers.insert(&FORWARDED_FOR, chain);
        let [plain, secure] = const { [HeaderValue::from_static("http"), HeaderValue::from_static("https")] };
        let scheme = if self.connection_state.is_tls() { secure } else { plain };
        headers.entry(&FORWARDED_PROTO).or_insert(scheme);
        if let Some(host) = headers.get(HOST).cloned() {
            headers.entry(&FORWARDED_HOST).or_insert(host);
        }
    }
}

/// The upstream's response, for the client.
pub(super) fn prepare_response(mut response: Response<Body>) -> Response<Body> {
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    let unwanted = hop_by_hop(headers, |name| name == header::ALT_SVC);
    if unwanted.contains(&TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    unwanted.iter().for_each(|name| _ = headers.remove(name));
    response
}

/// The names that concern one connection only, and those that `also` picks. One pass costs less than a look-up for each.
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

fn tokens(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

fn equals_ignoring_case(value: &HeaderValue, word: &str) -> bool {
    value.as_bytes().eq_ignore_ascii_case(word.as_bytes())
}

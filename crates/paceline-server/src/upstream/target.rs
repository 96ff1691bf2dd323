//! A target is the one server that a pool sends to. This module connects to that server and addresses requests to it.
//!
//! Any host that a client names is replaced with the target's, so the gateway cannot be used as an open proxy.

use std::error::Error;
use std::sync::Arc;

use anyhow::{Context, Result};
use http::header::{COOKIE, HOST, TRANSFER_ENCODING};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Request, Uri, Version};
use http_body::Body as _;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioIo, TokioTimer};
use paceline_core::policy::Upstream;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio_rustls::TlsConnector;

use super::{Body, LocalExecutor};
use crate::write_batch::BatchedStream;
use crate::{tls, wake_filter};

/// A server's address, and the settings for connecting to the server.
pub(crate) struct Target {
    scheme: Scheme,
    authority: Authority,
    host_header: HeaderValue,
    /// The host and the port.
    address: (String, u16),
    /// The path that is put before every request's path, without a trailing slash.
    base_path: String,
    tls: Option<TlsSettings>,
    /// Whether a connection without TLS uses HTTP/2 by prior knowledge.
    plain_http2: bool,
}

struct TlsSettings {
    name: ServerName<'static>,
    /// The connector that offers both HTTP/2 and HTTP/1.1.
    any_version: TlsConnector,
    /// The connector for upgrades, which only HTTP/1.1 has.
    http1_only: TlsConnector,
}

/// The handle for sending requests on a connection of either HTTP version.
pub(super) enum RequestSender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Target {
    pub fn new(url: &Uri, settings: &Upstream) -> Result<Self> {
        let (scheme, authority) = url.scheme().zip(url.authority()).context("the upstream's URL has no host")?;
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let is_tls = *scheme == Scheme::HTTPS;
        let tls_settings = || -> Result<TlsSettings> {
            let config = tls::client(settings.ca_file.as_deref())?;
            let offering = |protocols: &[&[u8]]| {
                let mut config = config.clone();
                config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
                TlsConnector::from(Arc::new(config))
            };
            let name = host.clone().try_into().with_context(|| format!("{host} is not a host's name"))?;
            Ok(TlsSettings {
                name,
                any_version: offering(&[tls::HTTP_2, tls::HTTP_1]),
                http1_only: offering(&[tls::HTTP_1]),
            })
        };
        Ok(Self {
            scheme: scheme.clone(),
            authority: authority.clone(),
            host_header: authority.as_str().try_into()?,
            base_path: url.path().trim_end_matches('/').into(),
            tls: is_tls.then(tls_settings).transpose()?,
            address: (host, authority.port_u16().unwrap_or(if is_tls { 443 } else { 80 })),
            plain_http2: settings.http2,
        })
    }

    /// Returns the path and query that the upstream will see, or `None` if `uri` has no valid path. Any host is
    /// dropped.
    pub fn upstream_uri(&self, uri: Uri) -> Option<Uri> {
        if !uri.path().starts_with('/') {
            return None;
        }
        if self.base_path.is_empty() && uri.authority().is_none() {
            return Some(uri);
        }
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        PathAndQuery::try_from(format!("{}{}{query}", self.base_path, uri.path())).ok().map(Uri::from)
    }

    /// Returns the path that a client must request for the upstream to see `path`.
    pub fn client_path<'p>(&self, path: &'p str) -> &'p str {
        path.strip_prefix(&self.base_path).unwrap_or(path)
    }

    /// Addresses a request for its connection's version: HTTP/2 has the host in the URI, and HTTP/1.1 in `Host`.
    pub(super) fn set_destination(&self, request: &mut Request<Body>, sender: &RequestSender) {
        let is_http2 = matches!(sender, RequestSender::Http2(_));
        if is_http2 || request.uri().authority().is_some() {
            let mut parts = std::mem::take(request.uri_mut()).into_parts();
            parts.scheme = is_http2.then(|| self.scheme.clone());
            parts.authority = is_http2.then(|| self.authority.clone());
            *request.uri_mut() = Uri::from_parts(parts).expect("it has a path, and a scheme only with a host");
        }
        let client_version = request.version();
        *request.version_mut() = if is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        let has_no_length = !request.body().is_end_stream() && request.body().size_hint().exact().is_none();
        let headers = request.headers_mut();
        if is_http2 {
            headers.remove(HOST);
            return;
        }
        headers.insert(HOST, self.host_header.clone());
        if has_no_length {
            // Without this header, hyper would assume that a GET has no body.
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if client_version == Version::HTTP_2 {
            join_cookies(headers);
        }
    }

    pub(super) async fn connect(&self, http1_only: bool) -> Result<RequestSender, Box<dyn Error>> {
        let stream = TcpStream::connect((self.address.0.as_str(), self.address.1)).await?;
        stream.set_nodelay(true)?;
        let stream = BatchedStream::new(stream);
        let Some(settings) = &self.tls else { return Ok(handshake(stream, self.plain_http2 && !http1_only).await?) };
        let connector = if http1_only { &settings.http1_only } else { &settings.any_version };
        let stream = connector.connect(settings.name.clone(), stream).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP_2);
        Ok(handshake(stream, is_http2).await?)
    }
}

/// Joins several `Cookie` fields into one. HTTP/2 may split the field, but HTTP/1.1 may not (RFC 9113, section 8.2.3).
pub(crate) fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
        headers.insert(COOKIE, cookies.try_into().expect("each piece was valid"));
    }
}

/// Performs the HTTP handshake, and spawns the task that drives the connection.
async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    is_http2: bool,
) -> hyper::Result<RequestSender> {
    let stream = TokioIo::new(stream);
    if is_http2 {
        let mut builder = http2::Builder::new(LocalExecutor);
        // Without pings, a connection that died silently would swallow every request given to it.
        builder.timer(TokioTimer::new()).keep_alive_interval(std::time::Duration::from_secs(300));
        let (sender, connection) = builder.handshake(stream).await?;
        spawn_local(connection);
        return Ok(RequestSender::Http2(sender));
    }
    let (sender, connection) = http1::Builder::new().writev(false).handshake(stream).await?;
    spawn_local(wake_filter::filtered(|| connection.with_upgrades()));
    Ok(RequestSender::Http1(sender))
}

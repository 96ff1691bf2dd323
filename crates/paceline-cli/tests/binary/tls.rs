//! TLS on the gateway's listener and towards its upstream.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Version};
use http_body_util::Empty;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{CertifiedKey, KeyPair};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;

use crate::harness::*;

#[expect(deprecated, reason = "it is the provider that the binary is built with")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificate() -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap()
}

/// An upstream that serves TLS with this certificate, and offers only `protocol` in ALPN.
async fn secure_upstream(identity: &CertifiedKey<KeyPair>, protocol: &str) -> Upstream {
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key);
    let mut config = config.unwrap();
    config.alpn_protocols = vec![protocol.into()];
    Upstream::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), Some(Arc::new(config).into()))
}

async fn assert_tls_works_on_both_sides(protocol: &str, version: Version) {
    let identity = certificate();
    let upstream = secure_upstream(&identity, protocol).await;
    let setup = Setup::new("serve", "tls = { cert = 'cert', key = 'key' }\nupstream.ca_file = 'cert'", &upstream.url);
    setup.write("cert", identity.cert.pem());
    setup.write("key", identity.signing_key.serialize_pem());
    let gateway = setup.start().await;

    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    let stream = TcpStream::connect(gateway.address()).await.unwrap();
    let stream = TlsConnector::from(Arc::new(config)).connect("127.0.0.1".try_into().unwrap(), stream).await;
    let stream = TokioIo::new(stream.unwrap());
    let request = Request::get(&gateway.url).body(Empty::<Bytes>::new()).unwrap();
    let response = if version == Version::HTTP_2 {
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
        tokio::spawn(connection);
        sender.send_request(request).await
    } else {
        let (mut sender, connection) = http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        sender.send_request(request).await
    };
    assert_eq!(response.unwrap().status(), 200);
    let seen = upstream.seen().pop().unwrap();
    assert_eq!(seen.head.version, version);
    assert_eq!(seen.header("x-forwarded-proto"), "https");
}

#[tokio::test]
async fn tls_works_on_both_sides_in_http_2() {
    assert_tls_works_on_both_sides("h2", Version::HTTP_2).await;
}

#[tokio::test]
async fn tls_works_on_both_sides_in_http_1_1() {
    assert_tls_works_on_both_sides("http/1.1", Version::HTTP_11).await;
}

#[tokio::test]
async fn an_upstream_with_an_unknown_certificate_gets_nothing() {
    let upstream = secure_upstream(&certificate(), "h2").await;
    let setup = Setup::new("serve", "upstream.ca_file = 'other'", &upstream.url);
    setup.write("other", certificate().cert.pem());
    assert_eq!(setup.start().await.get("/").await.status, 502);
    assert_eq!(upstream.seen().len(), 0, "nothing may reach the upstream");
    assert_contains!(setup.log(), "certificate");
}

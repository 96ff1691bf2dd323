//! This module builds the rustls configurations for the listener and for outgoing connections, on one crypto provider.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use paceline_core::policy::Tls;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ServerConfig};
use rustls_platform_verifier::Verifier;
use tokio_rustls::TlsAcceptor;

/// The ALPN id of HTTP/2.
pub(crate) const HTTP_2: &[u8] = b"h2";
/// The ALPN id of HTTP/1.1.
pub(crate) const HTTP_1: &[u8] = b"http/1.1";

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds with a C compiler alone")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// Builds the listener's acceptor, which offers HTTP/2 and HTTP/1.1.
pub(crate) fn acceptor(Tls { cert, key }: &Tls) -> Result<TlsAcceptor> {
    let private_key =
        PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read a private key from {key}"))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(cert)?, private_key)
        .with_context(|| format!("cannot use the certificate {cert} with the key {key}"))?;
    config.alpn_protocols = vec![HTTP_2.into(), HTTP_1.into()];
    Ok(Arc::new(config).into())
}

/// Builds a client configuration that trusts the system's certificate authorities, and those in `ca_file`.
pub(crate) fn client(ca_file: Option<&str>) -> Result<ClientConfig> {
    let provider = provider();
    let roots = ca_file.map(certificates).transpose()?;
    let verifier = Verifier::new_with_extra_roots(roots.unwrap_or_default(), provider.clone())
        .context("cannot load the system's certificate authorities; name a file of them in [upstream] ca_file")?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.with_context(|| format!("cannot read certificates from {path}"))?;
    ensure!(!certificates.is_empty(), "{path} holds no PEM certificate");
    Ok(certificates)
}

//! Parses the URL in `--queue`.
//!
//! The driver knows neither `sslmode=verify-full` nor `sslrootcert`, and by default falls back to plain text, so this
//! module handles both parameters itself. A connection to another machine uses verified TLS unless the URL has
//! `sslmode=disable`.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

/// Where the database is, and how to reach it.
#[derive(Clone)]
pub struct Url {
    pub(super) config: Config,
    /// The file of further certificate authorities, from `sslrootcert`.
    pub ca_file: Option<String>,
}

impl Url {
    /// Whether the URL asks for TLS. With TLS, the server is always verified.
    pub fn uses_tls(&self) -> bool {
        self.config.get_ssl_mode() != SslMode::Disable
    }

    /// Uses `password` unless the URL has one.
    pub fn or_password(mut self, password: Option<String>) -> Self {
        if let Some(password) = password.filter(|_| self.config.get_password().is_none()) {
            self.config.password(password);
        }
        self
    }
}

/// The error quotes nothing, because any part of a mistyped URL may be its password.
impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let form = "a URL such as postgres://USER:PASSWORD@HOST/DATABASE, with any special characters percent-encoded";
        let (base, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
        let parameter =
            |name| form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value);
        let others = query.split('&').filter(|pair| !pair.starts_with("sslmode=") && !pair.starts_with("sslrootcert="));
        let config = format!("{base}?{}", others.collect::<Vec<_>>().join("&")).parse::<Config>().ok();
        let has_one_at = base.matches('@').count() <= 1;
        let mut config =
            config.filter(|config| base.contains("://") && has_one_at && !config.get_hosts().is_empty()).ok_or(form)?;

        let is_local = config.get_hostaddrs().iter().all(IpAddr::is_loopback)
            && config.get_hosts().iter().all(|host| match host {
                Host::Tcp(name) => {
                    name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
                }
                Host::Unix(_) => true,
            });
        config.ssl_mode(match parameter("sslmode").as_deref() {
            None if is_local && parameter("sslrootcert").is_none() => SslMode::Disable,
            Some("disable") => SslMode::Disable,
            None | Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => return Err("a URL whose sslmode is verify-full or disable; others may fall back to plain text"),
        });
        config.target_session_attrs(TargetSessionAttrs::ReadWrite).keepalives_idle(Duration::from_secs(10));
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(Duration::from_secs(2));
        }
        if config.get_application_name().is_none() {
            config.application_name("paceline");
        }
        Ok(Self { config, ca_file: parameter("sslrootcert").filter(|path| path != "system").map(Into::into) })
    }
}

/// Shows only the host and the port, and so never the password.
impl std::fmt::Display for Url {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.config.get_hosts()[0] {
            Host::Tcp(name) => write!(f, "{name}"),
            Host::Unix(path) => write!(f, "{}", path.display()),
        }?;
        write!(f, ":{}", self.config.get_ports().first().unwrap_or(&5432))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_leaves_this_machine_only_when_asked_for() {
        let uses_tls = |text: &str| text.parse::<Url>().map(|url| url.uses_tls()).ok();
        assert_eq!(uses_tls("postgres://u:p@db.example/q"), Some(true));
        assert_eq!(uses_tls("postgres://u@127.0.0.1/q?sslmode=verify-full&connect_timeout=9"), Some(true));
        assert_eq!(uses_tls("postgresql://u:p@localhost/q"), Some(false));
        assert_eq!(uses_tls("postgres://db.example/q?sslmode=disable"), Some(false));
    }

    #[test]
    fn a_malformed_url_or_a_mode_that_may_fall_back_is_refused() {
        for bad in ["postgres://db.example/q?sslmode=prefer", "mysql://db/q", "host=db", "postgres://u:p@ss@db/q", ""] {
            assert!(bad.parse::<Url>().is_err(), "{bad}");
        }
    }
}

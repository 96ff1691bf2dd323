//! Command-line arguments and value parsers that several commands share, so that a flag means the same in each.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, PossibleValuesParser};
use http::Uri;
use paceline_core::limit::parse_span;
use paceline_core::policy::{PRESETS, Policy, Side, Upstream};
use paceline_server::{Destination, PolicySource};

use crate::exit::{Failure, Outcome};

#[derive(clap::Args)]
pub struct PolicyArgs {
    /// The policy file
    #[arg(env = "PACELINE_POLICY")]
    policy: Option<PathBuf>,
    /// A built-in policy, in place of a file
    #[arg(long, env = "PACELINE_PRESET", value_name = "NAME", value_parser = presets(), conflicts_with = "policy")]
    preset: Option<String>,
}

impl PolicyArgs {
    /// The policy that the user named, if any.
    pub fn source(&self) -> Option<PolicySource> {
        match &self.policy {
            Some(path) => Some(PolicySource::File(path.clone())),
            None => self.preset.clone().map(PolicySource::Preset),
        }
    }

    /// The policy that the user named, for a command that cannot run without a policy.
    pub fn required(&self) -> Outcome<PolicySource> {
        self.source().ok_or_else(|| Failure::usage("name a policy file or a --preset; `paceline init` prints a policy"))
    }
}

#[derive(clap::Args)]
pub struct UpstreamArgs {
    /// Where requests go, in place of the policy's [upstream] url
    #[arg(long, env = "PACELINE_UPSTREAM", value_name = "URL", value_parser = UrlParser, hide_env_values = true)]
    upstream: Option<Uri>,
    /// Use a built-in stand-in for the messaging API, which sends nothing
    #[arg(long, env = "PACELINE_SANDBOX", value_parser = BoolishValueParser::new())]
    pub sandbox: bool,
}

impl UpstreamArgs {
    /// Chooses where requests go. The flags override the policy's `url`, and only the caller's side falls back to the
    /// provider's public URL.
    pub fn destination(&self, policy: &Policy) -> Outcome<Destination> {
        let provider = policy.upstream.provider_url.as_ref().filter(|_| policy.side == Side::Caller);
        let fallback = policy.upstream.url.as_ref().or(provider);
        match (self.sandbox, self.upstream.as_ref()) {
            (true, Some(_)) => Err(Failure::usage("give --upstream or --sandbox, not both")),
            (true, None) => Ok(Destination::Sandbox),
            (false, url) => url.or(fallback).cloned().map(Destination::Url).ok_or_else(|| {
                Failure::usage("there is no upstream; give --upstream URL, [upstream] url in the policy, or --sandbox")
            }),
        }
    }
}

/// Parses an upstream URL. Unlike clap's own parsers, it keeps the value out of its error, because a URL may hold a
/// password.
#[derive(Clone)]
pub struct UrlParser;

impl clap::builder::TypedValueParser for UrlParser {
    type Value = Uri;

    fn parse_ref(
        &self,
        _: &clap::Command,
        arg: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Uri, clap::Error> {
        text.to_str().and_then(Upstream::parse_url).ok_or_else(|| {
            let flag = arg.and_then(clap::Arg::get_long).unwrap_or("");
            let message = format!("--{flag} must be {}\n", Upstream::URL_SYNTAX);
            clap::Error::raw(clap::error::ErrorKind::ValueValidation, message)
        })
    }
}

/// A parser that accepts the name of any built-in policy.
pub fn presets() -> PossibleValuesParser {
    PRESETS.iter().map(|(name, _)| *name).collect::<Vec<_>>().into()
}

/// Parses a socket address. A bare port means loopback, so that a listener is never exposed by accident.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let port_alone = text.trim_start_matches(':').parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    let resolved = port_alone.or_else(|| text.to_socket_addrs().ok()?.next());
    resolved.ok_or_else(|| "expected an address such as 127.0.0.1:8080 or 0.0.0.0:8080".into())
}

/// Parses a duration such as `5s`. A bare number is in seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let span = parse_span(text).or_else(|| parse_span(&format!("{text}s")));
    span.map(Into::into).ok_or_else(|| "expected a duration such as 5s".into())
}

/// Builds the HTTP client for calls to another paceline. Proxies, redirects and retries are off, so that no third party
/// sees the credential and no request is sent twice.
pub fn local_client() -> anyhow::Result<reqwest::Client> {
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    Ok(builder.retry(reqwest::retry::never()).timeout(Duration::from_secs(120)).build()?)
}

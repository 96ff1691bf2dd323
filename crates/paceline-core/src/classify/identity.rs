//! Recognises the headers and query parameters that say on whose behalf a request is made.
//!
//! A policy names one credential, but an API may read other credentials, or let a header such as `Stripe-Account`
//! select an account. APIs do not declare these headers, so they are recognised by a heuristic on their names.

use http::header::COOKIE;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::policy::{KeyFormat, KeySource, Policy};
use crate::request::credential::{SECRET_WORDS, names_a_secret};

/// Substrings that mark a header as selecting an account. `user` and `context` alone would also match headers that only
/// describe the client or a trace.
const ACCOUNT_WORDS: [&str; 10] = [
    "account",
    "organization",
    "organisation",
    "project",
    "tenant",
    "workspace",
    "merchant",
    "org-id",
    "user-id",
    "stripe-context",
];

/// Words that mark a header as specific to one attempt. They must match as whole words, and take precedence over the
/// words for secrets and accounts.
const ATTEMPT_WORDS: [&str; 13] = [
    "idempotency",
    "trace",
    "traceid",
    "span",
    "correlation",
    "retry",
    "attempt",
    "date",
    "time",
    "timestamp",
    "nonce",
    "csrf",
    "xsrf",
];

fn describes_an_attempt(name: &str) -> bool {
    name.ends_with("request-id") || name.split(['-', '_']).any(|word| ATTEMPT_WORDS.contains(&word))
}

impl Policy {
    /// Returns the credentials and account selectors among `headers`, in the order of their names. Cookies are left
    /// out.
    pub fn identifying_headers<'h>(&self, headers: &'h HeaderMap) -> Vec<(&'h HeaderName, &'h HeaderValue)> {
        let mut found: Vec<_> = headers.iter().filter(|(name, _)| *name != COOKIE && self.identifies(name)).collect();
        found.sort_by_key(|(name, _)| name.as_str());
        found
    }

    /// Returns the parameters of a query that are likely to be credentials.
    pub fn identifying_parameters(query: &str) -> impl Iterator<Item = &str> {
        query.split('&').filter(|pair| pair.split('=').next().is_some_and(names_a_secret))
    }

    /// Returns whether the policy declares `header` as a secret, or the header's name suggests an identity.
    fn identifies(&self, header: &HeaderName) -> bool {
        let mut secrets = self.keys.iter().filter(|key| key.format == KeyFormat::Secret);
        let is_declared = self.auth.header.as_ref() == Some(header)
            || secrets.any(|key| matches!(&key.source, KeySource::Header(name) if name == header));
        let name = header.as_str();
        is_declared
            || SECRET_WORDS.iter().chain(&ACCOUNT_WORDS).any(|word| name.contains(word)) && !describes_an_attempt(name)
    }
}

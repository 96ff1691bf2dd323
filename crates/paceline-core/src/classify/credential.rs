//! Authenticates a request, by mapping its credential to an account.

use base64::Engine;
use bytes::Bytes;
use compact_str::CompactString;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Request};

use crate::claim::Owner;
use crate::policy::{ANONYMOUS, Auth, Route};
use crate::problem::{Problem, ProblemKind};
use crate::request::credential::{LENIENT_BASE64, digest, digest_name};

/// The headers that are searched for a credential, in order, when there is no policy to name the header.
static COMMON_CREDENTIAL_HEADERS: [HeaderName; 8] = [
    AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("apikey"),
    HeaderName::from_static("x-auth-token"),
    HeaderName::from_static("x-access-token"),
    HeaderName::from_static("private-token"),
    HeaderName::from_static("x-goog-api-key"),
];

/// The account that a request comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    /// The name in `[accounts]`, or a digest of the key.
    pub name: CompactString,
    /// The owner whose key budget pays for the account's counters.
    pub owner: Owner,
}

impl Account {
    /// Creates the account called `name`. The account is `proven` if its credential is known to be valid.
    pub fn new(name: impl Into<CompactString>, proven: bool) -> Self {
        let name = name.into();
        Self { owner: Owner::named(&name, proven), name }
    }

    /// Returns the account of requests without a credential.
    pub fn anonymous() -> Self {
        Self::new(CompactString::const_new(ANONYMOUS), true)
    }

    /// Returns whether the request had no credential.
    pub fn is_anonymous(&self) -> bool {
        self.name == ANONYMOUS
    }
}

impl Auth {
    /// Returns the header that carries the credential of a request with these `headers`.
    pub fn header_in(&self, headers: &HeaderMap) -> Option<&HeaderName> {
        if self.detects_header {
            COMMON_CREDENTIAL_HEADERS.iter().find(|name| headers.contains_key(*name))
        } else {
            self.header.as_ref()
        }
    }

    /// Returns the request's credential, or `None` if the request has none and needs none.
    pub fn credential<'r>(
        &self,
        route: &Route,
        headers: &'r HeaderMap,
    ) -> Result<Option<&'r HeaderValue>, Problem<'static>> {
        let Some(name) = self.header_in(headers) else { return Ok(None) };
        if self.detects_header {
            return Ok(headers.get(name));
        }
        let mut values = headers.get_all(name).iter();
        match (values.next().filter(|value| !value.is_empty()), values.next()) {
            (_, Some(_)) => {
                Err(Problem::new(ProblemKind::BadRequest, format!("The request has more than one {name} header.")))
            }
            (None, _) if route.auth => Err(Problem::new(
                ProblemKind::Unauthorized,
                format!("The request needs a credential in the {name} header."),
            )),
            (value, _) => Ok(value),
        }
    }

    /// Returns the account that a credential belongs to, or `None` if `[accounts]` is in use and lacks the credential.
    pub fn account(&self, credential: &HeaderValue) -> Option<Account> {
        let digest = digest(credential.as_bytes(), self.header.as_ref() == Some(&AUTHORIZATION));
        if self.accounts.is_empty() {
            return Some(Account::new(digest_name(&digest), false));
        }
        self.accounts.get(&digest).map(|name| Account::new(name.clone(), true))
    }

    /// Returns the digest-based name that a credential's account has when the policy does not name the account.
    pub fn default_name(&self, credential: &HeaderValue) -> CompactString {
        digest_name(&digest(credential.as_bytes(), self.header.as_ref() == Some(&AUTHORIZATION)))
    }

    /// Yields, for each key in `[accounts]`, the key's [`Auth::default_name`] and the name of its account in the
    /// policy.
    pub fn names_by_default_name(&self) -> impl Iterator<Item = (CompactString, CompactString)> {
        self.accounts.iter().map(|(digest, name)| (digest_name(digest), name.clone()))
    }

    /// Returns whether accounts come from `[accounts]` or `auth.lookup`, in which case having an account proves a
    /// credential.
    pub fn has_named_accounts(&self) -> bool {
        !self.accounts.is_empty() || self.lookup.is_some()
    }

    /// Builds the `auth.verify` request for the credential in `headers`.
    pub fn verification(&self, headers: &HeaderMap) -> Option<Request<Bytes>> {
        let (method, uri) = self.verify.as_ref()?;
        let name = self.header.as_ref()?;
        Request::builder().method(method).uri(uri).header(name, headers.get(name)?).body(Bytes::new()).ok()
    }

    /// Builds the value of `header` that carries `key`. In `Authorization`, a bare key gets the same scheme as the
    /// value `like`, or `Bearer` if `like` is `None`.
    pub fn header_value(header: &HeaderName, key: &str, like: Option<&HeaderValue>) -> Option<HeaderValue> {
        if header != AUTHORIZATION || key.contains(' ') {
            return key.try_into().ok();
        }
        let scheme = like.map_or(Some("Bearer"), |like| Some(like.to_str().ok()?.split_once(' ')?.0));
        let text = match scheme {
            Some(basic) if basic.eq_ignore_ascii_case("basic") => {
                let pair = if key.contains(':') { key.to_owned() } else { format!("{key}:") };
                format!("{basic} {}", LENIENT_BASE64.encode(pair))
            }
            Some(scheme) => format!("{scheme} {key}"),
            None => key.to_owned(),
        };
        text.try_into().ok()
    }

    /// Returns the account that sent a request. `find` is [`Auth::account`], or a cache in front of that method.
    pub fn identify(
        &self,
        route: &Route,
        headers: &HeaderMap,
        find: impl FnOnce(&HeaderValue) -> Option<Account>,
    ) -> Result<Account, Problem<'static>> {
        match self.credential(route, headers)?.map(find) {
            Some(Some(account)) => Ok(account),
            Some(None) if route.auth => Err(Problem::new(ProblemKind::Unauthorized, "The credential is not known.")),
            _ => Ok(Account::anonymous()),
        }
    }
}

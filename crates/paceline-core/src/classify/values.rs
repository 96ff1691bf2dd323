//! Reads one key's value from a request, and rejects a value that is ambiguous or too long.

use compact_str::CompactString;

use super::RequestParts;
use crate::policy::{Key, KeySource, Policy, Route};
use crate::problem::{Problem, ProblemKind};
use crate::request::path::Segments;
use crate::request::{MAX_VALUE, address};

impl Key {
    /// Returns the key's normalised value, or `None` if the request lacks the key. `from_body` supplies a JSON key's
    /// value.
    pub(super) fn read(
        &self,
        policy: &Policy,
        route: &Route,
        RequestParts { head, account, peer, .. }: &RequestParts,
        from_body: impl FnOnce() -> Option<CompactString>,
    ) -> Result<Option<CompactString>, Problem<'static>> {
        let raw = match &self.source {
            KeySource::Account => return Ok(Some(account.name.clone())),
            KeySource::ClientIp => {
                return Ok(peer.map(|peer| address::key_value(policy.server.client_ip(peer, &head.headers))));
            }
            KeySource::Header(name) => self.single_value(
                head.headers.get_all(name).iter().map(|value| CompactString::from_utf8_lossy(value.as_bytes())),
            )?,
            KeySource::Query(name) => {
                let pairs = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
                self.single_value(
                    pairs.filter(|(given, _)| given.eq_ignore_ascii_case(name)).map(|(_, value)| value.into()),
                )?
            }
            KeySource::Path(name) => {
                let segments = Segments::of(head.uri.path())?;
                let position = route.parameters.iter().position(|parameter| parameter.as_ref() == Some(name));
                position.and_then(|position| segments.get(position)).map(CompactString::from_utf8_lossy)
            }
            KeySource::Json(_) => from_body(),
        };
        match raw.map(|raw| self.normalise(raw)) {
            Some(value) if value.len() > MAX_VALUE => Err(self.invalid(&format!("is over {MAX_VALUE} bytes long"))),
            value => Ok(value),
        }
    }

    /// Returns the only item of `values`. A repeated key is an error, because the upstream might read either value.
    fn single_value(
        &self,
        mut values: impl Iterator<Item = CompactString>,
    ) -> Result<Option<CompactString>, Problem<'static>> {
        let first = values.next();
        if values.next().is_some() { Err(self.invalid("is given twice")) } else { Ok(first) }
    }

    fn invalid(&self, reason: &str) -> Problem<'static> {
        Problem::new(ProblemKind::KeyInvalid, format!("In this request, {} {reason}.", self.source))
    }
}

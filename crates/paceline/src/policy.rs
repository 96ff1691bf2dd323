//! This module loads policies for programs. [`Policy`] is opaque, so that the core's representation can change without
//! breaking this crate's API.

use std::fmt;
use std::path::Path;

use crate::{LoadError, PolicyError};

/// A parsed and validated policy. Its `Display` output describes each route in plain words, as `paceline check` does.
pub struct Policy(pub(crate) Box<paceline_core::policy::Policy>);

/// Reads a policy file.
pub fn load_policy(path: impl AsRef<Path>) -> Result<Policy, LoadError> {
    paceline_engine::load_policy(path).map(|policy| Policy(policy.into()))
}

/// Reads a policy's text, which may be just `preset = "ycloud"`.
pub fn parse_policy(text: &str) -> Result<Policy, PolicyError> {
    paceline_engine::parse_policy(text).map(|policy| Policy(policy.into()))
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policy").finish_non_exhaustive()
    }
}

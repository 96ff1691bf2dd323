//! Secrets are read only from the environment, because a flag's value is visible in the process list.

use paceline_server::Secret;

use crate::exit::{Failure, Outcome};

/// Reads an environment variable and trims its value. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads `PACELINE_SECRET`, the secret with which the queue encrypts stored credentials.
pub fn queue_secret() -> Outcome<Option<Secret>> {
    let too_short = || Failure::usage(format!("PACELINE_SECRET must have {} characters or more", Secret::MIN_LENGTH));
    variable("PACELINE_SECRET").map(|text| Secret::new(&text).ok_or_else(too_short)).transpose()
}

//! Secrets come from the environment alone: a flag would show in every list of processes.

use paceline_server::Secret;

use crate::exit::{Failure, Outcome};

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn queue_secret() -> Outcome<Option<Secret>> {
    let too_short = || Failure::usage(format!("PACELINE_SECRET must have {} characters or more", Secret::MIN_LENGTH));
    variable("PACELINE_SECRET").map(|text| Secret::new(&text).ok_or_else(too_short)).transpose()
}

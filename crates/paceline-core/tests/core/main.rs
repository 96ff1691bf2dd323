//! Tests the core through its public API, from policy text and requests to the resulting values.

mod answers;
mod classify;
mod costs;
mod headers;
mod layers;
mod policy;

use paceline_core::policy::Policy;

fn env(name: &str) -> Option<String> {
    (name == "ACME_KEY").then(|| "acme-secret\n".into())
}

fn load(text: &str) -> Policy {
    Policy::parse("policy.toml", text, &env).unwrap_or_else(|error| panic!("{error}"))
}

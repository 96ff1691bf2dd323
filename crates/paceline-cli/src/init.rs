//! `paceline init` prints a commented policy, so that a new user edits a working file instead of an empty one.

use paceline_core::policy::preset;

use crate::args::presets;
use crate::exit::{Outcome, say};

const STARTER: &str = r#"# 100 requests a minute for each client address, over every path.

[quotas.api]
per = ["client_ip"]
limits = [{ rate = "100/min" }]

[routes."/*"]
enforce = ["api"]
"#;

const NEXT_STEPS: &str = r#"# Next steps. After each edit, `paceline check FILE` says what the policy means.
#
# Name your API with --upstream, or with `url = "http://127.0.0.1:3000"` under [upstream].
#
# Behind a load balancer, say whose X-Forwarded-For to believe:
#   [server]
#   trusted_proxies = ["10.0.0.0/8"]
#
# To accept only the keys that you list, set `header` under [auth], and add:
#   [accounts.acme]
#   keys = [{ env = "ACME_API_KEY" }]"#;

#[derive(clap::Args)]
pub struct Args {
    /// Start from a built-in policy
    #[arg(long, value_name = "NAME", value_parser = presets())]
    preset: Option<String>,
}

pub fn run(args: &Args) -> Outcome {
    say(format_args!("{}\n{NEXT_STEPS}", args.preset.as_deref().and_then(preset).unwrap_or(STARTER)))
}

//! `paceline check` validates a policy and prints its routes and limits, without starting a gateway.

use crate::args::PolicyArgs;
use crate::exit::{Outcome, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyArgs,
}

pub fn run(args: &Args) -> Outcome {
    say(args.policy.required()?.load()?)
}

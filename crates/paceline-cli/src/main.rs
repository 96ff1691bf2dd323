//! The `paceline` binary. This module parses the command line and dispatches to the module of each subcommand.

mod args;
mod check;
mod exit;
mod gateway;
mod init;
mod queue;
mod secrets;
mod send;
mod signals;
mod stores;
mod table;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use paceline_core::policy::Side;

/// A request makes about a dozen small allocations, which mimalloc serves from thread-local pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A rate limiter for both sides of a 429.
#[derive(Parser)]
#[command(name = "paceline", version, after_help = "Try it: paceline serve --preset ycloud --sandbox")]
enum Command {
    /// Enforce a policy in front of your API
    Serve(gateway::ServeArgs),
    /// Pace your own calls inside a provider's limits
    Pace(gateway::Args),
    /// Send a message for each row of a CSV, xlsx or JSON Lines file
    Send(send::Args),
    /// Validate a policy, and print each route with its limits
    Check(check::Args),
    /// Print a commented policy to start from
    Init(init::Args),
    /// Look at and steer the queue of a running paceline
    Queue(queue::Args),
    /// Print the JSON Schema of the policy file, for editors
    Schema,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(args) => gateway::run(args.gateway, Side::Owner, args.decide).await,
        Command::Pace(args) => gateway::run(args, Side::Caller, false).await,
        Command::Send(args) => send::run(args).await,
        Command::Check(args) => check::run(&args),
        Command::Init(args) => init::run(&args),
        Command::Queue(args) => queue::run(args).await,
        Command::Schema => exit::say(include_str!("policy.schema.json").trim_end()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "paceline", &mut script);
            exit::say(String::from_utf8_lossy(&script))
        }
    };
    outcome.map_or_else(exit::Failure::report, |()| ExitCode::SUCCESS)
}

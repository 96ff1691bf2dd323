//! The `paceline` command.

mod args;
mod check;
mod exit;
mod init;
mod serve;

use std::process::ExitCode;

use clap::Parser;

/// The system's allocator takes a tenth of the gateway's own time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A rate limiter for both sides of a 429.
#[derive(Parser)]
#[command(name = "paceline", version, after_help = "Try it: paceline serve --preset ycloud --sandbox")]
enum Command {
    /// Enforce a policy in front of your API
    Serve(serve::Args),
    /// Validate a policy, and print each route with its limits
    Check(check::Args),
    /// Print a commented policy to start from
    Init(init::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(args) => serve::run(args).await,
        Command::Check(args) => check::run(&args),
        Command::Init(args) => init::run(&args),
    };
    outcome.map_or_else(exit::Failure::report, |()| ExitCode::SUCCESS)
}

//! `paceline serve`.

use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use paceline::Policy;
use paceline_server::{Destination, Gateway, Options};

use crate::args::{PolicyArgs, UpstreamArgs, address, duration};
use crate::exit::{Outcome, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    upstream: UpstreamArgs,
    /// The address for requests
    #[arg(long, env = "PACELINE_LISTEN", value_name = "ADDR", value_parser = address, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The address for health checks
    #[arg(long, env = "PACELINE_ADMIN", value_name = "ADDR", value_parser = address, default_value = "127.0.0.1:8081")]
    admin: SocketAddr,
    /// The folder that keeps usage across restarts
    #[arg(long, env = "PACELINE_STATE", value_name = "DIR", default_value = "paceline-data/serve")]
    state: PathBuf,
    /// How many threads serve requests [default: one for each core]
    #[arg(long, env = "PACELINE_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// After SIGTERM, how long to keep serving while /readyz fails
    #[arg(long, env = "PACELINE_DRAIN_DELAY", value_name = "TIME", value_parser = duration, default_value = "0s")]
    drain_delay: Duration,
}

pub async fn run(args: Args) -> Outcome {
    let policy = args.policy.required()?.load()?;
    let destination = args.upstream.destination(policy.upstream.url.as_ref())?;
    let is_sandbox = matches!(destination, Destination::Sandbox);
    let (flags, path) = request_to_try(&policy, is_sandbox);
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    let options = Options {
        destination,
        listen: args.listen,
        admin: args.admin,
        state: args.state.clone(),
        threads: args.threads.map_or_else(cores, Into::into),
        drain_delay: args.drain_delay,
    };

    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let gateway = Gateway::start(policy, options).await?;
    let started = &gateway.started;
    let upstream = if is_sandbox { "the sandbox: nothing is really sent".into() } else { started.upstream.to_string() };
    say(format_args!(
        "paceline is enforcing\n  listen    {url}\n  admin     http://{}\n  upstream  {upstream}\n  state     {}\n  \
         limits    local to this node\nTry it:\n  curl -i {flags}{url}{path}",
        started.admin,
        args.state.display(),
        url = started.url,
    ))?;
    Ok(gateway.run().await?)
}

/// curl's flags, and a path that changes nothing.
fn request_to_try(policy: &Policy, is_sandbox: bool) -> (String, String) {
    let key = if is_sandbox && policy.auth.accounts.is_empty() { "demo" } else { "YOUR_KEY" };
    let flags = policy.auth.header.as_ref().map(|header| {
        let scheme = if header == http::header::AUTHORIZATION { "Bearer " } else { "" };
        format!("-H '{header}: {scheme}{key}' ")
    });
    let path = policy.auth.verify.as_ref().map_or(if is_sandbox { "/v2/balance" } else { "/" }, |(_, uri)| uri.path());
    (flags.unwrap_or_default(), path.into())
}

//! `paceline serve` and `paceline pace`: one gateway, with the policy read from either side.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::builder::BoolishValueParser;
use paceline::Policy;
use paceline_core::policy::Side;
use paceline_server::{Destination, Gateway, Mode, Options, PolicySource, Started};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{PolicyArgs, UpstreamArgs, address, duration};
use crate::exit::{Failure, Outcome, say};
use crate::secrets;
use crate::signals::StopSignals;
use crate::stores::StoreArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    upstream: UpstreamArgs,
    #[command(flatten)]
    stores: StoreArgs,
    /// The address for requests [default: 127.0.0.1:8080 for serve, 127.0.0.1:8090 for pace]
    #[arg(long, env = "PACELINE_LISTEN", value_name = "ADDR", value_parser = address)]
    listen: Option<SocketAddr>,
    /// The address for the dashboard, metrics, health checks and the admin API [default: 127.0.0.1:8081 for serve, 127.0.0.1:8091 for pace]
    #[arg(long, env = "PACELINE_ADMIN", value_name = "ADDR", value_parser = address)]
    admin: Option<SocketAddr>,
    /// The folder that keeps usage and messages [default: paceline-data/serve or paceline-data/pace]
    #[arg(long, env = "PACELINE_STATE", value_name = "DIR")]
    state: Option<PathBuf>,
    /// How many threads serve requests [default: one for each core]
    #[arg(long, env = "PACELINE_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// After SIGTERM, how long to keep serving while /readyz fails
    #[arg(long, env = "PACELINE_DRAIN_DELAY", value_name = "TIME", value_parser = duration, default_value = "0s")]
    drain_delay: Duration,
    /// Count and report what would be refused, but forward every request at once
    #[arg(long, env = "PACELINE_SHADOW", value_parser = BoolishValueParser::new())]
    shadow: bool,
    /// Start with the queue paused, as a restored one must be, until `paceline queue resume`
    #[arg(long, env = "PACELINE_PAUSED", value_parser = BoolishValueParser::new())]
    paused: bool,
    /// Reload the policy when its file changes
    #[arg(long, env = "PACELINE_WATCH", value_parser = BoolishValueParser::new())]
    watch: bool,
    /// Log a line for each request
    #[arg(long, env = "PACELINE_ACCESS_LOG", value_parser = BoolishValueParser::new())]
    access_log: bool,
    /// The form of the log, on standard error
    #[arg(long, env = "PACELINE_LOG_FORMAT", value_parser = ["text", "json"], default_value = "text")]
    log_format: String,
}

#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub gateway: Args,
    /// Forward nothing: answer 200 or 429 for nginx, Traefik or Envoy to act on
    #[arg(long, env = "PACELINE_DECIDE", value_parser = BoolishValueParser::new())]
    pub decide: bool,
}

pub async fn run(args: Args, side: Side, decide: bool) -> Outcome {
    let (source, name, port) = match side {
        Side::Owner => (args.policy.required()?, "serve", 8080),
        Side::Caller => (args.policy.source().unwrap_or(PolicySource::Learned), "pace", 8090),
    };
    let (policy, mode) =
        (source.load()?.read_by(side), Mode { shadow: args.shadow, decide, access_log: args.access_log });
    mode.allows(&policy).map_err(Failure::Usage)?;
    if args.watch && !matches!(source, PolicySource::File(_)) {
        return Err(Failure::usage("--watch needs a policy file"));
    }
    let destination = if decide { Destination::Nowhere } else { args.upstream.destination(&policy)? };
    let is_sandbox = matches!(destination, Destination::Sandbox);
    let (flags, path) = request_to_try(&policy, is_sandbox);
    let (version, state) =
        (version_prefix(&policy), args.state.unwrap_or_else(|| format!("paceline-data/{name}").into()));
    let (admin, admin_token) =
        (args.admin.unwrap_or((Ipv4Addr::LOCALHOST, port + 1).into()), secrets::variable("PACELINE_ADMIN_TOKEN"));
    if !admin.ip().to_canonical().is_loopback() && admin_token.is_none() {
        return Err(Failure::usage(format!(
            "the admin listener {admin} is not on loopback, so it needs PACELINE_ADMIN_TOKEN"
        )));
    }
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    let options = Options {
        source,
        watch: args.watch,
        mode,
        destination,
        listen: args.listen.unwrap_or((Ipv4Addr::LOCALHOST, port).into()),
        admin: Some(admin),
        admin_token,
        secret: secrets::queue_secret()?,
        webhook_secret: secrets::variable("PACELINE_WEBHOOK_SECRET"),
        state: state.clone(),
        counters: args.stores.counters()?,
        queue: args.stores.queue(decide)?,
        paused: args.paused,
        threads: args.threads.map_or_else(cores, Into::into),
        drain_delay: args.drain_delay,
    };
    let limits = if options.counters.is_some() { "shared with other nodes" } else { "local to this node" };
    let queue = options.queue.as_ref().map(|url| format!("  queue     shared, in PostgreSQL at {url}"));

    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    if args.log_format == "json" {
        log.json().flatten_event(true).init()
    } else {
        log.init()
    }
    let mut hang_ups = signal(SignalKind::hangup()).context("cannot catch signals")?;
    let mut signals = StopSignals::catch()?;
    let mut gateway = Gateway::start(policy, options).await?;
    if !decide {
        gateway.start_draining()?;
    }
    let Started { url, admin, upstream } = &gateway.started;
    // What the upstream's URL has already is not part of a request to us.
    let base = upstream.path().trim_end_matches('/');
    let [version, path] = [&version, &path].map(|path| path.strip_prefix(base).unwrap_or(path));
    let upstream = match (decide, is_sandbox) {
        (true, _) => "none: it only decides".into(),
        (_, true) => "the sandbox: nothing is really sent".into(),
        _ => upstream.to_string(),
    };
    let role = if side == Side::Owner { "enforcing" } else { "pacing" };
    let mut banner = vec![
        format!("paceline is {}", if args.shadow { "in shadow mode: it counts, and refuses nothing" } else { role }),
        format!("  listen    {url}"),
        format!("  admin     http://{}", admin.expect("it was asked for")),
        format!("  upstream  {upstream}"),
        format!("  state     {}", state.display()),
        format!("  limits    {limits}"),
    ];
    banner.extend(queue);
    banner.extend((side == Side::Caller).then(|| format!("Give your SDK the base URL {url}{version}")));
    say(format_args!("{}\nTry it:\n  curl -i {flags}{url}{path}", banner.join("\n")))?;
    let mut housekeeping = tokio::time::interval(Duration::from_secs(2));
    loop {
        tokio::select! {
            // The allocator returns memory only while it is busy, so what a reload or a flood used would stay resident.
            _ = housekeeping.tick() => mimalloc::collect(false),
            () = signals.next() => break,
            _ = hang_ups.recv() => gateway.reload().await,
        }
    }
    tracing::info!("stopping: finishing what is in flight");
    Ok(gateway.shut_down(signals.next()).await?)
}

/// The `/v2` that an API's paths begin with, and that its SDKs therefore expect in their base URL.
fn version_prefix(policy: &Policy) -> String {
    let first = policy.auth.verify.as_ref().and_then(|(_, uri)| uri.path().split('/').nth(1));
    let is_version = |segment: &&str| segment.strip_prefix('v').is_some_and(|number| number.parse::<u32>().is_ok());
    first.filter(is_version).map(|segment| format!("/{segment}")).unwrap_or_default()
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

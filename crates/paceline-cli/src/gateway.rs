//! `paceline serve` and `paceline pace`. Both run the same gateway: `serve` reads the policy as the API's owner, and
//! `pace` reads it as the API's caller. This module turns flags into gateway options and handles signals.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::builder::BoolishValueParser;
use paceline_core::policy::Policy;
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

/// Runs a gateway until a stop signal arrives.
pub async fn run(args: Args, side: Side, decide: bool) -> Outcome {
    let source = match side {
        Side::Owner => args.policy.required()?,
        Side::Caller => args.policy.source().unwrap_or(PolicySource::Learned),
    };
    let policy = source.load()?.for_side(side);
    let mode = Mode { shadow: args.shadow, decide, access_log: args.access_log };
    mode.allows(&policy).map_err(Failure::Usage)?;
    if args.watch && !matches!(source, PolicySource::File(_)) {
        return Err(Failure::usage("--watch needs a policy file"));
    }
    let destination = if decide { Destination::Nowhere } else { args.upstream.destination(&policy)? };
    let (command, default_port) = match side {
        Side::Owner => ("serve", 8080),
        Side::Caller => ("pace", 8090),
    };
    let state = args.state.unwrap_or_else(|| format!("paceline-data/{command}").into());
    let admin = args.admin.unwrap_or((Ipv4Addr::LOCALHOST, default_port + 1).into());
    let admin_token = secrets::variable("PACELINE_ADMIN_TOKEN");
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
        listen: args.listen.unwrap_or((Ipv4Addr::LOCALHOST, default_port).into()),
        admin: Some(admin),
        admin_token,
        secret: secrets::queue_secret()?,
        webhook_secret: secrets::variable("PACELINE_WEBHOOK_SECRET"),
        state,
        counters: args.stores.counters()?,
        queue: args.stores.queue(decide)?,
        paused: args.paused,
        threads: args.threads.map_or_else(cores, Into::into),
        drain_delay: args.drain_delay,
    };
    let banner = Banner::new(&policy, &options, side);

    init_logging(&args.log_format);
    let mut hang_ups = signal(SignalKind::hangup()).context("cannot catch signals")?;
    let mut signals = StopSignals::catch()?;
    let mut gateway = Gateway::start(policy, options).await?;
    if !decide {
        gateway.start_draining()?;
    }
    say(banner.render(&gateway.started))?;

    let mut housekeeping = tokio::time::interval(Duration::from_secs(2));
    loop {
        tokio::select! {
            // mimalloc returns memory to the system only while it is allocating. Without this collection, an idle
            // process would keep the memory that a reload or a traffic spike used.
            _ = housekeeping.tick() => mimalloc::collect(false),
            () = signals.next() => break,
            _ = hang_ups.recv() => gateway.reload().await,
        }
    }
    tracing::info!("stopping: finishing what is in flight");
    Ok(gateway.shut_down(signals.next()).await?)
}

fn init_logging(format: &str) {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    if format == "json" { log.json().flatten_event(true).init() } else { log.init() }
}

/// The text that a gateway prints at its start. The facts are gathered early, because starting the gateway consumes
/// the policy and the options.
struct Banner {
    side: Side,
    is_shadow: bool,
    /// What to print in place of the upstream's URL, if no real upstream is called.
    upstream_label: Option<&'static str>,
    state: PathBuf,
    shares_limits: bool,
    shared_queue: Option<String>,
    version_prefix: String,
    example: ExampleRequest,
}

impl Banner {
    fn new(policy: &Policy, options: &Options, side: Side) -> Self {
        let is_sandbox = matches!(options.destination, Destination::Sandbox);
        let upstream_label = if options.mode.decide {
            Some("none: it only decides")
        } else if is_sandbox {
            Some("the sandbox: nothing is really sent")
        } else {
            None
        };
        Self {
            side,
            is_shadow: options.mode.shadow,
            upstream_label,
            state: options.state.clone(),
            shares_limits: options.counters.is_some(),
            shared_queue: options.queue.as_ref().map(ToString::to_string),
            version_prefix: version_prefix(policy),
            example: example_request(policy, is_sandbox),
        }
    }

    fn render(&self, started: &Started) -> String {
        let Started { url, admin, upstream } = started;
        // The gateway prepends the upstream URL's own path, so clients must leave that part out.
        let base = upstream.path().trim_end_matches('/');
        let version = self.version_prefix.strip_prefix(base).unwrap_or(&self.version_prefix);
        let path = self.example.path.strip_prefix(base).unwrap_or(&self.example.path);
        let upstream = self.upstream_label.map_or_else(|| upstream.to_string(), String::from);
        let role = match self.side {
            _ if self.is_shadow => "in shadow mode: it counts, and refuses nothing",
            Side::Owner => "enforcing",
            Side::Caller => "pacing",
        };
        let limits = if self.shares_limits { "shared with other nodes" } else { "local to this node" };
        let mut lines = vec![
            format!("paceline is {role}"),
            format!("  listen    {url}"),
            format!("  admin     http://{}", admin.expect("it was asked for")),
            format!("  upstream  {upstream}"),
            format!("  state     {}", self.state.display()),
            format!("  limits    {limits}"),
        ];
        if let Some(queue) = &self.shared_queue {
            lines.push(format!("  queue     shared, in PostgreSQL at {queue}"));
        }
        if self.side == Side::Caller {
            lines.push(format!("Give your SDK the base URL {url}{version}"));
        }
        lines.push(format!("Try it:\n  curl -i {}{url}{path}", self.example.curl_flags));
        lines.join("\n")
    }
}

/// The version segment, such as `/v2`, that begins the API's paths. The API's SDKs expect it in their base URL.
fn version_prefix(policy: &Policy) -> String {
    let first = policy.auth.verify.as_ref().and_then(|(_, uri)| uri.path().split('/').nth(1));
    let is_version = |segment: &&str| segment.strip_prefix('v').is_some_and(|number| number.parse::<u32>().is_ok());
    first.filter(is_version).map(|segment| format!("/{segment}")).unwrap_or_default()
}

/// A request without side effects, which the banner invites the user to try.
struct ExampleRequest {
    curl_flags: String,
    path: String,
}

fn example_request(policy: &Policy, is_sandbox: bool) -> ExampleRequest {
    let key = if is_sandbox && policy.auth.accounts.is_empty() { "demo" } else { "YOUR_KEY" };
    let flags = policy.auth.header.as_ref().map(|header| {
        let scheme = if header == http::header::AUTHORIZATION { "Bearer " } else { "" };
        format!("-H '{header}: {scheme}{key}' ")
    });
    let path = policy.auth.verify.as_ref().map_or(if is_sandbox { "/v2/balance" } else { "/" }, |(_, uri)| uri.path());
    ExampleRequest { curl_flags: flags.unwrap_or_default(), path: path.into() }
}

//! `paceline send`: check every row, compare with the ledger, and feed the rest to a queue.

mod args;
mod client;
mod feed;
mod ledger;
mod plan;
mod progress;
mod report;
mod sheet;
mod source;
mod template;

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub use args::Args;
use client::QueueClient;
use feed::Feed;
use indicatif::HumanDuration;
use ledger::Ledger;
use paceline::Policy;
use paceline_queue::message::State;
use paceline_server::{Destination, Gateway, Options};
use plan::{Plan, Work};
use progress::Progress;
use source::Source;
use tokio_util::sync::CancellationToken;

use crate::exit::{Failure, Outcome, note, say};
use crate::secrets;
use crate::signals::StopSignals;
use crate::table::printable;

const FAULTS_SHOWN: usize = 20;
const BODIES_SHOWN: usize = 3;

pub async fn run(args: Args) -> Outcome {
    let policy = args.policy()?;
    let source = args.source(&policy)?;
    if args.dry_run {
        return rehearse(&args, &source);
    }
    let credential = args.credential(&policy)?;
    let destination = args.via.is_none().then(|| args.upstream.destination(&policy)).transpose()?;
    let mut plan = check(&args, &source)?;
    let report = args.report.as_deref().map(|path| open_report(path, &args)).transpose()?;

    let account = credential
        .values()
        .next()
        .and_then(|key| policy.auth.account(key))
        .map(|account| account.name)
        .unwrap_or_default();
    let url = args.via.as_ref().map(|url| url.to_string().trim_end_matches('/').to_owned());
    let name = format!("{}, as {account}", url.as_deref().unwrap_or("its own queue"));
    let mut client = QueueClient { http: crate::args::local_client()?, url: url.unwrap_or_default(), credential, name };
    let goes_to = match &destination {
        Some(destination) => destination.name().into(),
        None => client.greet().await?,
    };
    let mut ledger = Ledger::open(&args.state(&goes_to), &args.campaign, true)?;
    ledger.bind_to(&format!("{goes_to} by {} {}", source.head.method, source.head.uri.path()), args.upstream_moved)?;
    let mut own_queue = None;
    if let Some(destination) = destination {
        client.url = own_queue.insert(start_own_queue(&args, destination).await?).started.url.clone();
    }
    if goes_to == Destination::SANDBOX {
        note("This is the sandbox: nothing is really sent.");
    }
    // With no call to prove a key by, its owner's word will do.
    own_queue.iter().filter(|_| policy.auth.verify.is_none()).for_each(|gateway| gateway.vouch_for(&account));

    let sent = send(&args, &source, &mut plan, &mut ledger, &client, own_queue.as_mut()).await;
    if let Some(gateway) = own_queue {
        gateway.shut_down(std::future::pending::<()>()).await?;
    }
    let stopped_by = sent?;
    report.map(|file| report::write(file, &plan, &ledger).context("cannot write the report")).transpose()?;
    say(report::summary(&plan, &ledger)?)?;
    stopped_by.inspect(|error| note(format_args!("error: it stopped early, because {error:#}")));
    match plan.count(State::Sent) {
        sent if sent == plan.rows.len() + plan.faults.len() => Ok(()),
        0 => Err(Failure::Told(1)),
        _ => Err(Failure::Told(3)),
    }
}

fn check(args: &Args, source: &Source) -> Result<Plan> {
    let (plan, file) = (Plan::check(source)?, args.file.display());
    plan.faults
        .iter()
        .take(FAULTS_SHOWN)
        .for_each(|(number, fault)| note(format_args!("{file}, row {number}: {}", printable(fault))));
    match plan.faults.len() {
        0 if plan.rows.is_empty() => Err(anyhow!("{file} has no rows")),
        bad @ 1.. if !args.skip_invalid => Err(anyhow!(
            "{bad} of {} rows are bad, so nothing is sent. Mend them, or add --skip-invalid",
            bad + plan.rows.len()
        )),
        _ => Ok(plan),
    }
}

/// Works out the rest of the campaign, and says what that is.
fn prepare(args: &Args, source: &Source, plan: &mut Plan, ledger: &Ledger, spool: File) -> Result<Work> {
    plan.compare(ledger, source.id_column.as_deref())?;
    let work = plan.prepare(source, &args.campaign, args.retry_failed, args.limit, spool)?;
    let gone = plan.count(State::Sent) + plan.count(State::Unknown);
    if gone > 0 {
        note(format_args!(
            "{} went in an earlier run, and will not go again (ledger: {}).",
            counted(gone, "row"),
            ledger.folder.display()
        ));
    }
    // Only a dry run sees any, because a real one has asked the queue.
    let open = plan.rows.iter().filter(|row| row.entry != 0 && row.state == State::Waiting).count();
    if open > 0 {
        note(format_args!(
            "An interrupted run left {} with the queue. What has not gone will be sent too.",
            counted(open, "row")
        ));
    }
    Ok(work)
}

fn forecast(work: &Work) -> String {
    let time = if work.duration < Duration::from_secs(1) {
        "a moment".into()
    } else {
        format!("about {}", HumanDuration(work.duration))
    };
    format!("{} to send, which takes {time} at the policy's limits.", counted(work.count as usize, "message"))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn rehearse(args: &Args, source: &Source) -> Outcome {
    let (mut plan, ledger) = (
        check(args, source)?,
        Ledger::open(
            &args.state(if args.upstream.sandbox { Destination::SANDBOX } else { "" }),
            &args.campaign,
            false,
        )?,
    );
    let mut work =
        prepare(args, source, &mut plan, &ledger, tempfile::tempfile().context("cannot make a temporary file")?)?;
    for row in work.take(BODIES_SHOWN)? {
        say(format_args!("row {}: {}", plan.rows[row.index as usize].number, printable(&row.body)))?;
    }
    say(format_args!("{} Nothing was sent.", forecast(&work)))
}

/// An error before any row is sent is returned as one; a later one is returned as what stopped the sending.
async fn send(
    args: &Args,
    source: &Source<'_>,
    plan: &mut Plan,
    ledger: &mut Ledger,
    client: &QueueClient,
    own_queue: Option<&mut Gateway>,
) -> Result<Option<anyhow::Error>> {
    Feed::resume(ledger, client, own_queue.is_some()).await?;
    let mut work = prepare(args, source, plan, ledger, tempfile::tempfile_in(&ledger.folder)?)?;
    if work.count == 0 {
        return Ok(None);
    }
    note(forecast(&work));

    let (mut signals, stop) = (StopSignals::catch()?, CancellationToken::new());
    own_queue.map(Gateway::start_draining).transpose()?;
    let interrupted_twice = async {
        signals.next().await;
        stop.cancel();
        note("\nStopping: waiting for the messages that are on their way.");
        signals.next().await;
    };
    let (mut progress, mut feed) = (Progress::new(work.count), Feed::new(ledger, client));
    tokio::select! {
        fed = feed.run(plan, &mut work, &source.head, &mut progress, &stop) => Ok(fed.err()),
        // As good as a crash, which the next run knows how to follow.
        () = interrupted_twice => std::process::exit(130),
    }
}

/// A `pace` on a loopback port of its own. It drains nothing until the ledger has been set straight.
async fn start_own_queue(args: &Args, destination: Destination) -> Outcome<Gateway> {
    let options = Options {
        source: args.policy_source(),
        watch: false,
        counters: None,
        queue: None,
        mode: Default::default(),
        state: args.state(destination.name()).join("queue"),
        destination,
        listen: (Ipv4Addr::LOCALHOST, 0).into(),
        admin: None,
        admin_token: None,
        secret: secrets::queue_secret()?,
        webhook_secret: None,
        threads: 1,
        drain_delay: Duration::ZERO,
    };
    let mut policy: Policy = args.policy()?;
    policy.tls = None;
    Ok(Gateway::start(policy, options).await?)
}

/// Opened before anything is sent, so that a wrong path shows in time. It is emptied only when it is written.
fn open_report(path: &Path, args: &Args) -> Outcome<File> {
    let is_input = |input: &Path| path.canonicalize().ok().zip(input.canonicalize().ok()).is_some_and(|(a, b)| a == b);
    if is_input(&args.file) || args.template.as_deref().is_some_and(is_input) {
        return Err(Failure::usage("--report would overwrite the file that is being sent"));
    }
    let file = File::options().write(true).create(true).truncate(false).open(path);
    Ok(file.with_context(|| format!("cannot write the report {}", path.display()))?)
}

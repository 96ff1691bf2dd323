//! `paceline send`: check every row, compare with the ledger, and feed the rest to a queue.

mod address;
mod args;
mod client;
mod embedded_queue;
mod feeder;
mod keys;
mod ledger;
mod plan;
mod progress;
mod report;
mod sheet;
mod source;
mod spool;
mod template;

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use args::Args;
use client::QueueClient;
use feeder::Feeder;
use indicatif::HumanDuration;
use ledger::Ledger;
use paceline_queue::message::State;
use paceline_server::{Destination, Gateway};
use plan::Plan;
use progress::Progress;
use source::Source;
use spool::Spool;
use tokio_util::sync::CancellationToken;

use crate::exit::{Failure, Outcome, note, say};
use crate::signals::StopSignals;
use crate::table::printable;

const ROW_ERRORS_SHOWN: usize = 20;
const BODIES_SHOWN: usize = 3;

pub async fn run(args: Args) -> Outcome {
    let policy = args.policy()?;
    let source = args.source(&policy)?;
    if args.dry_run {
        return dry_run(&args, &source);
    }
    let credential = args.credential(&policy)?;
    let destination = args.via.is_none().then(|| args.upstream.destination(&policy)).transpose()?;
    if let Some(report) = &args.report {
        check_report_path(report, &args)?;
    }

    let account = credential.values().next().and_then(|key| policy.auth.account(key)).map(|account| account.name);
    let mut client = QueueClient::new(args.via.as_ref(), credential, &account.unwrap_or_default())?;
    let upstream_name = match &destination {
        Some(destination) => destination.name().into(),
        None => client.upstream_name().await?,
    };
    let mut ledger = Ledger::open(&args.state(&upstream_name), &args.campaign, true)?;
    let mut plan = Plan::read(&source, &ledger)?;
    ledger.bind_to(
        &format!("{upstream_name} by {} {}", source.head.method, source.head.uri.path()),
        args.upstream_moved,
    )?;
    let mut embedded_queue = None;
    match destination {
        Some(destination) => {
            embedded_queue = Some(embedded_queue::open(&args, destination, &mut ledger, &mut client).await?)
        }
        None => Feeder::resume(&mut ledger, &client, client.is_restored().await?).await?,
    }
    if upstream_name == Destination::SANDBOX {
        note("This is the sandbox: nothing is really sent.");
    }

    let sent = async {
        let spool = prepare(&args, &source, &mut plan, &ledger, tempfile::tempfile_in(&ledger.folder)?)?;
        let report = args.report.as_deref().map(open_report).transpose()?;
        anyhow::Ok((report, send(&source, &mut plan, spool, &mut ledger, &client, embedded_queue.as_mut()).await?))
    };
    let sent = sent.await;
    if let Some(gateway) = embedded_queue {
        gateway.shut_down(std::future::pending::<()>()).await?;
    }
    let (report, stopped_by) = sent?;
    report.map(|file| report::write(file, &plan, &ledger).context("cannot write the report")).transpose()?;
    say(report::summary(&plan, &ledger)?)?;
    stopped_by.inspect(|error| note(format_args!("error: it stopped early, because {error:#}")));
    match plan.count(State::Sent) {
        sent if sent == plan.rows.len() + plan.row_errors.len() => Ok(()),
        0 => Err(Failure::Reported(1)),
        _ => Err(Failure::Reported(3)),
    }
}

/// Names the bad rows. Unless they may be skipped, that is the end of the run.
fn check_rows(args: &Args, plan: &Plan) -> Result<()> {
    let file = args.file.display();
    for (number, error) in plan.row_errors.iter().take(ROW_ERRORS_SHOWN) {
        note(format_args!("{file}, row {number}: {}", printable(error)));
    }
    match plan.row_errors.len() {
        0 if plan.rows.is_empty() => bail!("{file} has no rows"),
        bad @ 1.. if !args.skip_invalid => {
            bail!(
                "{bad} of {} rows are bad, so nothing is sent. Mend them, or add --skip-invalid",
                bad + plan.rows.len()
            )
        }
        _ => Ok(()),
    }
}

/// Works out the rest of the campaign, and says what that is.
fn prepare(args: &Args, source: &Source, plan: &mut Plan, ledger: &Ledger, spool: File) -> Result<Spool> {
    let edit_check = plan.compare(ledger, source.id_column.as_deref(), args)?;
    // Bad rows come first, because a row that was sent and is bad now only seems to have left the file.
    check_rows(args, plan)?;
    edit_check?;
    let spool = Spool::prepare(args, source, plan, spool)?;
    if let [first, ..] = plan.misread[..] {
        note(format_args!(
            "An earlier paceline read the number in {} as somebody else's, and sent it there. The first is row {first}, \
             and --report marks each. To send them again, put them in a file of their own, with --campaign NAME.",
            counted(plan.misread.len(), "row")
        ));
    }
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
    Ok(spool)
}

fn describe_estimate(spool: &Spool) -> String {
    let time = if spool.duration < Duration::from_secs(1) {
        "a moment".into()
    } else {
        format!("about {}", HumanDuration(spool.duration))
    };
    format!("{} to send, which takes {time} at the policy's limits.", counted(spool.count as usize, "message"))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn dry_run(args: &Args, source: &Source) -> Outcome {
    let state = args.state(if args.upstream.sandbox { Destination::SANDBOX } else { "" });
    let ledger = Ledger::open(&state, &args.campaign, false)?;
    let mut plan = Plan::read(source, &ledger)?;
    let mut spool =
        prepare(args, source, &mut plan, &ledger, tempfile::tempfile().context("cannot make a temporary file")?)?;
    for row in spool.take(BODIES_SHOWN)? {
        say(format_args!("row {}: {}", plan.rows[row.index as usize].number, printable(&row.body)))?;
    }
    say(format_args!("{} Nothing was sent.", describe_estimate(&spool)))
}

/// An error before any row is sent is returned as one; a later one is returned as what stopped the sending.
async fn send(
    source: &Source<'_>,
    plan: &mut Plan,
    mut spool: Spool,
    ledger: &mut Ledger,
    client: &QueueClient,
    embedded_queue: Option<&mut Gateway>,
) -> Result<Option<anyhow::Error>> {
    if spool.count == 0 {
        return Ok(None);
    }
    note(describe_estimate(&spool));

    let (mut signals, stop) = (StopSignals::catch()?, CancellationToken::new());
    embedded_queue.map(Gateway::start_draining).transpose()?;
    let interrupted_twice = async {
        signals.next().await;
        stop.cancel();
        note("\nStopping: waiting for the messages that are on their way.");
        signals.next().await;
    };
    let (mut progress, mut feeder) = (Progress::new(spool.count), Feeder::new(ledger, client));
    tokio::select! {
        fed = feeder.run(plan, &mut spool, &source.head, &mut progress, &stop) => Ok(fed.err()),
        // As good as a crash, which the next run knows how to follow.
        () = interrupted_twice => std::process::exit(130),
    }
}

fn check_report_path(path: &Path, args: &Args) -> Outcome {
    let is_input = |input: &Path| path.canonicalize().ok().zip(input.canonicalize().ok()).is_some_and(|(a, b)| a == b);
    if is_input(&args.file) || args.template.as_deref().is_some_and(is_input) {
        return Err(Failure::usage("--report would overwrite the file that is being sent"));
    }
    Ok(())
}

/// Opened before anything is sent, so that a wrong path shows in time. It is emptied only when it is written.
fn open_report(path: &Path) -> Result<File> {
    let file = File::options().write(true).create(true).truncate(false).open(path);
    file.with_context(|| format!("cannot write the report {}", path.display()))
}

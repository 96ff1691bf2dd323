//! `paceline send` sends one message for each row of a file, and can be run again without sending any row twice.
//!
//! A run validates every row (`source`), matches the rows against the record of earlier runs (`plan`, `ledger`), copies
//! the rows that are still due to a temporary file (`spool`), and submits them to a queue (`feeder`). The queue does
//! the pacing and the retries. Nothing is sent until the whole file has been checked.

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
use plan::{Plan, RowError};
use progress::Progress;
use source::Source;
use spool::Spool;
use tokio_util::sync::CancellationToken;

use crate::exit::{Failure, Outcome, note, say};
use crate::signals::StopSignals;
use crate::table::printable;

const ROW_ERRORS_SHOWN: usize = 20;
const BODIES_SHOWN: usize = 3;
/// The exit code of a run after which some rows are sent and others are not.
const EXIT_PARTLY_SENT: u8 = 3;
/// The shell's exit code for a process that SIGINT ended.
const EXIT_INTERRUPTED: i32 = 130;

pub async fn run(args: Args) -> Outcome {
    let policy = args.policy()?;
    let source = args.source(&policy)?;
    if args.dry_run {
        return dry_run(&args, &source);
    }
    let credential = args.credential(&policy)?;
    let destination = if args.via.is_some() { None } else { Some(args.upstream.destination(&policy)?) };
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
    let mut embedded_queue = match destination {
        Some(destination) => Some(embedded_queue::open(&args, destination, &mut ledger, &mut client).await?),
        None => {
            Feeder::resume(&mut ledger, &client, client.is_restored().await?).await?;
            None
        }
    };
    if upstream_name == Destination::SANDBOX {
        note("This is the sandbox: nothing is really sent.");
    }

    // An error in this block is held back until the embedded queue has shut down.
    let sent = async {
        let spool = prepare(&args, &source, &mut plan, &ledger, tempfile::tempfile_in(&ledger.folder)?)?;
        let report = args.report.as_deref().map(open_report).transpose()?;
        let stopped_by = send(&source, &mut plan, spool, &mut ledger, &client, embedded_queue.as_mut()).await?;
        anyhow::Ok((report, stopped_by))
    };
    let sent = sent.await;
    if let Some(gateway) = embedded_queue {
        gateway.shut_down(std::future::pending::<()>()).await?;
    }
    let (report, stopped_by) = sent?;
    if let Some(file) = report {
        report::write(file, &plan, &ledger).context("cannot write the report")?;
    }
    say(report::summary(&plan, &ledger)?)?;
    if let Some(error) = stopped_by {
        note(format_args!("error: it stopped early, because {error:#}"));
    }
    match plan.count(State::Sent) {
        sent if sent == plan.rows.len() + plan.row_errors.len() => Ok(()),
        0 => Err(Failure::Reported(1)),
        _ => Err(Failure::Reported(EXIT_PARTLY_SENT)),
    }
}

/// Prints the first invalid rows. Fails if the file is empty, or has invalid rows and `--skip-invalid` is not set.
fn check_rows(args: &Args, plan: &Plan) -> Result<()> {
    let file = args.file.display();
    for RowError { number, reason } in plan.row_errors.iter().take(ROW_ERRORS_SHOWN) {
        note(format_args!("{file}, row {number}: {}", printable(reason)));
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

/// Compares the plan with the ledger, spools the rows that are still due, and tells the user what earlier runs did.
fn prepare(args: &Args, source: &Source, plan: &mut Plan, ledger: &Ledger, spool_file: File) -> Result<Spool> {
    let edit_check = plan.compare(ledger, source.id_column.as_deref(), args)?;
    // Invalid rows are reported first, because a sent row that is now invalid would look as if it had been removed.
    check_rows(args, plan)?;
    edit_check?;
    let spool = Spool::prepare(args, source, plan, spool_file)?;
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
    // Only a dry run finds open entries here. A real run has already reconciled them with the queue.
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

/// Formats a count with its noun, as in "1 row" or "2 rows".
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Prints the first bodies and the estimated duration, without changing the ledger or sending anything.
fn dry_run(args: &Args, source: &Source) -> Outcome {
    let state = args.state(if args.upstream.sandbox { Destination::SANDBOX } else { "" });
    let ledger = Ledger::open(&state, &args.campaign, false)?;
    let mut plan = Plan::read(source, &ledger)?;
    let spool_file = tempfile::tempfile().context("cannot make a temporary file")?;
    let mut spool = prepare(args, source, &mut plan, &ledger, spool_file)?;
    for row in spool.take(BODIES_SHOWN)? {
        say(format_args!("row {}: {}", plan.rows[row.index as usize].number, printable(&row.body)))?;
    }
    say(format_args!("{} Nothing was sent.", describe_estimate(&spool)))
}

/// Sends the spooled rows. `Err` means that sending never began, and `Ok(Some(error))` that `error` stopped it early.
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

    let mut signals = StopSignals::catch()?;
    let stop = CancellationToken::new();
    if let Some(gateway) = embedded_queue {
        gateway.start_draining()?;
    }
    let interrupted_twice = async {
        signals.next().await;
        stop.cancel();
        note("\nStopping: waiting for the messages that are on their way.");
        signals.next().await;
    };
    let mut progress = Progress::new(spool.count);
    let mut feeder = Feeder::new(ledger, client);
    tokio::select! {
        fed = feeder.run(plan, &mut spool, &source.head, &mut progress, &stop) => Ok(fed.err()),
        // Exiting here is as safe as a crash: the next run recovers from the ledger.
        () = interrupted_twice => std::process::exit(EXIT_INTERRUPTED),
    }
}

/// Refuses a report path that names one of the input files.
fn check_report_path(path: &Path, args: &Args) -> Outcome {
    let is_input = |input: &Path| path.canonicalize().ok().zip(input.canonicalize().ok()).is_some_and(|(a, b)| a == b);
    if is_input(&args.file) || args.template.as_deref().is_some_and(is_input) {
        return Err(Failure::usage("--report would overwrite the file that is being sent"));
    }
    Ok(())
}

/// Opens the report before anything is sent, so that a wrong path fails early. An existing report is not truncated
/// until the new report is written.
fn open_report(path: &Path) -> Result<File> {
    let file = File::options().write(true).create(true).truncate(false).open(path);
    file.with_context(|| format!("cannot write the report {}", path.display()))
}

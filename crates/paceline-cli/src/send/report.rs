//! Reports the state of a campaign after a run, as a summary for the terminal and as a CSV file with a line for each
//! row.

use std::fs::File;

use anyhow::Result;
use paceline_queue::message::State;

use super::ledger::{EntryDetails, Ledger};
use super::plan::{Plan, RowError};
use crate::table::printable;

const EXAMPLES: usize = 3;
const MISREAD: &str = "an earlier paceline read its number as somebody else's";

/// Counts the rows in each state, with a few examples and advice on what to do next.
pub fn summary(plan: &Plan, ledger: &Ledger) -> Result<String> {
    let mut lines =
        vec![format!("{} of {} rows are sent.", plan.count(State::Sent), plan.rows.len() + plan.row_errors.len())];
    for (state, advice) in [
        (State::Waiting, "waiting. Run the same command again to send them."),
        (State::Failed, "failed. Mend the cause, then run it again with --retry-failed."),
        (State::Cancelled, "cancelled in the queue, and not sent again."),
        (
            State::Unknown,
            "unknown: they may have arrived, so they are never sent again. Look for their externalId at the provider.",
        ),
    ] {
        let count = plan.count(state);
        if count > 0 {
            lines.push(format!("{count} {advice}"));
        }
        for row in plan.rows.iter().filter(|row| row.state == state && state != State::Waiting).take(EXAMPLES) {
            let EntryDetails { external_id, note, .. } = ledger.entry_details(row.entry)?;
            lines.push(printable(&format!("  row {} ({external_id}): {note}", row.number)));
        }
    }
    if !plan.row_errors.is_empty() {
        lines.push(format!(
            "{} skipped as bad or repeated. A row that you mend goes in the next run.",
            plan.row_errors.len()
        ));
    }
    if plan.count(State::Failed).max(plan.count(State::Unknown)) > EXAMPLES {
        lines.push("--report FILE.csv lists every row.".into());
    }
    Ok(lines.join("\n"))
}

/// Writes the CSV report. Valid and invalid rows are merged in the order of the input file.
pub fn write(file: File, plan: &Plan, ledger: &Ledger) -> Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    let mut out = csv::Writer::from_writer(file);
    out.write_record(["row", "state", "provider_id", "external_id", "error"])?;
    let mut row_errors = plan.row_errors.iter().peekable();
    for row in &plan.rows {
        while let Some(skipped) = row_errors.next_if(|skipped| skipped.number < row.number) {
            write_skipped(&mut out, skipped)?;
        }
        let EntryDetails { provider_id, external_id, note } = ledger.entry_details(row.entry)?;
        let note =
            if plan.misread.binary_search(&row.number).is_ok() { MISREAD.into() } else { escape_formulas(&note) };
        out.write_record([
            &row.number.to_string(),
            row.state.name(),
            &escape_formulas(&provider_id),
            &escape_formulas(&external_id),
            &note,
        ])?;
    }
    for skipped in row_errors {
        write_skipped(&mut out, skipped)?;
    }
    Ok(out.flush()?)
}

fn write_skipped(out: &mut csv::Writer<File>, row: &RowError) -> csv::Result<()> {
    out.write_record([&row.number.to_string(), "skipped", "", "", &escape_formulas(&row.reason)])
}

/// Guards against CSV injection: escapes text that a spreadsheet would run as a formula, even if the spreadsheet splits
/// cells at semicolons.
fn escape_formulas(text: &str) -> String {
    let escape = |part: &str| {
        if part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
            format!("'{part}")
        } else {
            part.into()
        }
    };
    printable(text).split(';').map(escape).collect::<Vec<_>>().join(";")
}

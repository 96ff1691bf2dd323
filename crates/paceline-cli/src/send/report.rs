//! Saying how a campaign stands: in words, and row by row in a file.

use std::fs::File;

use anyhow::Result;
use paceline_queue::message::State;

use super::ledger::Ledger;
use super::plan::Plan;
use crate::table::printable;

const EXAMPLES: usize = 3;
const MISREAD: &str = "an earlier paceline read its number as somebody else's";

/// What was sent, failed, skipped and unknown, and what to do about each.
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
        lines.extend((count > 0).then(|| format!("{count} {advice}")));
        for row in plan.rows.iter().filter(|row| row.state == state && state != State::Waiting).take(EXAMPLES) {
            let [_, external_id, note] = ledger.entry_details(row.entry)?;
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

pub fn write(file: File, plan: &Plan, ledger: &Ledger) -> Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    let (mut out, mut row_errors) = (csv::Writer::from_writer(file), plan.row_errors.iter().peekable());
    out.write_record(["row", "state", "provider_id", "external_id", "error"])?;
    for row in plan.rows.iter().map(Some).chain([None]) {
        while let Some((number, error)) = row_errors.next_if(|(number, _)| row.is_none_or(|row| *number < row.number)) {
            out.write_record([&number.to_string(), "skipped", "", "", &escape_formulas(error)])?;
        }
        if let Some(row) = row {
            let [provider_id, external_id, note] = ledger.entry_details(row.entry)?.map(|text| escape_formulas(&text));
            let note = if plan.misread.binary_search(&row.number).is_ok() { MISREAD } else { &note };
            out.write_record([&row.number.to_string(), row.state.name(), &provider_id, &external_id, note])?;
        }
    }
    Ok(out.flush()?)
}

/// Text that no spreadsheet takes for a formula, even one that splits at semicolons.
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

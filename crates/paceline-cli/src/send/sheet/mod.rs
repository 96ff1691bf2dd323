//! Tables as people save them. What is ambiguous is a fault, never a guess: a misread reaches a customer's phone.

mod csv;
mod hidden;
mod xlsx;

use std::path::Path;

use anyhow::{Result, bail};

use super::template::international;
use crate::table::printable;

/// The most bytes in a cell.
pub const MAX_CELL: usize = 64 << 10;
/// How many rows of titles and notes may stand above the header.
const MAX_ABOVE_HEADER: u32 = 100;

/// A cell's text, or why it has none that can be trusted.
pub type Cell = Result<String, &'static str>;

/// One row, with its number as a spreadsheet shows it.
#[derive(Default)]
pub struct Record {
    pub number: u32,
    pub cells: Vec<Cell>,
    /// What is wrong with the row as a whole.
    pub fault: Option<String>,
}

impl Record {
    fn is_blank(&self) -> bool {
        self.fault.is_none() && self.cells.iter().all(|cell| cell.as_ref().is_ok_and(String::is_empty))
    }
}

/// A source of records. It stops when `each` returns false.
trait Table {
    fn scan(&mut self, each: &mut dyn FnMut(&Record) -> Result<bool>) -> Result<()>;
}

/// The row that names the columns.
#[derive(Clone, Default)]
pub struct Header {
    number: u32,
    /// Every column's name, as [`column_name`] spells it.
    pub names: Vec<String>,
    /// Where the wanted columns are.
    pub places: Vec<usize>,
}

/// A column's name without its letter case or spacing.
pub fn column_name(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

/// The first row that has the most of the `wanted` columns.
fn likeliest_header(table: &mut dyn Table, wanted: &[String]) -> Result<Header> {
    let mut best = Header::default();
    table.scan(&mut |record| {
        let names: Vec<String> =
            record.cells.iter().map(|cell| column_name(cell.as_deref().unwrap_or_default())).collect();
        let places: Vec<usize> = wanted.iter().filter_map(|name| names.iter().position(|own| own == name)).collect();
        if !record.is_blank() && (best.number == 0 || places.len() > best.places.len()) {
            best = Header { number: record.number, names, places };
        }
        Ok(best.places.len() < wanted.len() && record.number < MAX_ABOVE_HEADER)
    })?;
    Ok(best)
}

/// Calls `each` for every row below the header that is not blank.
pub fn read(
    path: &Path,
    sheet: Option<&str>,
    wanted: &[String],
    mut each: impl FnMut(&Header, &Record) -> Result<()>,
) -> Result<()> {
    let (mut table, header) =
        if xlsx::is_workbook(path)? { xlsx::open(path, sheet, wanted)? } else { csv::open(path, wanted)? };
    for name in wanted {
        match header.names.iter().filter(|own| *own == name).count() {
            1 => {}
            0 if header.number == 0 => bail!("it is empty"),
            0 => bail!(
                "no column is called `{name}`; row {} has: {:.300}",
                header.number,
                printable(&header.names.join(" | "))
            ),
            _ => bail!("row {}: more than one column is called `{name}`; rename the others", header.number),
        }
    }
    table.scan(&mut |record| {
        let is_header = |&place: &usize| matches!(record.cells.get(place), Some(Ok(text)) if text.len() <= 2 * header.names[place].len() && column_name(text) == header.names[place]);
        let has_phone = || header.places.iter().filter_map(|&place| record.cells.get(place)?.as_ref().ok()).any(|text| international(text).is_ok());
        if record.number < header.number && has_phone() {
            let fault = Some(format!("it looks like data, but the header is in row {}", header.number));
            each(&header, &Record { number: record.number, cells: Vec::new(), fault })?;
        }
        if record.number > header.number && !record.is_blank() {
            let repeated = || Record { number: record.number, cells: Vec::new(), fault: Some("it repeats the header".into()) };
            if header.places.iter().all(is_header) { each(&header, &repeated()) } else { each(&header, record) }?;
        }
        Ok(true)
    })
}

/// Spaces around a cell are invisible in a spreadsheet, and a line break's bytes depend on where it was saved.
fn tidy(text: &str) -> Cell {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '\u{200b}');
    match text {
        _ if text.len() > MAX_CELL => Err("is over 64 KiB long"),
        _ if text.contains('\r') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Ok(text.into()),
    }
}

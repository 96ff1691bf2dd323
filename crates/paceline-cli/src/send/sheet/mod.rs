//! Reads CSV files and Excel workbooks as tables of text, and finds the header row.
//!
//! A cell is read as the spreadsheet displays it. A cell whose display is ambiguous is an error and is never guessed
//! at, because a misread value would reach a customer.

mod csv;
mod format;
mod markup;
mod xlsx;

use std::path::Path;

use anyhow::{Result, bail};
use paceline_core::request::phone;

use crate::table::printable;

/// The most bytes in a cell.
pub const MAX_CELL: usize = 64 << 10;
/// How many rows of titles and notes may stand above the header.
const MAX_ABOVE_HEADER: u32 = 100;

/// One cell.
#[derive(Clone)]
pub struct Cell {
    /// The text that the sheet displays, or the reason that the text cannot be determined.
    pub shown: Result<String, &'static str>,
    /// The value that the file holds, if it may differ from the displayed text.
    stored: Option<String>,
}

impl Cell {
    /// Makes a cell from text. Surrounding spaces are trimmed because a spreadsheet does not show them, and line breaks
    /// are normalized because their bytes depend on the system that saved the file.
    pub fn of_text(text: &str) -> Self {
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '\u{200b}');
        if text.len() > MAX_CELL {
            return Self::invalid("is over 64 KiB long");
        }
        let text = if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into() };
        match text.strip_prefix('\'').filter(|rest| is_marked_as_text(rest)) {
            Some(rest) => Self { shown: Ok(rest.into()), stored: Some(text) },
            None => Self { shown: Ok(text), stored: None },
        }
    }

    fn invalid(error: &'static str) -> Self {
        Self { shown: Err(error), stored: None }
    }

    /// Marks the displayed text as unknown, but keeps the stored value.
    fn into_ambiguous(self, error: &'static str) -> Self {
        Self { stored: self.stored.or(self.shown.ok()), shown: Err(error) }
    }

    /// The value that the file holds.
    pub fn stored(&self) -> Option<&str> {
        self.stored.as_deref().or(self.shown.as_deref().ok())
    }
}

/// Whether the apostrophe before `rest` is the prefix with which an export keeps digits from becoming a number. In
/// `'t Hart`, `'90s` and `'7001'`, the apostrophe is part of the text.
fn is_marked_as_text(rest: &str) -> bool {
    let digits = rest.trim_start_matches(['+', '-', '(']);
    let leading_digits = digits.bytes().take_while(u8::is_ascii_digit).count();
    let is_a_short_year = rest.len() == digits.len() && leading_digits == 2 && rest.contains(char::is_alphabetic);
    leading_digits > 0 && !is_a_short_year && !rest.contains('\'')
}

/// One row, with its number as a spreadsheet shows it.
#[derive(Default)]
pub struct Record {
    pub number: u32,
    pub cells: Vec<Cell>,
    /// An error that concerns the whole row instead of one cell.
    pub error: Option<String>,
}

impl Record {
    fn is_blank(&self) -> bool {
        self.error.is_none() && self.cells.iter().all(|cell| cell.shown.as_ref().is_ok_and(String::is_empty))
    }
}

/// A source of records, which can be scanned more than once.
trait Table {
    /// Calls `each` for every record from the start, until `each` returns false.
    fn scan(&mut self, each: &mut dyn FnMut(&Record) -> Result<bool>) -> Result<()>;
}

/// The row that names the columns.
#[derive(Clone, Default)]
pub struct Header {
    number: u32,
    /// Every column's name, normalized by [`column_name`].
    pub names: Vec<String>,
    /// The index of each wanted column that the row has.
    pub column_indexes: Vec<usize>,
}

/// Normalizes a column's name, so that letter case and spacing do not matter.
pub fn column_name(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

/// Finds the header, which is the first row that has the greatest number of the `wanted` columns.
fn likeliest_header(table: &mut dyn Table, wanted: &[String]) -> Result<Header> {
    let mut best = Header::default();
    table.scan(&mut |record| {
        let names: Vec<String> =
            record.cells.iter().map(|cell| column_name(cell.shown.as_deref().unwrap_or_default())).collect();
        let column_indexes: Vec<usize> =
            wanted.iter().filter_map(|name| names.iter().position(|own| own == name)).collect();
        if !record.is_blank() && (best.number == 0 || column_indexes.len() > best.column_indexes.len()) {
            best = Header { number: record.number, names, column_indexes };
        }
        Ok(best.column_indexes.len() < wanted.len() && record.number < MAX_ABOVE_HEADER)
    })?;
    Ok(best)
}

/// Calls `each` for every row below the header that is not blank. A repeated header, and a row above the header that
/// looks like data, are passed on as records with an error.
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
        let text_at = |index: usize| record.cells.get(index)?.shown.as_ref().ok();
        let is_header = |&index: &usize| {
            let name = &header.names[index];
            text_at(index).is_some_and(|text| text.len() <= 2 * name.len() && column_name(text) == *name)
        };
        let is_data = |text: &String| {
            // A date in a title has eight digits, whereas a national phone number has at least nine.
            text.contains('@') && !text.contains(' ')
                || phone(text).is_some_and(|number| number.len() > 9 || text.contains('+'))
        };
        let error = if record.number < header.number {
            let has_data = header.column_indexes.iter().filter_map(|&index| text_at(index)).any(is_data);
            has_data.then(|| format!("it looks like data, but the header is in row {}", header.number))
        } else if record.number > header.number && header.column_indexes.iter().all(is_header) {
            Some("it repeats the header".into())
        } else {
            None
        };
        if error.is_some() {
            each(&header, &Record { number: record.number, cells: Vec::new(), error })?;
        } else if record.number > header.number && !record.is_blank() {
            each(&header, record)?;
        }
        Ok(true)
    })
}

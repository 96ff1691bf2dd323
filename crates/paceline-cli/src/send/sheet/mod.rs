//! Tables as people save them. What is ambiguous is a fault, never a guess: a misread reaches a customer's phone.

mod csv;
mod format;
mod markup;
mod xlsx;

use std::path::Path;

use anyhow::{Result, bail};
use paceline_core::classify::phone;

use crate::table::printable;

/// The most bytes in a cell.
pub const MAX_CELL: usize = 64 << 10;
/// How many rows of titles and notes may stand above the header.
const MAX_ABOVE_HEADER: u32 = 100;

/// One cell.
#[derive(Clone)]
pub struct Cell {
    /// The text that the sheet shows, or why it has none that can be trusted.
    pub shown: Result<String, &'static str>,
    /// The value that the file holds, where that is not simply what is shown.
    stored: Option<String>,
}

impl Cell {
    /// Spaces around a cell are invisible in a spreadsheet, and a line break's bytes depend on where it was saved.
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

    /// The same value, which the sheet shows in some way that is not known.
    fn into_ambiguous(self, error: &'static str) -> Self {
        Self { stored: self.stored.or(self.shown.ok()), shown: Err(error) }
    }

    /// The value that the file holds.
    pub fn stored(&self) -> Option<&str> {
        self.stored.as_deref().or(self.shown.as_deref().ok())
    }
}

/// Whether the apostrophe before a text is the mark with which an export keeps digits from becoming a number. That of
/// `'t Hart`, `'90s` or `'7001'` is part of the text.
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
    /// What is wrong with the row as a whole.
    pub error: Option<String>,
}

impl Record {
    fn is_blank(&self) -> bool {
        self.error.is_none() && self.cells.iter().all(|cell| cell.shown.as_ref().is_ok_and(String::is_empty))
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
    pub column_indexes: Vec<usize>,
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
        let text_at = |index: usize| record.cells.get(index)?.shown.as_ref().ok();
        let is_header = |&index: &usize| {
            let name = &header.names[index];
            text_at(index).is_some_and(|text| text.len() <= 2 * name.len() && column_name(text) == *name)
        };
        let is_data = |text: &String| {
            // A title's date has eight digits, and a national number at least nine.
            text.contains('@') && !text.contains(' ')
                || phone(text).is_some_and(|number| number.len() > 9 || text.contains('+'))
        };
        let error = if record.number < header.number {
            let has_data = header.column_indexes.iter().filter_map(|&index| text_at(index)).any(is_data);
            has_data.then(|| format!("it looks like data, but the header is in row {}", header.number))
        } else {
            (record.number > header.number && header.column_indexes.iter().all(is_header))
                .then(|| "it repeats the header".into())
        };
        if error.is_some() {
            each(&header, &Record { number: record.number, cells: Vec::new(), error })?;
        } else if record.number > header.number && !record.is_blank() {
            each(&header, record)?;
        }
        Ok(true)
    })
}

//! Reads Excel workbooks. Cells are streamed one at a time, so that a large sheet is never held in memory.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use calamine::{DataRef, DataType, NumberFormat, Reader, SheetType, SheetVisible, Xlsx};

use super::markup::Markup;
use super::{Cell, Header, Record, Table, format, likeliest_header};

/// The largest uncompressed size of a workbook. The limit exists because shared strings are held in memory.
const MAX_UNPACKED: u128 = 2 << 30;
const MAX_COLUMNS: u32 = 16_384;
/// The formats below this number are built in, and a file names them by the number alone.
const FIRST_CUSTOM_FORMAT: u32 = 164;

/// A hidden row is an error, because the user may have meant to exclude it or may have forgotten the filter.
const HIDDEN: &str = "is in a hidden or filtered row; show it to send it, or leave it out with --skip-invalid";
const UNCALCULATED: &str = "is a formula that was never calculated; open the workbook, recalculate it and save it";
const OVERRIDDEN: &str =
    "is a number that a conditional format changes, or a zero that the sheet hides; save the sheet as CSV";
const DATE: &str =
    "is a date or a time, which could be shown in several ways; store it as text, or save the sheet as CSV";

struct Sheet {
    workbook: Xlsx<BufReader<File>>,
    name: String,
    markup: Markup,
}

/// Recognizes a workbook by its magic bytes, whatever the file's extension is.
pub(super) fn is_workbook(path: &Path) -> Result<bool> {
    let mut magic = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut magic)?;
    ensure!(magic != b"\xd0\xcf\x11\xe0", "it is an .xls or a locked workbook; save it as .xlsx without a password");
    Ok(magic == b"PK\x03\x04")
}

/// Opens the sheet called `name`, or else the only visible sheet that has the wanted columns.
pub(super) fn open(path: &Path, name: Option<&str>, wanted: &[String]) -> Result<(Box<dyn Table>, Header)> {
    let unpacked = zip::ZipArchive::new(File::open(path)?).context("it is a damaged workbook")?.decompressed_size();
    ensure!(unpacked.unwrap_or(0) <= MAX_UNPACKED, "it unpacks to over 2 GiB");
    let workbook: Xlsx<_> = calamine::open_workbook(path).context("it is not an .xlsx workbook")?;
    let is_candidate =
        |sheet: &&calamine::Sheet| name.map_or(sheet.visible == SheetVisible::Visible, |name| name == sheet.name);
    let sheets =
        workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet).filter(is_candidate);
    let names: Vec<String> = sheets.map(|sheet| sheet.name.clone()).collect();

    let mut sheet = Sheet { workbook, name: String::new(), markup: Markup::default() };
    let mut headers = Vec::new();
    for name in names {
        sheet.name = name.clone();
        headers.push((likeliest_header(&mut sheet, wanted)?, name));
    }
    let complete: Vec<&String> = headers
        .iter()
        .filter(|(header, _)| header.column_indexes.len() == wanted.len())
        .map(|(_, name)| name)
        .collect();
    if complete.len() > 1 {
        bail!("the sheets {complete:?} all have the template's columns; choose one with --sheet");
    }
    let best = headers.into_iter().rev().max_by_key(|(header, _)| header.column_indexes.len());
    let (header, name) =
        best.with_context(|| format!("it has no such sheet, only {:?}", sheet.workbook.sheet_names()))?;
    Ok((Box::new(Sheet { markup: Markup::read(path, &name)?, name, ..sheet }), header))
}

impl Table for Sheet {
    fn scan(&mut self, each: &mut dyn FnMut(&Record) -> Result<bool>) -> Result<()> {
        let mut cells = self.workbook.worksheet_cells_reader(&self.name)?;
        let mut record = Record::default();
        while let Some((cell, style)) = cells.next_cell_with_style_id()? {
            let (row, column) = cell.get_position();
            if row.saturating_add(1) != record.number {
                ensure!(row >= record.number, "its rows are out of order; open it and save it again");
                if !each(&record)? {
                    return Ok(());
                }
                record.number = row.saturating_add(1);
                record.cells.clear();
            }
            let is_empty = *cell.get_value() == DataRef::Empty;
            let position = (record.number, column.saturating_add(1));
            let is_uncalculated = self.markup.is_uncalculated(position, is_empty);
            if column < MAX_COLUMNS && (is_uncalculated || !is_empty) {
                record.cells.resize(record.cells.len().max(column as usize + 1), Cell::of_text(""));
                let number_format = cells.styles().get(style).and_then(|style| style.number_format.as_ref());
                let value = read(cell.get_value(), number_format);
                record.cells[column as usize] = if self.markup.is_hidden(record.number) {
                    value.into_ambiguous(HIDDEN)
                } else if is_uncalculated {
                    value.into_ambiguous(UNCALCULATED)
                } else if cell.get_value().get_float().is_some_and(|n| self.markup.overrides_format(position, n)) {
                    value.into_ambiguous(OVERRIDDEN)
                } else {
                    value
                };
            }
        }
        each(&record)?;
        Ok(())
    }
}

/// Converts a stored value into the cell that the user sees. Dates and currency amounts are errors, because their
/// display depends on the reader's locale.
fn read(value: &DataRef, number_format: Option<&NumberFormat>) -> Cell {
    let code = number_format.map_or("", |format| &format.format_code);
    let number = |number: f64| {
        let cell = format::number(number, code);
        // calamine reports a built-in format that it does not know, such as a Thai date, as `General`.
        let id = number_format.and_then(|format| format.format_id).unwrap_or(0);
        if code == "General" && (1..FIRST_CUSTOM_FORMAT).contains(&id) { cell.into_ambiguous(DATE) } else { cell }
    };
    match value {
        DataRef::String(text) => format::text(text, code),
        DataRef::SharedString(text) => format::text(text, code),
        DataRef::Int(whole) => number(*whole as f64),
        DataRef::Float(float) => number(*float),
        DataRef::Bool(flag) => Cell::of_text(if *flag { "TRUE" } else { "FALSE" }),
        DataRef::Empty => Cell::of_text(""),
        DataRef::Error(_) => Cell::invalid("holds a formula's error"),
        _ => Cell::invalid(DATE),
    }
}

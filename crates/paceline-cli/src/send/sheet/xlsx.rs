//! Excel workbooks, read a cell at a time.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};

use super::{Cell, Header, Record, Table, hidden, likeliest_header, tidy};

/// The most that a workbook may unpack to. Its shared strings are held in memory.
const MAX_UNPACKED: u128 = 2 << 30;
const MAX_COLUMNS: u32 = 16_384;
/// A spreadsheet keeps 15 digits, and makes zeros of the rest.
const LARGEST_EXACT: f64 = 1e15;

struct Sheet {
    workbook: Xlsx<BufReader<File>>,
    name: String,
    hidden: Vec<u32>,
}

/// By its first bytes, whatever it is called.
pub(super) fn is_workbook(path: &Path) -> Result<bool> {
    let mut magic = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut magic)?;
    ensure!(magic != b"\xd0\xcf\x11\xe0", "it is an .xls or a locked workbook; save it as .xlsx without a password");
    Ok(magic == b"PK\x03\x04")
}

/// The sheet is the one that is named, or else the only visible one with the wanted columns.
pub(super) fn open(path: &Path, name: Option<&str>, wanted: &[String]) -> Result<(Box<dyn Table>, Header)> {
    let unpacked = zip::ZipArchive::new(File::open(path)?).context("it is a damaged workbook")?.decompressed_size();
    ensure!(unpacked.unwrap_or(0) <= MAX_UNPACKED, "it unpacks to over 2 GiB");
    let workbook: Xlsx<_> = calamine::open_workbook(path).context("it is not an .xlsx workbook")?;
    let is_meant =
        |sheet: &&calamine::Sheet| name.map_or(sheet.visible == SheetVisible::Visible, |name| name == sheet.name);
    let sheets = workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet).filter(is_meant);
    let names: Vec<String> = sheets.map(|sheet| sheet.name.clone()).collect();

    let (mut sheet, mut headers) = (Sheet { workbook, name: String::new(), hidden: Vec::new() }, Vec::new());
    for name in names {
        sheet.name = name.clone();
        headers.push((likeliest_header(&mut sheet, wanted)?, name));
    }
    let complete: Vec<&String> =
        headers.iter().filter(|(header, _)| header.places.len() == wanted.len()).map(|(_, name)| name).collect();
    if complete.len() > 1 {
        bail!("the sheets {complete:?} all have the template's columns; choose one with --sheet");
    }
    let best = headers.into_iter().rev().max_by_key(|(header, _)| header.places.len());
    let (header, name) =
        best.with_context(|| format!("it has no such sheet, only {:?}", sheet.workbook.sheet_names()))?;
    Ok((Box::new(Sheet { hidden: hidden::rows(path, &name)?, name, ..sheet }), header))
}

impl Table for Sheet {
    fn scan(&mut self, each: &mut dyn FnMut(&Record) -> Result<bool>) -> Result<()> {
        let (mut cells, mut record) = (self.workbook.worksheet_cells_reader(&self.name)?, Record::default());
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
            if column < MAX_COLUMNS && *cell.get_value() != DataRef::Empty {
                record.cells.resize(record.cells.len().max(column as usize + 1), Ok(String::new()));
                let format = cells.styles().get(style).and_then(|style| style.number_format.as_ref());
                record.cells[column as usize] = match self.hidden.binary_search(&record.number) {
                    // Whoever filtered the sheet may mean the rows that show, or may have forgotten the filter.
                    Ok(_) => {
                        Err("is in a hidden or filtered row; show it to send it, or leave it out with --skip-invalid")
                    }
                    Err(_) => text(cell.get_value(), format.map_or("", |format| &format.format_code)),
                };
            }
        }
        each(&record).map(drop)
    }
}

/// What a date or an amount looks like depends on the reader's locale, so only the sheet's author can say.
fn text(value: &DataRef, format: &str) -> Cell {
    match value {
        DataRef::String(text) => tidy(text),
        DataRef::SharedString(text) => tidy(text),
        DataRef::Int(number) => shown(*number as f64, format),
        DataRef::Float(number) => shown(*number, format),
        DataRef::Bool(flag) => Ok(if *flag { "TRUE" } else { "FALSE" }.into()),
        DataRef::Empty => Ok(String::new()),
        DataRef::Error(_) => Err("holds a formula's error"),
        _ => {
            Err("is a date or a time, which could be shown in several ways; store it as text, or save the sheet as CSV")
        }
    }
}

/// A number as the sheet shows it, for the formats that show digits alone.
fn shown(number: f64, format: &str) -> Cell {
    let (whole, fraction) = format.split_once('.').unwrap_or((format, ""));
    // Any other character in a format would be shown, and so be part of the number.
    let is_grouped_digits = format.bytes().all(|byte| b"0#+-() \\".contains(&byte))
        && format.matches('0').count() <= number.to_string().len();
    match format {
        _ if number.abs() >= LARGEST_EXACT => {
            Err("is a number of over 15 digits, whose last ones are lost; store it as text")
        }
        _ if ["", "@"].contains(&format) || format.eq_ignore_ascii_case("general") => {
            Ok(format!("{number:.14e}").parse().unwrap_or(number).to_string())
        }
        _ if whole.bytes().chain(fraction.bytes()).all(|byte| byte == b'0') => {
            // A spreadsheet rounds halves away from zero, and Rust to the even digit.
            Ok(format!(
                "{:0width$.digits$}",
                number * (1.0 + f64::EPSILON),
                width = format.len(),
                digits = fraction.len()
            ))
        }
        // A phone number, with the gaps and dashes of its format left out.
        _ if is_grouped_digits && number >= 1e9 && number.fract() == 0.0 => Ok(number.to_string()),
        _ => Err(
            "is a number with a format that could be shown in several ways; store it as text, or save the sheet as CSV",
        ),
    }
}

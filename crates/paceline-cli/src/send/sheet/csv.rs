//! Reads CSV files, and detects whether the delimiter is a comma, a semicolon, a tab or a vertical bar.
//!
//! The `csv` crate silently accepts broken quoting, which can shift text into the wrong column. A second state machine
//! therefore checks the same bytes, and reports such rows as errors.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{Cell, Header, Record, Table, likeliest_header};

const MAX_ROW: usize = 1 << 20;
const NOT_UTF_8: &str = "has bytes that are not UTF-8; save the file as \"CSV UTF-8\"";

struct Csv {
    path: PathBuf,
    delimiter: u8,
    /// The number of cells in the header, or `usize::MAX` until the header is found.
    width: usize,
    /// The number of cells in the header, without its trailing unnamed columns.
    named_width: usize,
}

/// Opens a CSV file with the delimiter under which the header has the most wanted columns.
pub(super) fn open(path: &Path, wanted: &[String]) -> Result<(Box<dyn Table>, Header)> {
    if BufReader::new(File::open(path)?).fill_buf()?.iter().take(64).any(|&byte| byte == 0) {
        bail!("it is not UTF-8 text; save it as \"CSV UTF-8\" or as .xlsx");
    }
    let try_delimiter = |delimiter| {
        let mut table = Csv { path: path.into(), delimiter, width: usize::MAX, named_width: 0 };
        let header = likeliest_header(&mut table, wanted)?;
        let named_width = header.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Ok((Csv { width: header.names.len(), named_width, ..table }, header))
    };
    let fit = |tried: &Result<(Csv, Header)>| {
        tried.as_ref().ok().map(|(_, header)| (header.column_indexes.len(), header.names.len()))
    };
    let (table, header) =
        [b'|', b'\t', b';', b','].map(try_delimiter).into_iter().max_by_key(fit).expect("there are four")?;
    Ok((Box::new(table), header))
}

impl Table for Csv {
    fn scan(&mut self, each: &mut dyn FnMut(&Record) -> Result<bool>) -> Result<()> {
        let mut file = BufReader::with_capacity(64 << 10, File::open(&self.path)?);
        if file.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
            file.consume(3);
        }
        let checker = QuoteChecker {
            file,
            delimiter: self.delimiter,
            state: LexerState::RowStart,
            row: 1,
            length: 0,
            stray_quote: false,
            rows: VecDeque::new(),
        };
        let mut reader =
            csv::ReaderBuilder::new().delimiter(self.delimiter).has_headers(false).flexible(true).from_reader(checker);
        let mut raw = csv::ByteRecord::new();
        let mut record = Record::default();
        while reader.read_byte_record(&mut raw)? {
            let RowEnd { number, stray_quote } =
                reader.get_mut().rows.pop_front().expect("both have seen the row's end");
            record.cells.clear();
            record
                .cells
                .extend(raw.iter().map(|bytes| str::from_utf8(bytes).map_or(Cell::invalid(NOT_UTF_8), Cell::of_text)));
            record.number = number;
            record.error = None;
            if stray_quote {
                record.error = Some(
                    "a quoted cell has text after it or a space before it; a quote inside one is written twice".into(),
                );
            } else if raw.len() > self.width && !record.is_blank() {
                let cells = raw.len();
                let width = self.width;
                let delimiter = self.delimiter as char;
                record.error = Some(format!(
                    "it has {cells} cells and the header {width}; a cell with {delimiter:?} in it needs quotes"
                ));
            }
            if raw.len() < self.named_width && !record.is_blank() {
                record.error = Some(format!(
                    "it has {} cells and the header {}, so they may have shifted",
                    raw.len(),
                    self.named_width
                ));
            }
            if !each(&record)? {
                break;
            }
        }
        Ok(())
    }
}

/// The position of the [`QuoteChecker`] within a row.
#[derive(Clone, Copy, PartialEq)]
enum LexerState {
    RowStart,
    AfterReturn,
    CellStart,
    Unquoted,
    Quoted,
    AfterQuote,
    /// The spaces after a closing quote.
    Padding,
    /// The spaces at the start of a cell.
    Indent,
}

/// What the checker found in one complete row.
struct RowEnd {
    number: u32,
    stray_quote: bool,
}

/// A reader that inspects the bytes on their way to the CSV parser. It detects broken quoting, which the parser
/// tolerates, and it numbers the rows, because the parser does not count empty rows.
struct QuoteChecker<R> {
    file: R,
    delimiter: u8,
    state: LexerState,
    row: u32,
    /// The number of bytes read so far in the current row.
    length: usize,
    stray_quote: bool,
    /// The complete rows that the parser has not returned yet.
    rows: VecDeque<RowEnd>,
}

impl<R> QuoteChecker<R> {
    fn advance(&mut self, byte: u8) {
        self.length += 1;
        self.state = match (self.state, byte) {
            (LexerState::Quoted, b'"') => LexerState::AfterQuote,
            (LexerState::Quoted, _) => LexerState::Quoted,
            (LexerState::AfterReturn, b'\n') => LexerState::RowStart,
            (state, b'\n' | b'\r') => {
                if !matches!(state, LexerState::RowStart | LexerState::AfterReturn) {
                    self.rows.push_back(RowEnd { number: self.row, stray_quote: self.stray_quote });
                    self.stray_quote = false;
                }
                self.row = self.row.saturating_add(1);
                self.length = 0;
                if byte == b'\r' { LexerState::AfterReturn } else { LexerState::RowStart }
            }
            _ if byte == self.delimiter => LexerState::CellStart,
            (LexerState::Unquoted, _) => LexerState::Unquoted,
            (LexerState::AfterQuote | LexerState::Padding, b' ') => LexerState::Padding,
            (_, b' ') => LexerState::Indent,
            (state, b'"') if !matches!(state, LexerState::Padding | LexerState::Indent) => LexerState::Quoted,
            (state, _) => {
                self.stray_quote |= matches!(state, LexerState::AfterQuote | LexerState::Padding) || byte == b'"';
                LexerState::Unquoted
            }
        };
    }
}

impl<R: Read> Read for QuoteChecker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        for &byte in &buffer[..count] {
            self.advance(byte);
        }
        if self.state == LexerState::Quoted && (count == 0 || self.length > MAX_ROW) {
            return Err(io::Error::other(format!("row {}: a quote opens and never closes", self.row)));
        }
        if self.length > MAX_ROW {
            return Err(io::Error::other(format!("row {}: it is over 1 MiB long", self.row)));
        }
        if count == 0 {
            self.advance(b'\n');
        }
        Ok(count)
    }
}

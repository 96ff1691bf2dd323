//! CSV, with commas, semicolons, tabs or bars.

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
    /// The header's, once that is known.
    width: usize,
    /// The same, without the unnamed columns at its end.
    named: usize,
}

/// The delimiter is the one under which the header has the wanted columns.
pub(super) fn open(path: &Path, wanted: &[String]) -> Result<(Box<dyn Table>, Header)> {
    if BufReader::new(File::open(path)?).fill_buf()?.iter().take(64).any(|&byte| byte == 0) {
        bail!("it is not UTF-8 text; save it as \"CSV UTF-8\" or as .xlsx");
    }
    let with = |delimiter| {
        let mut table = Csv { path: path.into(), delimiter, width: usize::MAX, named: 0 };
        let header = likeliest_header(&mut table, wanted)?;
        let named = header.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Ok((Csv { width: header.names.len(), named, ..table }, header))
    };
    let fit = |tried: &Result<(Csv, Header)>| {
        tried.as_ref().ok().map(|(_, header)| (header.places.len(), header.names.len()))
    };
    let (table, header) = [b'|', b'\t', b';', b','].map(with).into_iter().max_by_key(fit).expect("there are four")?;
    Ok((Box::new(table), header))
}

impl Table for Csv {
    fn scan(&mut self, each: &mut dyn FnMut(&Record) -> Result<bool>) -> Result<()> {
        let mut file = BufReader::with_capacity(64 << 10, File::open(&self.path)?);
        if file.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
            file.consume(3);
        }
        let watch = Watch {
            file,
            delimiter: self.delimiter,
            at: At::RowStart,
            row: 1,
            length: 0,
            stray_quote: false,
            rows: VecDeque::new(),
        };
        let mut reader =
            csv::ReaderBuilder::new().delimiter(self.delimiter).has_headers(false).flexible(true).from_reader(watch);
        let (mut raw, mut record) = (csv::ByteRecord::new(), Record::default());
        while reader.read_byte_record(&mut raw)? {
            let (number, stray_quote) = reader.get_mut().rows.pop_front().expect("both have seen the row's end");
            record.cells.clear();
            record
                .cells
                .extend(raw.iter().map(|bytes| str::from_utf8(bytes).map_or(Cell::faulty(NOT_UTF_8), Cell::of_text)));
            (record.number, record.fault) = (number, None);
            if stray_quote {
                record.fault = Some(
                    "a quoted cell has text after it or a space before it; a quote inside one is written twice".into(),
                );
            } else if raw.len() > self.width && !record.is_blank() {
                let (cells, width, delimiter) = (raw.len(), self.width, self.delimiter as char);
                record.fault = Some(format!(
                    "it has {cells} cells and the header {width}; a cell with {delimiter:?} in it needs quotes"
                ));
            }
            if raw.len() < self.named && !record.is_blank() {
                record.fault =
                    Some(format!("it has {} cells and the header {}, so they may have shifted", raw.len(), self.named));
            }
            if !each(&record)? {
                break;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum At {
    RowStart,
    AfterReturn,
    CellStart,
    Bare,
    Quoted,
    AfterQuote,
    /// In spaces after a closing quote.
    Padding,
    /// In spaces at the start of a cell.
    Indent,
}

/// Watches the bytes on their way to the parser, which makes the best of broken quoting without a word, and does not
/// count empty rows.
struct Watch<R> {
    file: R,
    delimiter: u8,
    at: At,
    row: u32,
    length: usize,
    stray_quote: bool,
    /// The rows that have ended: their numbers, and whether they had a stray quote.
    rows: VecDeque<(u32, bool)>,
}

impl<R> Watch<R> {
    fn see(&mut self, byte: u8) {
        self.length += 1;
        self.at = match (self.at, byte) {
            (At::Quoted, b'"') => At::AfterQuote,
            (At::Quoted, _) => At::Quoted,
            (At::AfterReturn, b'\n') => At::RowStart,
            (at, b'\n' | b'\r') => {
                if !matches!(at, At::RowStart | At::AfterReturn) {
                    self.rows.push_back((self.row, std::mem::take(&mut self.stray_quote)));
                }
                (self.row, self.length) = (self.row.saturating_add(1), 0);
                if byte == b'\r' { At::AfterReturn } else { At::RowStart }
            }
            _ if byte == self.delimiter => At::CellStart,
            (At::Bare, _) => At::Bare,
            (At::AfterQuote | At::Padding, b' ') => At::Padding,
            (_, b' ') => At::Indent,
            (at, b'"') if !matches!(at, At::Padding | At::Indent) => At::Quoted,
            (at, _) => {
                self.stray_quote |= matches!(at, At::AfterQuote | At::Padding) || byte == b'"';
                At::Bare
            }
        };
    }
}

impl<R: Read> Read for Watch<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        buffer[..count].iter().for_each(|&byte| self.see(byte));
        if self.at == At::Quoted && (count == 0 || self.length > MAX_ROW) {
            return Err(io::Error::other(format!("row {}: a quote opens and never closes", self.row)));
        }
        if self.length > MAX_ROW {
            return Err(io::Error::other(format!("row {}: it is over 1 MiB long", self.row)));
        }
        if count == 0 {
            self.see(b'\n');
        }
        Ok(count)
    }
}

//! Reads a sheet's XML directly, for facts that calamine does not expose: hidden rows, formulas that were never
//! calculated, and rules that change how a number is displayed. Each can make a stored value differ from what the user
//! saw.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

/// A cell's row and column, both from 1.
type Position = (u32, u32);

/// An inclusive range of rows.
#[derive(Clone, Copy)]
struct RowSpan {
    top: u32,
    bottom: u32,
}

/// The facts about one sheet that affect how its cells are displayed.
#[derive(Default)]
pub(super) struct Markup {
    /// The numbers of the hidden rows, in ascending order.
    hidden_rows: Vec<u32>,
    /// The cells that have their own formula, in ascending order.
    formulas: Vec<Position>,
    /// For each column, the rows that each array formula fills, in ascending order.
    arrays: HashMap<u32, Vec<RowSpan>>,
    /// Whether the file asks to be recalculated when it is opened. Libraries that write workbooks set this flag, and
    /// store a dummy value such as 0 for each formula.
    awaits_calculation: bool,
    hides_zeros: bool,
    /// For each column, the span that covers all rows with a conditional number format.
    conditional: HashMap<u32, RowSpan>,
}

impl Markup {
    pub fn read(path: &Path, sheet: &str) -> Result<Self> {
        let mut archive = ZipArchive::new(File::open(path)?)?;
        let mut markup = Self::default();
        let mut id = None;
        visit_elements(&mut archive, "workbook.xml", |name, element| match name {
            "sheet" if attribute(element, "name").as_deref() == Some(sheet) => id = attribute(element, "id"),
            "calcPr" => markup.awaits_calculation |= flag(element, "fullCalcOnLoad"),
            _ => {}
        })?;
        let mut part = None;
        visit_elements(&mut archive, "workbook.xml.rels", |name, element| {
            if name == "Relationship" && attribute(element, "Id") == id {
                part = attribute(element, "Target");
            }
        })?;

        let mut row = 0_u32;
        let mut column = 0_u32;
        let mut ranges = String::new();
        let mut rules = Vec::new();
        visit_elements(&mut archive, &part.context("its sheet is missing")?, |name, element| match name {
            "row" => {
                row = attribute(element, "r").and_then(|number| number.parse().ok()).unwrap_or(row.saturating_add(1));
                column = 0;
                if flag(element, "hidden") {
                    markup.hidden_rows.push(row);
                }
            }
            "c" => match attribute(element, "r").and_then(|name| position(&name)) {
                Some((named_row, named_column)) => {
                    row = named_row;
                    column = named_column;
                }
                None => column = column.saturating_add(1),
            },
            "f" => {
                markup.formulas.push((row, column));
                let range = attribute(element, "ref").filter(|_| attribute(element, "t").as_deref() != Some("shared"));
                for (column, rows) in range.iter().filter(|range| range.contains(':')).flat_map(|range| columns(range))
                {
                    markup.arrays.entry(column).or_default().push(rows);
                }
            }
            "sheetView" => {
                markup.hides_zeros |= matches!(attribute(element, "showZeros").as_deref(), Some("0" | "false"))
            }
            "conditionalFormatting" => ranges = attribute(element, "sqref").unwrap_or_default(),
            "cfRule" => {
                if let Some(style) = attribute(element, "dxfId") {
                    rules.push((style, ranges.clone()));
                }
            }
            "sheetCalcPr" => markup.awaits_calculation |= flag(element, "fullCalcOnLoad"),
            _ => {}
        })?;
        if !rules.is_empty() {
            let styles = conditional_styles_for_numbers(&mut archive)?;
            let ranges = rules.iter().filter(|(style, _)| styles.contains(style)).flat_map(|(_, all)| all.split(' '));
            for (column, span) in ranges.flat_map(columns) {
                let rows = markup.conditional.entry(column).or_insert(span);
                rows.top = rows.top.min(span.top);
                rows.bottom = rows.bottom.max(span.bottom);
            }
        }
        Ok(markup)
    }

    /// Whether a sheet-level rule may override the cell's own number format.
    pub fn overrides_format(&self, (row, column): Position, number: f64) -> bool {
        self.hides_zeros && number == 0.0
            || self.conditional.get(&column).is_some_and(|span| (span.top..=span.bottom).contains(&row))
    }

    pub fn is_hidden(&self, row: u32) -> bool {
        self.hidden_rows.binary_search(&row).is_ok()
    }

    /// Whether a cell belongs to a formula that has not been calculated.
    pub fn is_uncalculated(&self, cell: Position, is_empty: bool) -> bool {
        let (row, column) = cell;
        let is_in_an_array = |arrays: &Vec<RowSpan>| {
            let above = &arrays[..arrays.partition_point(|span| span.top <= row)];
            above.last().is_some_and(|span| row <= span.bottom)
        };
        let has_formula = || self.formulas.binary_search(&cell).is_ok();
        if self.awaits_calculation {
            has_formula() || self.arrays.get(&column).is_some_and(is_in_an_array)
        } else {
            is_empty && has_formula()
        }
    }
}

/// Returns the ids of the conditional styles that set a number format.
fn conditional_styles_for_numbers(archive: &mut ZipArchive<File>) -> Result<HashSet<String>> {
    let mut count = 0_u32;
    let mut ids = HashSet::new();
    visit_elements(archive, "styles.xml", |name, _| match name {
        "dxf" => count += 1,
        "numFmt" if count > 0 => {
            ids.insert((count - 1).to_string());
        }
        _ => {}
    })?;
    Ok(ids)
}

/// Lists each column of a range such as `B2:C9`, with the range's rows.
fn columns(range: &str) -> impl Iterator<Item = (u32, RowSpan)> + use<> {
    let (first, last) = range.split_once(':').unwrap_or((range, range));
    let corners = position(first).zip(position(last)).into_iter();
    // A damaged file may name millions of columns, and no template uses more than 256 of one range.
    corners.flat_map(|((top, left), (bottom, right))| {
        (left..=right).take(256).map(move |column| (column, RowSpan { top, bottom }))
    })
}

/// Parses a cell reference such as `B12`.
fn position(name: &str) -> Option<Position> {
    let (letters, row) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let add = |column: u32, letter: char| column.checked_mul(26)?.checked_add(letter.to_digit(36)?.checked_sub(9)?);
    Some((row.parse().ok()?, letters.chars().try_fold(0, add)?))
}

fn flag(element: &BytesStart, name: &str) -> bool {
    matches!(attribute(element, name).as_deref(), Some("1" | "true"))
}

/// Calls `visit` for each XML element in the archive member whose path ends in `part`.
fn visit_elements(archive: &mut ZipArchive<File>, part: &str, mut visit: impl FnMut(&str, &BytesStart)) -> Result<()> {
    let ending = format!("/{}", part.trim_start_matches('/')).to_lowercase();
    let is_wanted = |path: &str| format!("/{}", path.replace('\\', "/")).to_lowercase().ends_with(&ending);
    let index = (0..archive.len())
        .find(|&index| archive.by_index_raw(index).is_ok_and(|file| file.name().is_ok_and(|path| is_wanted(&path))));
    let index = index.with_context(|| format!("it has no {part}"))?;
    let mut reader = Reader::from_reader(BufReader::new(archive.by_index(index)?));
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Start(element) | Event::Empty(element) => visit(element.local_name().as_ref(), &element),
            Event::Eof => return Ok(()),
            _ => {}
        }
    }
}

fn attribute(element: &BytesStart, name: &str) -> Option<String> {
    let found = element
        .attributes()
        .with_checks(false)
        .flatten()
        .find(|attribute| attribute.key.local_name().as_ref() == name)?;
    Some(found.normalized_value(quick_xml::XmlVersion::Implicit1_0).ok()?.into())
}

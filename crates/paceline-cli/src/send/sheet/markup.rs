//! What calamine does not tell of a sheet: the rows that are hidden, the formulas that were never calculated, and
//! the rules that change how a number is shown.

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

#[derive(Default)]
pub(super) struct Markup {
    /// In order.
    hidden_rows: Vec<u32>,
    /// The cells that have a formula of their own, in order.
    formulas: Vec<Position>,
    /// For each column, the first and last rows of each formula that fills several cells, in order.
    arrays: HashMap<u32, Vec<(u32, u32)>>,
    /// Whether the file asks to be calculated when it is opened. Programs that write workbooks do that, and store a
    /// stand-in such as 0 for each formula's value.
    awaits_calculation: bool,
    hides_zeros: bool,
    /// For each column, the first and last rows that have a conditional format for numbers.
    conditional: HashMap<u32, (u32, u32)>,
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

        let (mut row, mut column) = (0_u32, 0_u32);
        let (mut ranges, mut rules) = (String::new(), Vec::new());
        visit_elements(&mut archive, &part.context("its sheet is missing")?, |name, element| match name {
            "row" => {
                row = attribute(element, "r").and_then(|number| number.parse().ok()).unwrap_or(row.saturating_add(1));
                column = 0;
                markup.hidden_rows.extend(flag(element, "hidden").then_some(row));
            }
            "c" => {
                let named = attribute(element, "r").and_then(|name| position(&name));
                (row, column) = named.unwrap_or((row, column.saturating_add(1)));
            }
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
            "cfRule" => rules.extend(attribute(element, "dxfId").map(|style| (style, ranges.clone()))),
            "sheetCalcPr" => markup.awaits_calculation |= flag(element, "fullCalcOnLoad"),
            _ => {}
        })?;
        if !rules.is_empty() {
            let styles = conditional_styles_for_numbers(&mut archive)?;
            let ranges = rules.iter().filter(|(style, _)| styles.contains(style)).flat_map(|(_, all)| all.split(' '));
            for (column, (top, bottom)) in ranges.flat_map(columns) {
                let rows = markup.conditional.entry(column).or_insert((top, bottom));
                *rows = (rows.0.min(top), rows.1.max(bottom));
            }
        }
        Ok(markup)
    }

    /// Whether the sheet may show a number otherwise than its cell's own format does.
    pub fn overrides_format(&self, (row, column): Position, number: f64) -> bool {
        self.hides_zeros && number == 0.0
            || self.conditional.get(&column).is_some_and(|&(top, bottom)| (top..=bottom).contains(&row))
    }

    pub fn is_hidden(&self, row: u32) -> bool {
        self.hidden_rows.binary_search(&row).is_ok()
    }

    /// Whether a cell's value is a formula's that has not been calculated.
    pub fn is_uncalculated(&self, cell: Position, is_empty: bool) -> bool {
        let (row, column) = cell;
        let is_in_an_array = |arrays: &Vec<(u32, u32)>| {
            let above = &arrays[..arrays.partition_point(|&(top, _)| top <= row)];
            above.last().is_some_and(|&(_, bottom)| row <= bottom)
        };
        let has_formula = || self.formulas.binary_search(&cell).is_ok();
        match self.awaits_calculation {
            true => has_formula() || self.arrays.get(&column).is_some_and(is_in_an_array),
            false => is_empty && has_formula(),
        }
    }
}

/// The ids of the styles for conditional formats that have a number format.
fn conditional_styles_for_numbers(archive: &mut ZipArchive<File>) -> Result<HashSet<String>> {
    let (mut count, mut ids) = (0_u32, HashSet::new());
    visit_elements(archive, "styles.xml", |name, _| match name {
        "dxf" => count += 1,
        "numFmt" => ids.extend(count.checked_sub(1).map(|id| id.to_string())),
        _ => {}
    })?;
    Ok(ids)
}

/// Each column of a range such as `B2:C9`, with its first and last rows.
fn columns(range: &str) -> impl Iterator<Item = (u32, (u32, u32))> + use<> {
    let (first, last) = range.split_once(':').unwrap_or((range, range));
    let corners = position(first).zip(position(last)).into_iter();
    // No template takes more of one range's columns than this, and a damaged file may name millions.
    corners
        .flat_map(|((top, left), (bottom, right))| (left..=right).take(256).map(move |column| (column, (top, bottom))))
}

/// Reads a name such as `B12`.
fn position(name: &str) -> Option<Position> {
    let (letters, row) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let add = |column: u32, letter: char| column.checked_mul(26)?.checked_add(letter.to_digit(36)?.checked_sub(9)?);
    Some((row.parse().ok()?, letters.chars().try_fold(0, add)?))
}

fn flag(element: &BytesStart, name: &str) -> bool {
    matches!(attribute(element, name).as_deref(), Some("1" | "true"))
}

/// Visits each element, with its name, in the part whose path ends in `part`.
fn visit_elements(archive: &mut ZipArchive<File>, part: &str, mut visit: impl FnMut(&str, &BytesStart)) -> Result<()> {
    let ending = format!("/{}", part.trim_start_matches('/')).to_lowercase();
    let is_wanted = |path: &str| format!("/{}", path.replace('\\', "/")).to_lowercase().ends_with(&ending);
    let index = (0..archive.len())
        .find(|&index| archive.by_index_raw(index).is_ok_and(|file| file.name().is_ok_and(|path| is_wanted(&path))));
    let mut reader =
        Reader::from_reader(BufReader::new(archive.by_index(index.with_context(|| format!("it has no {part}"))?)?));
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

//! The rows of a sheet that are hidden, as a filter hides them. calamine does not tell.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

/// Their numbers, in order.
pub(super) fn rows(path: &Path, sheet: &str) -> Result<Vec<u32>> {
    let (mut archive, mut id, mut part) = (ZipArchive::new(File::open(path)?)?, None, None);
    each(&mut archive, "workbook.xml", "sheet", |element| {
        id = id.take().or(attribute(element, "id").filter(|_| attribute(element, "name").as_deref() == Some(sheet)));
    })?;
    each(&mut archive, "workbook.xml.rels", "Relationship", |element| {
        part = part.take().or(attribute(element, "Target").filter(|_| attribute(element, "Id") == id));
    })?;

    let (mut hidden, mut number) = (Vec::new(), 0_u32);
    each(&mut archive, &part.context("its sheet is missing")?, "row", |row| {
        number = attribute(row, "r").and_then(|number| number.parse().ok()).unwrap_or(number.saturating_add(1));
        hidden.extend(matches!(attribute(row, "hidden").as_deref(), Some("1" | "true")).then_some(number));
    })?;
    Ok(hidden)
}

/// Visits the elements called `name`, in the part whose path ends in `part`.
fn each(archive: &mut ZipArchive<File>, part: &str, name: &str, mut visit: impl FnMut(&BytesStart)) -> Result<()> {
    let ending = format!("/{}", part.trim_start_matches('/')).to_lowercase();
    let is_it = |path: &str| format!("/{}", path.replace('\\', "/")).to_lowercase().ends_with(&ending);
    let index = (0..archive.len())
        .find(|&index| archive.by_index_raw(index).is_ok_and(|file| file.name().is_ok_and(|path| is_it(&path))));
    let mut reader =
        Reader::from_reader(BufReader::new(archive.by_index(index.with_context(|| format!("it has no {part}"))?)?));
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Start(element) | Event::Empty(element) if element.local_name().as_ref() == name => visit(&element),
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

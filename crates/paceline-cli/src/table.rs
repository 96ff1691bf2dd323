//! Formats JSON values as text and as aligned tables for a terminal. The values may come from anyone's message, so
//! control characters are always escaped.

use serde_json::Value;

/// Formats one value for a table's cell.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text),
        other => printable(&other.to_string()),
    }
}

/// Escapes control characters, so that the terminal shows them instead of acting on them.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().collect() } else { c.to_string() }).collect()
}

/// Lays out an array of objects as a table, or returns `None` if there are no rows. Each of `columns` pairs a heading
/// with the name of the field to show under it.
pub fn table(columns: &[(&str, &str)], rows: &Value) -> Option<String> {
    let rows = rows.as_array().filter(|rows| !rows.is_empty())?;
    let headings = columns.iter().map(|(heading, _)| heading.to_uppercase()).collect();
    let cells = rows.iter().map(|row| columns.iter().map(|(_, field)| cell(&row[field])).collect());
    let lines: Vec<Vec<String>> = [headings].into_iter().chain(cells).collect();
    let widths: Vec<usize> = (0..columns.len())
        .map(|column| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0))
        .collect();
    let render = |line: &Vec<String>| {
        let padded: String = line.iter().zip(&widths).map(|(text, width)| format!("{text:width$}  ")).collect();
        padded.trim_end().to_owned()
    };
    Some(lines.iter().map(render).collect::<Vec<_>>().join("\n"))
}

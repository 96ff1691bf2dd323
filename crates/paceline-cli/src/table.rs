//! Tables for a terminal.

use serde_json::Value;

/// A value as text. Control characters are shown, not obeyed: they may come from anyone's message.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text),
        other => printable(&other.to_string()),
    }
}

pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().collect() } else { c.to_string() }).collect()
}

/// `columns` are headings, with the fields of the objects in `rows`. `None` if there are no rows.
pub fn table(columns: &[(&str, &str)], rows: &Value) -> Option<String> {
    let rows = rows.as_array().filter(|rows| !rows.is_empty())?;
    let headings = columns.iter().map(|(heading, _)| heading.to_uppercase()).collect();
    let cells = rows.iter().map(|row| columns.iter().map(|(_, field)| cell(&row[field])).collect());
    let lines: Vec<Vec<String>> = [headings].into_iter().chain(cells).collect();
    let widths: Vec<usize> = (0..columns.len())
        .map(|column| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0))
        .collect();
    let render = |line: &Vec<String>| {
        line.iter()
            .zip(&widths)
            .map(|(text, width)| format!("{text:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    Some(lines.iter().map(render).collect::<Vec<_>>().join("\n"))
}

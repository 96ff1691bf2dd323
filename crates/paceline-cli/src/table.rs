//! Formats text and aligned tables for a terminal. The text may come from anyone's message, so control characters are
//! always escaped.

/// Escapes control characters, so that the terminal shows them instead of acting on them.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().collect() } else { c.to_string() }).collect()
}

/// Lays out `rows` under `headings`, or returns `None` if there are no rows. A cell without a value shows a dash.
pub fn table<const COLUMNS: usize>(
    headings: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [Option<String>; COLUMNS]>,
) -> Option<String> {
    let mut lines = vec![headings.map(str::to_uppercase)];
    lines.extend(rows.into_iter().map(|row| row.map(|cell| printable(cell.as_deref().unwrap_or("-")))));
    if lines.len() == 1 {
        return None;
    }
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0));
    let render = |line: &[String; COLUMNS]| {
        let padded: String = line.iter().zip(&widths).map(|(text, width)| format!("{text:width$}  ")).collect();
        padded.trim_end().to_owned()
    };
    Some(lines.iter().map(render).collect::<Vec<_>>().join("\n"))
}

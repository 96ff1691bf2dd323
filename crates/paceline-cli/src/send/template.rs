//! A request body with `{{column}}` marks in its strings. A cell always stays text, and is never read for marks.

use anyhow::{Result, bail, ensure};
use paceline_core::classify::phone;
use serde_json::Value;

use super::sheet::{Cell, column_name};
use crate::table::printable;

pub struct Template {
    /// The columns that it names.
    pub columns: Vec<String>,
    pieces: Vec<Piece>,
}

enum Piece {
    Json(String),
    Text { runs: Vec<Run>, is_address: bool },
}

enum Run {
    Literal(String),
    Column(usize),
}

impl Template {
    /// With `has_phones`, what fills `to` and `from` must be a phone number or an email address.
    pub fn parse(text: &str, has_phones: bool) -> Result<Self> {
        let body: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(body.is_object(), "it must be a JSON object");
        let mut template = Self { columns: Vec::new(), pieces: Vec::new() };
        template.add(&body, if has_phones { &["to", "from"] } else { &[] }, false)?;
        ensure!(!template.columns.is_empty(), "it has no {{{{column}}}} mark, so every row would be the same message");
        Ok(template)
    }

    fn add(&mut self, value: &Value, addresses: &[&str], is_address: bool) -> Result<()> {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                for (index, (name, value)) in fields.iter().enumerate() {
                    ensure!(!name.contains("{{"), "a mark can stand in a value, but not in the name {name:?}");
                    self.pieces.push(Piece::Json(format!(
                        "{}{}:",
                        if index == 0 { '{' } else { ',' },
                        Value::from(name.as_str())
                    )));
                    self.add(value, &[], addresses.contains(&name.as_str()))?;
                }
                self.pieces.push(Piece::Json("}".into()));
            }
            Value::Array(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    self.pieces.push(Piece::Json(if index == 0 { "[" } else { "," }.into()));
                    self.add(item, &[], false)?;
                }
                self.pieces.push(Piece::Json("]".into()));
            }
            Value::String(text) if text.contains("{{") || text.contains("}}") => {
                let runs = self.runs(text)?;
                self.pieces.push(Piece::Text { runs, is_address });
            }
            other => self.pieces.push(Piece::Json(other.to_string())),
        }
        Ok(())
    }

    fn runs(&mut self, text: &str) -> Result<Vec<Run>> {
        let (mut runs, mut rest) = (Vec::new(), text);
        loop {
            let (literal, mark) =
                rest.split_once("{{").map_or((rest, None), |(literal, after)| (literal, Some(after.split_once("}}"))));
            runs.push(Run::Literal(literal.into()));
            match mark {
                None if !literal.contains("}}") => return Ok(runs),
                Some(Some((name, after)))
                    if !literal.contains("}}") && !name.trim().is_empty() && !name.contains(['{', '}']) =>
                {
                    runs.push(Run::Column(self.column(name)));
                    rest = after;
                }
                _ => bail!("{text:?} has a broken mark; write {{{{column}}}}"),
            }
        }
    }

    /// The place of a column among [`Template::columns`], which it is added to if need be.
    pub fn column(&mut self, name: &str) -> usize {
        let name = column_name(name);
        self.columns.iter().position(|known| *known == name).unwrap_or_else(|| {
            self.columns.push(name);
            self.columns.len() - 1
        })
    }

    /// The text of one of its columns, or what is wrong with the cell.
    pub fn text<'c>(&self, column: usize, cell: Option<&'c Cell>) -> Result<&'c str, String> {
        let fault = match cell.map_or(Ok(""), |cell| cell.as_deref().map_err(|fault| *fault)) {
            Ok("") => "is empty".into(),
            Ok(text) if is_scientific(text) => {
                format!("is {text}, a number in scientific notation whose digits are lost; store it as text")
            }
            Ok(text) if is_spreadsheet_error(text) => {
                format!("is {text}, which a spreadsheet shows in place of a value")
            }
            Ok(text) if text.starts_with("=\"") && text.ends_with('"') => {
                "is wrapped in =\"…\" for a spreadsheet; save the sheet again".into()
            }
            Ok(text) if text.contains(['\u{fffd}', '\0']) => {
                "has characters that were damaged by an earlier conversion".into()
            }
            Ok(text) => return Ok(text),
            Err(fault) => fault.into(),
        };
        Err(format!("`{}` {fault}", self.columns[column]))
    }

    pub fn render<'c>(&self, cell: impl Fn(usize) -> Option<&'c Cell>, body: &mut Vec<u8>) -> Result<(), String> {
        let mut filled = String::new();
        for piece in &self.pieces {
            match piece {
                Piece::Json(json) => body.extend_from_slice(json.as_bytes()),
                Piece::Text { runs, is_address } => {
                    filled.clear();
                    for run in runs {
                        filled += match run {
                            Run::Literal(text) => text,
                            Run::Column(column) => self.text(*column, cell(*column))?,
                        };
                    }
                    if *is_address && !filled.contains('@') {
                        filled = international(&filled)
                            .map_err(|fault| format!("\"{:.40}\" {fault}", printable(&filled)))?;
                    }
                    serde_json::to_writer(&mut *body, &filled).expect("a string always serialises");
                }
            }
        }
        Ok(())
    }
}

/// `#REF!` and its kin in any language, and the `####` of a column that is too narrow.
fn is_spreadsheet_error(text: &str) -> bool {
    let Some(name) = text.strip_prefix('#') else { return false };
    let is_shouted = name.ends_with(['!', '?'])
        && name.starts_with(|c: char| c.is_uppercase() || "¡¿".contains(c))
        && !name.contains(|c: char| c.is_lowercase() || c == ' ');
    is_shouted || ["N/A", "NV", "N/D", "N/B"].contains(&name) || name.len() > 2 && name.bytes().all(|byte| byte == b'#')
}

/// As a spreadsheet writes a long number: `1.55502E+10`.
fn is_scientific(text: &str) -> bool {
    let is_number =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || b".,".contains(&byte));
    text.split_once('+')
        .is_some_and(|(left, exponent)| left.strip_suffix(['E', 'e']).is_some_and(is_number) && is_number(exponent))
}

/// `+` and the digits, if there is no doubt about whose number it is.
pub fn international(text: &str) -> Result<String, &'static str> {
    // A spreadsheet's mark for text, and the fraction of a number that went through a float.
    let text = text.trim_start_matches('\'');
    let has_fraction = |(whole, _): &(&str, &str)| {
        whole.len() > 6 && whole.trim_start_matches('+').bytes().all(|byte| byte.is_ascii_digit())
    };
    let text = match text.split_once('.').filter(has_fraction) {
        Some((whole, "0" | "00")) => whole,
        Some(_) => return Err("has a fraction, so it is no phone number"),
        None => text,
    };
    let number = phone(text).ok_or("is neither a phone number nor an email address")?;
    let has_prefix = text.contains('+') || text.trim_start_matches(|c: char| !c.is_ascii_digit()).starts_with("00");
    match number.as_bytes() {
        _ if text.contains("(0)") => Err("has a (0) that is dialled only at home; leave it out"),
        [_, b'0', ..] => Err("has no country code; begin it with + and the code"),
        // Ten digits or fewer are far more often a national number than a whole one.
        digits if !has_prefix && digits.len() <= 11 => Err("may lack its country code; begin it with + and the code"),
        _ => Ok(number.into()),
    }
}

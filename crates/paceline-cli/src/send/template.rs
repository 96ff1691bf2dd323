//! A request body with `{{column}}` marks in its strings. A cell always stays text, and is never read for marks.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::address::{self, Country};
use super::sheet::{Cell, column_name};
use crate::table::printable;

pub struct Template {
    /// The columns that it names.
    pub columns: Vec<String>,
    pieces: Vec<Piece>,
}

enum Piece {
    Json(String),
    Text { runs: Vec<Run>, role: Role },
}

/// What a string of the body is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Text,
    /// A `to` or a `from` that cells fill: a phone number, or email addresses.
    Address,
    /// A phone number if it looks like one. It may also be something else, such as a user's id.
    PerhapsPhone,
}

/// One of the body's strings, with its marks filled.
pub struct Filled<'f> {
    pub text: &'f mut String,
    pub role: Role,
    /// How many addresses the template itself lists there.
    addresses: usize,
}

enum Run {
    Literal(String),
    Column(usize),
}

impl Template {
    /// `phones` are the JSON pointers at which the body may have a phone number.
    pub fn parse(text: &str, phones: &[String]) -> Result<Self> {
        let body: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(body.is_object(), "it must be a JSON object");
        let mut template = Self { columns: Vec::new(), pieces: Vec::new() };
        template.add(&body, "", phones)?;
        ensure!(!template.columns.is_empty(), "it has no {{{{column}}}} mark, so every row would be the same message");
        Ok(template)
    }

    fn add(&mut self, value: &Value, pointer: &str, phones: &[String]) -> Result<()> {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                for (index, (name, value)) in fields.iter().enumerate() {
                    ensure!(!name.contains("{{"), "a mark can stand in a value, but not in the name {name:?}");
                    self.pieces.push(Piece::Json(format!(
                        "{}{}:",
                        if index == 0 { '{' } else { ',' },
                        Value::from(name.as_str())
                    )));
                    self.add(value, &format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")), phones)?;
                }
                self.pieces.push(Piece::Json("}".into()));
            }
            Value::Array(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    self.pieces.push(Piece::Json(if index == 0 { "[" } else { "," }.into()));
                    self.add(item, &format!("{pointer}/{index}"), phones)?;
                }
                self.pieces.push(Piece::Json("]".into()));
            }
            Value::String(text) => {
                let runs = self.runs(text)?;
                let has_marks = runs.len() > 1;
                let role = match pointer {
                    _ if !phones.iter().any(|phone| phone == pointer) => Role::Text,
                    "/to" | "/from" if has_marks => Role::Address,
                    // The provider knows its own senders, however they are spelt.
                    "/from" => Role::Text,
                    _ => Role::PerhapsPhone,
                };
                let is_fixed = !has_marks && role == Role::Text;
                self.pieces.push(if is_fixed { Piece::Json(value.to_string()) } else { Piece::Text { runs, role } });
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
        let fault = match cell.map_or(Ok(""), |cell| cell.shown.as_deref().map_err(|fault| *fault)) {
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

    /// Writes the body of one row, or says what is wrong with the row.
    pub fn render<'c>(
        &self,
        cell: impl Fn(usize) -> Option<&'c Cell>,
        country: Option<Country>,
        body: &mut Vec<u8>,
    ) -> Result<(), String> {
        let finish = |Filled { text, role, addresses }: Filled| {
            let checked = match role {
                Role::Text => Ok(()),
                Role::PerhapsPhone if address::is_no_number(text) => Ok(()),
                Role::Address if text.contains('@') => address::check_emails(text, addresses),
                Role::Address | Role::PerhapsPhone => address::phone_number(text, country).map(|number| *text = number),
            };
            checked.map_err(|fault| quoted(text, fault))
        };
        self.fill(|column| self.text(column, cell(column)), finish, body)
    }

    /// Writes a body. `finish` may change each string that has been filled, before that is written.
    pub fn fill<'c, E>(
        &self,
        text_of: impl Fn(usize) -> Result<&'c str, E>,
        finish: impl Fn(Filled) -> Result<(), E>,
        body: &mut Vec<u8>,
    ) -> Result<(), E> {
        let mut text = String::new();
        for piece in &self.pieces {
            match piece {
                Piece::Json(json) => body.extend_from_slice(json.as_bytes()),
                Piece::Text { runs, role } => {
                    text.clear();
                    let mut addresses = 1;
                    for run in runs {
                        match run {
                            Run::Literal(literal) => {
                                text += literal;
                                addresses += if *role == Role::Address { literal.matches(',').count() } else { 0 };
                            }
                            Run::Column(column) => text += text_of(*column)?,
                        }
                    }
                    finish(Filled { text: &mut text, role: *role, addresses })?;
                    serde_json::to_writer(&mut *body, &text).expect("a string always serialises");
                }
            }
        }
        Ok(())
    }
}

/// A fault, after the beginning of the text that has it.
pub fn quoted(text: &str, fault: &str) -> String {
    format!("\"{:.40}\" {fault}", printable(text))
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

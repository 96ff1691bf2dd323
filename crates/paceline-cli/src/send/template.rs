//! A request body with `{{column}}` marks in its strings. A cell always stays text, and is never read for marks.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::address::{self, Country};
use super::sheet::{Cell, column_name};
use crate::table::printable;

pub struct Template {
    /// The columns that it names.
    pub columns: Vec<String>,
    segments: Vec<Segment>,
}

enum Segment {
    Json(String),
    Text { fragments: Vec<Fragment>, role: FieldRole },
}

/// What a string of the body is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldRole {
    Text,
    /// A `to` or a `from` that cells fill: a phone number, or email addresses.
    Address,
    /// A phone number if it looks like one. It may also be something else, such as a user's id.
    MaybePhone,
}

/// One of the body's strings, with its marks filled.
pub struct FilledString<'f> {
    pub text: &'f mut String,
    pub role: FieldRole,
    /// How many addresses the template itself lists there.
    addresses: usize,
}

enum Fragment {
    Literal(String),
    Column(usize),
}

impl Template {
    /// `phones` are the JSON pointers at which the body may have a phone number.
    pub fn parse(text: &str, phones: &[String]) -> Result<Self> {
        let body: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(body.is_object(), "it must be a JSON object");
        let mut template = Self { columns: Vec::new(), segments: Vec::new() };
        template.add(&body, "", phones)?;
        ensure!(!template.columns.is_empty(), "it has no {{{{column}}}} mark, so every row would be the same message");
        Ok(template)
    }

    fn add(&mut self, value: &Value, pointer: &str, phones: &[String]) -> Result<()> {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                for (index, (name, value)) in fields.iter().enumerate() {
                    ensure!(!name.contains("{{"), "a mark can stand in a value, but not in the name {name:?}");
                    self.segments.push(Segment::Json(format!(
                        "{}{}:",
                        if index == 0 { '{' } else { ',' },
                        Value::from(name.as_str())
                    )));
                    self.add(value, &format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")), phones)?;
                }
                self.segments.push(Segment::Json("}".into()));
            }
            Value::Array(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    self.segments.push(Segment::Json(if index == 0 { "[" } else { "," }.into()));
                    self.add(item, &format!("{pointer}/{index}"), phones)?;
                }
                self.segments.push(Segment::Json("]".into()));
            }
            Value::String(text) => {
                let fragments = self.fragments(text)?;
                let has_marks = fragments.len() > 1;
                let role = match pointer {
                    _ if !phones.iter().any(|phone| phone == pointer) => FieldRole::Text,
                    "/to" | "/from" if has_marks => FieldRole::Address,
                    // The provider knows its own senders, however they are spelt.
                    "/from" => FieldRole::Text,
                    _ => FieldRole::MaybePhone,
                };
                let is_fixed = !has_marks && role == FieldRole::Text;
                self.segments.push(if is_fixed {
                    Segment::Json(value.to_string())
                } else {
                    Segment::Text { fragments, role }
                });
            }
            other => self.segments.push(Segment::Json(other.to_string())),
        }
        Ok(())
    }

    fn fragments(&mut self, text: &str) -> Result<Vec<Fragment>> {
        let (mut fragments, mut rest) = (Vec::new(), text);
        loop {
            let (literal, mark) =
                rest.split_once("{{").map_or((rest, None), |(literal, after)| (literal, Some(after.split_once("}}"))));
            fragments.push(Fragment::Literal(literal.into()));
            match mark {
                None if !literal.contains("}}") => return Ok(fragments),
                Some(Some((name, after)))
                    if !literal.contains("}}") && !name.trim().is_empty() && !name.contains(['{', '}']) =>
                {
                    fragments.push(Fragment::Column(self.column(name)));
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
        let error = match cell.map_or(Ok(""), |cell| cell.shown.as_deref().map_err(|error| *error)) {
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
            Err(error) => error.into(),
        };
        Err(format!("`{}` {error}", self.columns[column]))
    }

    /// Writes the body of one row, or says what is wrong with the row.
    pub fn render<'c>(
        &self,
        cell: impl Fn(usize) -> Option<&'c Cell>,
        country: Option<Country>,
        body: &mut Vec<u8>,
    ) -> Result<(), String> {
        let finish = |FilledString { text, role, addresses }: FilledString| {
            let checked = match role {
                FieldRole::Text => Ok(()),
                FieldRole::MaybePhone if address::is_not_a_phone_number(text) => Ok(()),
                FieldRole::Address if text.contains('@') => address::check_emails(text, addresses),
                FieldRole::Address | FieldRole::MaybePhone => {
                    address::phone_number(text, country).map(|number| *text = number)
                }
            };
            checked.map_err(|error| quote_with_error(text, error))
        };
        self.fill(|column| self.text(column, cell(column)), finish, body)
    }

    /// Writes a body. `finish` may change each string that has been filled, before that is written.
    pub fn fill<'c, E>(
        &self,
        text_of: impl Fn(usize) -> Result<&'c str, E>,
        finish: impl Fn(FilledString) -> Result<(), E>,
        body: &mut Vec<u8>,
    ) -> Result<(), E> {
        let mut text = String::new();
        for segment in &self.segments {
            match segment {
                Segment::Json(json) => body.extend_from_slice(json.as_bytes()),
                Segment::Text { fragments, role } => {
                    text.clear();
                    let mut addresses = 1;
                    for fragment in fragments {
                        match fragment {
                            Fragment::Literal(literal) => {
                                text += literal;
                                addresses += if *role == FieldRole::Address { literal.matches(',').count() } else { 0 };
                            }
                            Fragment::Column(column) => text += text_of(*column)?,
                        }
                    }
                    finish(FilledString { text: &mut text, role: *role, addresses })?;
                    serde_json::to_writer(&mut *body, &text).expect("a string always serialises");
                }
            }
        }
        Ok(())
    }
}

/// A fault, after the beginning of the text that has it.
pub fn quote_with_error(text: &str, error: &str) -> String {
    format!("\"{:.40}\" {error}", printable(text))
}

/// `#REF!` and its kin in any language, and the `####` of a column that is too narrow.
fn is_spreadsheet_error(text: &str) -> bool {
    let Some(name) = text.strip_prefix('#') else { return false };
    let looks_like_error_code = name.ends_with(['!', '?'])
        && name.starts_with(|c: char| c.is_uppercase() || "¡¿".contains(c))
        && !name.contains(|c: char| c.is_lowercase() || c == ' ');
    looks_like_error_code
        || ["N/A", "NV", "N/D", "N/B"].contains(&name)
        || name.len() > 2 && name.bytes().all(|byte| byte == b'#')
}

/// As a spreadsheet writes a long number: `1.55502E+10`.
fn is_scientific(text: &str) -> bool {
    let is_number =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || b".,".contains(&byte));
    text.split_once('+')
        .is_some_and(|(left, exponent)| left.strip_suffix(['E', 'e']).is_some_and(is_number) && is_number(exponent))
}

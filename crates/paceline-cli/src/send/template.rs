//! A template is a JSON request body with `{{column}}` placeholders in its strings.
//!
//! The template is compiled once into literal JSON and strings to fill. A cell's text is always JSON-escaped and is
//! never searched for placeholders, so no cell can change the structure of a body.

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use super::address::{self, Country};
use super::sheet::{Cell, column_name};
use crate::table::printable;

pub struct Template {
    /// The columns that a table must have: those that placeholders name, and the id column.
    pub columns: Vec<String>,
    segments: Vec<Segment>,
}

/// A part of the compiled body: either literal JSON, or a string that is filled and validated for each row.
enum Segment {
    Json(String),
    Text { fragments: Vec<Fragment>, role: FieldRole },
}

/// The meaning of a string in the body, which decides how the string is validated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldRole {
    Text,
    /// A `to` or `from` field with placeholders. It must hold a phone number or email addresses.
    Address,
    /// A field that is validated only if it looks like a phone number. It may also hold a user id, for example.
    MaybePhone,
}

/// One of the body's strings, after its placeholders have been filled.
pub struct FilledString<'f> {
    pub text: &'f mut String,
    pub role: FieldRole,
    /// The number of comma-separated addresses that the template lists in this string.
    addresses: usize,
}

/// A part of a string: literal text, or a placeholder with its index in [`Template::columns`].
enum Fragment {
    Literal(String),
    Column(usize),
}

impl Template {
    /// Compiles a template. `phones` are the JSON pointers at which the body may have a phone number.
    pub fn parse(text: &str, phones: &[String]) -> Result<Self> {
        let body: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(body.is_object(), "it must be a JSON object");
        let mut template = Self { columns: Vec::new(), segments: Vec::new() };
        template.add(&body, "", phones)?;
        ensure!(!template.columns.is_empty(), "it has no {{{{column}}}} mark, so every row would be the same message");
        Ok(template)
    }

    /// Appends the segments for `value`, which is at the JSON pointer `pointer`.
    fn add(&mut self, value: &Value, pointer: &str, phones: &[String]) -> Result<()> {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                for (index, (name, value)) in fields.iter().enumerate() {
                    ensure!(!name.contains("{{"), "a mark can stand in a value, but not in the name {name:?}");
                    let separator = if index == 0 { '{' } else { ',' };
                    self.segments.push(Segment::Json(format!("{separator}{}:", Value::from(name.as_str()))));
                    let escaped_name = name.replace('~', "~0").replace('/', "~1");
                    self.add(value, &format!("{pointer}/{escaped_name}"), phones)?;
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
                let has_placeholders = fragments.len() > 1;
                let role = match pointer {
                    _ if !phones.iter().any(|phone| phone == pointer) => FieldRole::Text,
                    "/to" | "/from" if has_placeholders => FieldRole::Address,
                    // A fixed sender is left as written, because the provider recognizes its own senders.
                    "/from" => FieldRole::Text,
                    _ => FieldRole::MaybePhone,
                };
                let is_fixed = !has_placeholders && role == FieldRole::Text;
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

    /// Splits a string into literal text and placeholders.
    fn fragments(&mut self, text: &str) -> Result<Vec<Fragment>> {
        let malformed = || anyhow!("{text:?} has a broken mark; write {{{{column}}}}");
        let mut fragments = Vec::new();
        let mut rest = text;
        while let Some((literal, after_opening)) = rest.split_once("{{") {
            let (name, after_closing) = after_opening.split_once("}}").ok_or_else(malformed)?;
            if literal.contains("}}") || name.trim().is_empty() || name.contains(['{', '}']) {
                return Err(malformed());
            }
            fragments.push(Fragment::Literal(literal.into()));
            fragments.push(Fragment::Column(self.column(name)));
            rest = after_closing;
        }
        if rest.contains("}}") {
            return Err(malformed());
        }
        fragments.push(Fragment::Literal(rest.into()));
        Ok(fragments)
    }

    /// Returns a column's index in [`Template::columns`], and adds the column if it is new.
    pub fn column(&mut self, name: &str) -> usize {
        let name = column_name(name);
        if let Some(index) = self.columns.iter().position(|known| *known == name) {
            return index;
        }
        self.columns.push(name);
        self.columns.len() - 1
    }

    /// Returns the text of the cell in `column`, or the reason that the cell cannot be used.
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

    /// Writes the body of one row, with its addresses validated and normalized, or returns why the row is invalid.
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
                    *text = address::phone_number(text, country).map_err(|error| quote_with_error(text, error))?;
                    Ok(())
                }
            };
            checked.map_err(|error| quote_with_error(text, error))
        };
        self.fill(|column| self.text(column, cell(column)), finish, body)
    }

    /// Writes a body. `finish` may change or reject each filled string before the string is written.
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
                                if *role == FieldRole::Address {
                                    addresses += literal.matches(',').count();
                                }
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

/// Formats an error message that quotes the first 40 characters of the offending text.
pub fn quote_with_error(text: &str, error: &str) -> String {
    format!("\"{:.40}\" {error}", printable(text))
}

/// Whether a text is an error value such as `#REF!` in any language, or the `####` of a column that is too narrow.
fn is_spreadsheet_error(text: &str) -> bool {
    let Some(name) = text.strip_prefix('#') else { return false };
    let looks_like_error_code = name.ends_with(['!', '?'])
        && name.starts_with(|c: char| c.is_uppercase() || "¡¿".contains(c))
        && !name.contains(|c: char| c.is_lowercase() || c == ' ');
    looks_like_error_code
        || ["N/A", "NV", "N/D", "N/B"].contains(&name)
        || name.len() > 2 && name.bytes().all(|byte| byte == b'#')
}

/// Whether a text is in the scientific notation that a spreadsheet uses for long numbers, such as `1.55502E+10`.
fn is_scientific(text: &str) -> bool {
    let is_number =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || b".,".contains(&byte));
    text.split_once('+')
        .is_some_and(|(left, exponent)| left.strip_suffix(['E', 'e']).is_some_and(is_number) && is_number(exponent))
}

//! Represents a TOML document as a tree that keeps the source location of each value.
//!
//! Deserialising into structs would stop at the first error. A [`Field`] records an error and carries on, so that one
//! run reports all errors.

use std::ops::{Range, RangeInclusive};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostics::{Diagnostics, Location, suggest};
use crate::claim::{NAME_SYNTAX, is_name};
use crate::limit::parse_span;
use crate::time::Span;

/// The table whose lines may hold a credential, and so are never quoted in an error.
const ACCOUNTS: &str = "accounts";

/// A value in the document, with its name. The items of a list have the list's name.
pub(super) struct Node {
    name: String,
    name_location: Location,
    location: Location,
    value: Value,
}

enum Value {
    Text(String),
    /// An integer, or `None` if the integer is negative or too large.
    Integer(Option<u64>),
    Boolean(bool),
    List(Vec<Node>),
    Table(Vec<Node>),
    /// A float or a date, which no setting accepts.
    Other,
}

impl Node {
    /// Parses `text`, and records its syntax errors in `diagnostics`.
    pub fn parse(text: &str, in_preset: bool, diagnostics: &Diagnostics) -> Self {
        let (table, errors) = DeTable::parse_recoverable(text);
        let location = Location { in_preset, ..Location::default() };
        for error in errors {
            let bytes = error.span().unwrap_or_default();
            let is_sensitive = may_be_in_accounts(text, &bytes);
            diagnostics.add(&Location { in_preset, bytes, is_sensitive }, error.message());
        }
        Self::convert(String::new(), location, Spanned::new(0..0, DeValue::Table(table.into_inner())))
    }

    fn convert(name: String, name_location: Location, value: Spanned<DeValue>) -> Self {
        let is_sensitive = name_location.is_sensitive || name == ACCOUNTS;
        let at = |bytes| Location { in_preset: name_location.in_preset, bytes, is_sensitive };
        let location = at(value.span());
        let value = match value.into_inner() {
            DeValue::String(text) => Value::Text(text.into_owned()),
            DeValue::Integer(number) => Value::Integer(u64::from_str_radix(number.as_str(), number.radix()).ok()),
            DeValue::Boolean(flag) => Value::Boolean(flag),
            DeValue::Array(items) => {
                Value::List(items.into_iter().map(|item| Self::convert(name.clone(), at(item.span()), item)).collect())
            }
            DeValue::Table(table) => {
                let entry = |(key, value): (Spanned<_>, _)| Self::convert(format!("{key}"), at(key.span()), value);
                let mut entries: Vec<Node> = table.into_iter().map(entry).collect();
                entries.sort_by_key(|entry| entry.name_location.bytes.start);
                Value::Table(entries)
            }
            DeValue::Float(_) | DeValue::Datetime(_) => Value::Other,
        };
        Self { name, name_location, location, value }
    }

    /// Merges `overrides` into this table. Tables are merged down to `depth` levels, and a deeper entry replaces the
    /// entry of the same name entirely.
    pub fn overlay(&mut self, overrides: Node, depth: usize) {
        match (&mut self.value, overrides.value) {
            (Value::Table(entries), Value::Table(new_entries)) if depth > 0 => {
                let inherited = entries.len();
                for new in new_entries {
                    match entries[..inherited].iter_mut().find(|old| old.name == new.name) {
                        Some(old) => old.overlay(new, depth - 1),
                        None => entries.push(new),
                    }
                }
            }
            (_, value) => *self = Node { value, ..overrides },
        }
    }

    pub fn read<'d>(&'d self, diagnostics: &'d Diagnostics) -> Field<'d> {
        Field { node: self, diagnostics }
    }
}

/// Whether the lines of a syntax error may belong to `accounts`. Broken text has no tree to ask, so this looks for the
/// word between the last table header and the end of the error's last line.
fn may_be_in_accounts(text: &str, error: &Range<usize>) -> bool {
    let before = &text[..text.floor_char_boundary(error.start)];
    let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
    let end = text.floor_char_boundary(error.end);
    let line_end = text[end..].find('\n').map_or(text.len(), |newline| end + newline);
    let is_header = |line: &str| line.trim_start().starts_with('[');
    let header = text[..line_start].lines().rev().find(|line| is_header(line));
    let mut section = text[..line_start].lines().rev().take_while(|line| !is_header(line)).chain(header);
    text[line_start..line_end].contains(ACCOUNTS) || section.any(|line| line.contains(ACCOUNTS))
}

/// A typed accessor for one node. When a conversion fails, the method records an error and returns `None`.
#[derive(Clone, Copy)]
pub(super) struct Field<'d> {
    node: &'d Node,
    diagnostics: &'d Diagnostics,
}

impl<'d> Field<'d> {
    pub fn name(self) -> &'d str {
        &self.node.name
    }

    /// Records an error at the value, and returns `None`.
    pub fn fail<T>(self, message: impl Into<String>) -> Option<T> {
        self.diagnostics.add(&self.node.location, message);
        None
    }

    /// Records an error at the name, and returns `None`.
    pub fn fail_name<T>(self, message: impl Into<String>) -> Option<T> {
        self.diagnostics.add(&self.node.name_location, message);
        None
    }

    /// Records that the value must be `what`, and returns `None`.
    pub fn expected<T>(self, what: &str) -> Option<T> {
        self.fail(format!("`{}` must be {what}", self.name()))
    }

    /// Iterates over the entries of a table. Any other value is an error.
    pub fn entries(self) -> impl Iterator<Item = Self> {
        let entries = match &self.node.value {
            Value::Table(entries) => entries,
            _ => self.expected("a table").unwrap_or(&[][..]),
        };
        entries.iter().map(|node| node.read(self.diagnostics))
    }

    /// Checks that the value is a table, and that all its fields are among `known`.
    pub fn deny_unknown_fields(self, known: &[&str]) -> Self {
        for unknown in self.entries().filter(|entry| !known.contains(&entry.name())) {
            let fix = suggest(unknown.name(), known.iter().copied());
            unknown.fail_name::<()>(format!("unknown field `{}`; {fix}", unknown.name()));
        }
        self
    }

    /// Returns an optional field of a table. No error is recorded.
    pub fn get(self, name: &str) -> Option<Self> {
        let Value::Table(entries) = &self.node.value else { return None };
        entries.iter().find(|entry| entry.name == name).map(|node| node.read(self.diagnostics))
    }

    /// Returns a required field. `example` is the value that the error message suggests.
    pub fn require(self, name: &str, example: &str) -> Option<Self> {
        let field = self.get(name);
        if field.is_none() && self.is_table() {
            return self.fail_name(format!("this needs `{name} = {example}`"));
        }
        field
    }

    /// Returns the items of a list. A lone value counts as a list of one.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let items = if let Value::List(items) = &self.node.value { items } else { std::slice::from_ref(self.node) };
        items.iter().map(|node| node.read(self.diagnostics))
    }

    pub fn text(self) -> Option<&'d str> {
        if let Value::Text(text) = &self.node.value { Some(text) } else { self.expected("a string, in quotes") }
    }

    /// Reads a string or an integer as text.
    pub fn text_or_integer(self) -> Option<String> {
        if let Value::Integer(Some(n)) = self.node.value { Some(n.to_string()) } else { self.text().map(Into::into) }
    }

    /// Reads a string, an integer or a Boolean as text.
    pub fn scalar(self) -> Option<String> {
        if let Value::Boolean(flag) = self.node.value { Some(flag.to_string()) } else { self.text_or_integer() }
    }

    pub fn is_table(self) -> bool {
        matches!(self.node.value, Value::Table(_))
    }

    pub fn is_text(self) -> bool {
        matches!(self.node.value, Value::Text(_))
    }

    /// Iterates over a list that must not be empty. `what` describes an item, for the error message.
    pub fn non_empty_items(self, what: &str) -> impl Iterator<Item = Self> + use<'d> {
        if self.items().next().is_none() {
            self.expected::<()>(&format!("at least one {what}"));
        }
        self.items()
    }

    /// Reads a string and converts it with `parse`. `what` describes a valid string, for the error message.
    pub fn parsed<T>(self, what: &str, parse: impl FnOnce(&'d str) -> Option<T>) -> Option<T> {
        let parsed = if let Value::Text(text) = &self.node.value { parse(text) } else { None };
        parsed.or_else(|| self.expected(what))
    }

    pub fn boolean(self) -> Option<bool> {
        if let Value::Boolean(flag) = self.node.value { Some(flag) } else { self.expected("true or false") }
    }

    pub fn number(self, range: RangeInclusive<u32>) -> Option<u32> {
        let number = if let Value::Integer(Some(number)) = self.node.value { number.try_into().ok() } else { None };
        (number.filter(|number| range.contains(number)))
            .or_else(|| self.expected(&format!("a whole number from {} to {}", range.start(), range.end())))
    }

    pub fn positive_integer(self) -> Option<u32> {
        self.number(1..=u32::MAX)
    }

    pub fn duration(self) -> Option<Span> {
        let plausible = |span: &Span| (Span::millis(1)..=Span::secs(100 * 366 * 86_400)).contains(span);
        self.parsed("a duration such as \"30s\", \"24h\" or \"7 days\"", |text| parse_span(text).filter(plausible))
    }

    /// Reads a positive number of bytes, given as an integer or as a string with a unit.
    pub fn size(self) -> Option<usize> {
        if let Value::Integer(_) = self.node.value {
            return self.positive_integer().map(|bytes| bytes as usize);
        }
        self.parsed("a number of bytes, or a size such as \"1 MiB\"", |text| {
            let (number, unit) = text.trim().split_at(text.trim().find(|c: char| !c.is_ascii_digit())?);
            let unit: usize = match unit.trim().to_ascii_lowercase().as_str() {
                "b" => 1,
                "kb" => 1_000,
                "mb" => 1_000_000,
                "gb" => 1_000_000_000,
                "kib" => 1 << 10,
                "mib" => 1 << 20,
                "gib" => 1 << 30,
                _ => return None,
            };
            unit.checked_mul(number.parse().ok()?).filter(|&bytes| bytes > 0)
        })
    }

    /// Reads a string that must be a name in `choices`, and returns the corresponding value.
    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Option<T> {
        let index = self.one_of(self.name(), choices.iter().map(|(name, _)| *name))?;
        Some(choices[index].1)
    }

    /// Returns the index of this string in `names`. `kind` says what the names are, for the error message.
    pub fn one_of<'n>(self, kind: &str, names: impl Iterator<Item = &'n str> + Clone) -> Option<usize> {
        index_of(kind, self.text()?, names).map_or_else(|message| self.fail(message), Some)
    }

    /// Returns the index of this entry's name in `names`. `kind` says what the names are, for the error message.
    pub fn name_among<'n>(self, kind: &str, names: impl Iterator<Item = &'n str> + Clone) -> Option<usize> {
        index_of(kind, self.name(), names).map_or_else(|message| self.fail_name(message), Some)
    }

    /// Returns the entry's name. An invalid name is recorded as an error, and replaced with a placeholder.
    pub fn identifier(self) -> &'d str {
        if is_name(self.name()) { self.name() } else { self.fail_name(NAME_SYNTAX).unwrap_or("invalid") }
    }
}

fn index_of<'n>(kind: &str, name: &str, names: impl Iterator<Item = &'n str> + Clone) -> Result<usize, String> {
    let index = names.clone().position(|known| known == name);
    index.ok_or_else(|| format!("unknown {kind} `{name}`; {}", suggest(name, names)))
}

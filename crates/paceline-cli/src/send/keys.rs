//! The digests by which the ledger identifies rows without storing their contents.
//!
//! The digests are part of the ledger's stored format. If a change to the way rows are read altered a digest, a row
//! that was already sent would look new and would be sent again.

use paceline_core::request::Fields;
use paceline_core::request::phone;
use paceline_queue::message::digest;

use super::address::without_fraction;
use super::sheet::Cell;
use super::template::{FieldRole, FilledString, Template};

/// A digest truncated to 128 bits.
pub type Key = [u8; 16];

pub fn key_of(fields: &[&[u8]]) -> Key {
    *digest(fields).first_chunk().expect("it has 32 bytes")
}

/// The digests that identify a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowKeys {
    /// The key of the row's `--id-column` cell, or the key of its body if there is no id column.
    pub key: Key,
    pub body: Key,
    /// The [`recipient_tag`] of the row's recipient, or zero if the body names no recipient.
    pub recipient: u32,
}

impl RowKeys {
    pub fn new(id: Option<Key>, body: Key, fields: &Fields) -> Self {
        Self { key: id.unwrap_or(body), body, recipient: recipient(fields).map_or(0, |to| recipient_tag(&to)) }
    }
}

/// A row's identity in a ledger of format version 1.
pub struct Version1Keys {
    pub keys: RowKeys,
    /// The address that version 1 would have sent the row to.
    pub recipient: Option<String>,
}

impl Version1Keys {
    pub fn new(id: Option<Key>, body: Key, fields: &Fields) -> Self {
        Self { keys: RowKeys::new(id, body, fields), recipient: recipient(fields) }
    }
}

pub fn recipient(fields: &Fields) -> Option<String> {
    fields.text("to").or_else(|| fields.text("recipient"))
}

/// A short digest that tells recipients apart without storing their addresses.
pub fn recipient_tag(recipient: &str) -> u32 {
    u32::from_be_bytes(column_tag(recipient))
}

/// The key of one cell. The ledger stores a key for every cell, so that a later run can choose any column as its
/// `--id-column`. Phone numbers are normalized first, so that saving the sheet again does not change their keys.
pub fn cell_key(column: &str, text: &str) -> Key {
    let number = plain_digits(text);
    let mut key = key_of(&[column.as_bytes(), number.as_deref().unwrap_or(text).as_bytes()]);
    key[..4].copy_from_slice(&column_tag(column));
    key
}

/// The prefix that the keys of all cells in a column share.
pub fn column_tag(column: &str) -> [u8; 4] {
    *key_of(&[column.as_bytes()]).first_chunk().expect("it has 16 bytes")
}

/// Reduces a text that looks like an international phone number to `+` and its digits. The result is fit for
/// comparing, but not for dialling.
fn plain_digits(text: &str) -> Option<String> {
    let text = without_fraction(text.trim_start_matches('\'')).ok()?;
    let number = phone(text).filter(|number| !number.starts_with("+0") && !text.contains("(0)"))?;
    let has_prefix = text.contains('+') || text.trim_start_matches(|c: char| !c.is_ascii_digit()).starts_with("00");
    (has_prefix || number.len() > 11).then(|| number.into())
}

/// Computes the keys that format version 1 of the ledger gave a row. That version used each cell's stored value instead
/// of its displayed text, and reduced a phone number to its plain digits. These keys find the rows that it sent.
pub fn version_1_keys<'c>(
    template: &Template,
    cell: impl Fn(usize) -> Option<&'c Cell>,
    id_column: Option<usize>,
) -> Option<Version1Keys> {
    let text_of = |column| cell(column).and_then(Cell::stored).ok_or(());
    let finish = |FilledString { text, role, .. }: FilledString| {
        if role == FieldRole::Address && !text.contains('@') {
            *text = plain_digits(text).ok_or(())?;
        }
        Ok(())
    };
    let mut body = Vec::new();
    template.fill(text_of, finish, &mut body).ok()?;
    let id = id_column.map(|column| text_of(column).map(|text| cell_key(&template.columns[column], text)));
    let id = id.transpose().ok()?;
    Some(Version1Keys::new(id, key_of(&[&body]), &Fields::of(&body)?))
}

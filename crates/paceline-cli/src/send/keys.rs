//! What the ledger knows a row by. These digests are part of its format, so they must not change with the way in which
//! a row is read.

use paceline_core::classify::phone;
use paceline_queue::message::digest;
use paceline_queue::ycloud::Fields;

use super::address::without_fraction;
use super::sheet::Cell;
use super::template::{FieldRole, FilledString, Template};

pub type Key = [u8; 16];

pub fn key_of(fields: &[&[u8]]) -> Key {
    *digest(fields).first_chunk().expect("it has 32 bytes")
}

/// What tells one row from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowKeys {
    /// The key of its `--id-column` cell, or else of its body.
    pub key: Key,
    pub body: Key,
    /// Tells recipients apart without keeping them. Zero if the body names none.
    pub recipient: u32,
}

impl RowKeys {
    pub fn new(id: Option<Key>, body: Key, fields: &Fields) -> Self {
        Self { key: id.unwrap_or(body), body, recipient: recipient(fields).map_or(0, |to| recipient_tag(&to)) }
    }
}

/// A row as a ledger of format version 1 knows it.
pub struct Version1Keys {
    pub keys: RowKeys,
    /// What it was addressed to.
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

pub fn recipient_tag(recipient: &str) -> u32 {
    u32::from_be_bytes(column_tag(recipient))
}

/// Stands for one cell, so that a later run can know a row by any column that it had. A phone number is the same
/// however the sheet has been saved since.
pub fn cell_key(column: &str, text: &str) -> Key {
    let number = plain_digits(text);
    let mut key = key_of(&[column.as_bytes(), number.as_deref().unwrap_or(text).as_bytes()]);
    key[..4].copy_from_slice(&column_tag(column));
    key
}

/// The first bytes of the key of each of a column's cells.
pub fn column_tag(column: &str) -> [u8; 4] {
    *key_of(&[column.as_bytes()]).first_chunk().expect("it has 16 bytes")
}

/// `+` and the digits of a text that looks like a whole phone number. It is good for comparing, but not for dialling.
fn plain_digits(text: &str) -> Option<String> {
    let text = without_fraction(text.trim_start_matches('\'')).ok()?;
    let number = phone(text).filter(|number| !number.starts_with("+0") && !text.contains("(0)"))?;
    let has_prefix = text.contains('+') || text.trim_start_matches(|c: char| !c.is_ascii_digit()).starts_with("00");
    (has_prefix || number.len() > 11).then(|| number.into())
}

/// The keys that a ledger of format version 1 has for a row. It took each cell as it is stored, and sent to a number's
/// plain digits. A row that it has sent is found by these, however the row is read now.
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
    Some(Version1Keys::new(id.transpose().ok()?, key_of(&[&body]), &Fields::of(&body)?))
}

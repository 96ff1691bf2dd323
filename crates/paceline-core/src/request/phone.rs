//! Phone numbers as keys: one value for all of a number's usual spellings.

use compact_str::{CompactString, format_compact};

/// `+` and the digits of a phone number in any common spelling; `None` if the text is none.
pub fn phone(text: &str) -> Option<CompactString> {
    let (mut digits, mut length) = ([b'+'; 18], 1);
    for c in text.chars() {
        match c {
            '0'..='9' if length < digits.len() => (digits[length], length) = (c as u8, length + 1),
            '+' if length == 1 => {}
            // With the dashes and direction marks that come along when a number is copied from a contact card.
            '(' | ')' | '-' | '.' | '\u{200e}'..='\u{2015}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {}
            _ if c.is_whitespace() => {}
            _ => return None,
        }
    }
    let start = if digits.starts_with(b"+00") { 2 } else { 0 };
    digits[start] = b'+';
    // E.164 allows 15 digits, and the shortest numbers in use have 7.
    (7..=15).contains(&(length - start - 1)).then(|| CompactString::from_utf8(&digits[start..length]).ok())?
}

/// A value as logs and metrics may show it: its first two and last four characters, or fewer if it is short.
pub fn mask_phone(value: &str) -> CompactString {
    let length = value.chars().count();
    let (head, tail) = if length >= 11 { (2, 4) } else { (0, length / 3) };
    let (head, tail): (String, String) =
        (value.chars().take(head).collect(), value.chars().skip(length - tail).collect());
    format_compact!("{head}***{tail}")
}

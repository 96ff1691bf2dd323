//! Normalises phone numbers, so that all common spellings of a number share one key value, and masks them for logs.

use compact_str::{CompactString, format_compact};

/// Normalises a phone number to `+` followed by digits. Returns `None` if the text is not a phone number.
pub fn phone(text: &str) -> Option<CompactString> {
    let (mut digits, mut length) = ([b'+'; 18], 1);
    for c in text.chars() {
        match c {
            '0'..='9' if length < digits.len() => (digits[length], length) = (c as u8, length + 1),
            '+' if length == 1 => {}
            // The ranges cover the Unicode dashes and direction marks that a number copied from a contact card
            // contains.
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

/// Masks a value for logs and metrics. Only the first two and last four characters are kept, or fewer of a short value.
pub fn mask_phone(value: &str) -> CompactString {
    let length = value.chars().count();
    let (head, tail) = if length >= 11 { (2, 4) } else { (0, length / 3) };
    let (head, tail): (String, String) =
        (value.chars().take(head).collect(), value.chars().skip(length - tail).collect());
    format_compact!("{head}***{tail}")
}

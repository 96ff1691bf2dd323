//! Normalises phone numbers, so that all common spellings of a number share one key value, and masks them for logs.

use compact_str::{CompactString, format_compact};

/// Normalises a phone number to `+` followed by digits. Returns `None` if the text is not a phone number.
pub fn phone(text: &str) -> Option<CompactString> {
    // The buffer fits a `+`, the international prefix `00` and 15 digits.
    let mut digits = [b'+'; 18];
    let mut length = 1;
    for c in text.chars() {
        match c {
            '0'..='9' if length < digits.len() => {
                digits[length] = c as u8;
                length += 1;
            }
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
    if !(7..=15).contains(&(length - start - 1)) {
        return None;
    }
    CompactString::from_utf8(&digits[start..length]).ok()
}

/// Masks a value for logs and metrics. Only the first two and last four characters are kept, or fewer of a short value.
pub fn mask_phone(value: &str) -> CompactString {
    let length = value.chars().count();
    let is_long = length >= 11;
    let head_length = if is_long { 2 } else { 0 };
    let tail_length = if is_long { 4 } else { length / 3 };
    let head: String = value.chars().take(head_length).collect();
    let tail: String = value.chars().skip(length - tail_length).collect();
    format_compact!("{head}***{tail}")
}

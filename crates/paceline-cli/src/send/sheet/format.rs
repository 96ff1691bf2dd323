//! Applies Excel number formats, because a workbook stores a cell's value and not the text that the user saw.
//!
//! Only formats that look the same in every locale are supported. Any other format makes the cell an error.

use super::Cell;

/// A spreadsheet keeps 15 significant digits, and replaces the rest with zeros.
const LARGEST_EXACT: f64 = 1e15;
/// The format `General` rounds a fraction to this many characters, however wide its column is.
const GENERAL_WIDTH: usize = 11;
const AMBIGUOUS_FORMAT: &str =
    "is a number with a format that could be shown in several ways; store it as text, or save the sheet as CSV";

/// One piece of a format's code.
#[derive(Clone, Copy, PartialEq)]
enum Token {
    /// The placeholder `0`, which shows a digit, or a zero if the number has no digit there.
    Zero,
    /// The placeholder `#`, which shows a digit, or nothing if the number has no digit there.
    Hash,
    Literal(char),
}

/// Formats a number as the spreadsheet displays it.
pub(super) fn number(number: f64, format: &str) -> Cell {
    if number.abs() >= LARGEST_EXACT {
        return Cell::invalid("is a number of over 15 digits, whose last ones are lost; store it as text");
    }
    let plain = format!("{number:.14e}").parse().unwrap_or(number).to_string();
    let Some(format) = section(format, number) else {
        return Cell { shown: Err(AMBIGUOUS_FORMAT), stored: Some(plain) };
    };
    // A `#` before the zeros adds nothing.
    let zeros = format.trim_start_matches('#');
    let (whole, fraction) = zeros.split_once('.').unwrap_or((zeros, ""));
    if ["", "@"].contains(&format) || format.eq_ignore_ascii_case("general") {
        let is_rounded = number.fract() != 0.0 && plain.trim_start_matches('-').len() > GENERAL_WIDTH;
        let cell = Cell::of_text(&plain);
        return if is_rounded {
            cell.into_ambiguous("has more decimals than the sheet shows; give it a format such as 0.00")
        } else {
            cell
        };
    }
    if !whole.is_empty() && whole.bytes().chain(fraction.bytes()).all(|byte| byte == b'0') && !format.ends_with('.') {
        // A spreadsheet rounds halves away from zero, whereas Rust rounds them to the even digit.
        let magnitude = number.abs() * (1.0 + f64::EPSILON);
        let digits = format!("{magnitude:0width$.decimals$}", width = zeros.len(), decimals = fraction.len());
        let is_negative = number < 0.0 && digits.contains(|c| !matches!(c, '0' | '.'));
        return Cell::of_text(&if is_negative { format!("-{digits}") } else { digits });
    }
    let pattern = tokens(format).filter(|_| number > 0.0 && number.fract() == 0.0);
    let shown = pattern.map(|pattern| fill(&pattern, &plain).trim().to_owned());
    Cell { shown: shown.ok_or(AMBIGUOUS_FORMAT), stored: Some(plain) }
}

/// Formats a text cell. The format's fourth section, or a last section with `@`, applies to text. The cell is ambiguous
/// if that section adds to the text or hides it.
pub(super) fn text(text: &str, format: &str) -> Cell {
    let section = format.split(';').nth(3).or_else(|| format.rsplit(';').next().filter(|last| last.contains('@')));
    let cell = Cell::of_text(text);
    match section.map(without_padding) {
        Some(section) if section.trim() != "@" && !section.eq_ignore_ascii_case("general") && !text.is_empty() => cell
            .into_ambiguous(
                "has a format that adds to its text or hides it; give it the format Text, or save the sheet as CSV",
            ),
        _ => cell,
    }
}

/// Drops padding codes such as `_)` and bracketed colours or locales, and unescapes escaped characters.
fn without_padding(section: &str) -> String {
    let mut rest = section.chars();
    let mut kept = String::new();
    while let Some(c) = rest.next() {
        match c {
            '_' => {
                rest.next();
            }
            '[' => while rest.next().is_some_and(|c| c != ']') {},
            '\\' => kept.extend(rest.next()),
            _ => kept.push(c),
        }
    }
    kept
}

/// Selects the section of a format that applies to a number, without its colour and padding. Returns `None` if the
/// section hides the number, depends on an unsupported condition, or marks a negative number without a minus sign.
fn section(format: &str, number: f64) -> Option<&str> {
    let code = match format.split_once(';') {
        None => format,
        // Excel's phone number formats have a conditional section for short numbers.
        Some((first, rest)) if first.starts_with("[<=") => {
            let (bound, code) = first[3..].split_once(']')?;
            if number <= bound.parse().ok()? { code } else { section(rest, number)? }
        }
        Some(_) if format.contains(['<', '>', '=']) => return None,
        Some((_, rest)) if number < 0.0 => {
            let code = without_decoration(rest.split(';').next()?);
            code.strip_prefix('-').or(code.strip_prefix("\\-"))?
        }
        Some((first, rest)) if number == 0.0 => rest.split(';').nth(1).filter(|code| *code != "@").unwrap_or(first),
        Some((first, _)) => first,
    };
    // An empty section hides the number, whereas an empty format is `General`.
    Some(without_decoration(code)).filter(|code| !code.is_empty() || format.is_empty())
}

/// Drops a section's colour, and the padding codes, such as `_)`, at its ends.
fn without_decoration(code: &str) -> &str {
    const COLOURS: [&str; 8] = ["[Black]", "[Blue]", "[Cyan]", "[Green]", "[Magenta]", "[Red]", "[White]", "[Yellow]"];
    let code = COLOURS.iter().find_map(|colour| code.strip_prefix(colour)).unwrap_or(code);
    let code = ["_(", "_-", "_ "].iter().find_map(|blank| code.strip_prefix(blank)).unwrap_or(code);
    ["_)", "_-", "_ ", "\\ "].iter().find_map(|blank| code.strip_suffix(blank)).unwrap_or(code)
}

/// Parses a format code. Returns `None` unless the code consists of digit placeholders and literal characters.
fn tokens(code: &str) -> Option<Vec<Token>> {
    let mut rest = code.chars();
    let mut tokens = Vec::new();
    while let Some(c) = rest.next() {
        match c {
            '0' => tokens.push(Token::Zero),
            '#' => tokens.push(Token::Hash),
            'G' if rest.by_ref().take(6).eq("eneral".chars()) => tokens.push(Token::Zero),
            '+' | '-' | '(' | ')' | ' ' => tokens.push(Token::Literal(c)),
            '\\' => tokens.push(Token::Literal(rest.next()?)),
            '"' => tokens.extend(rest.by_ref().take_while(|&c| c != '"').map(Token::Literal)),
            _ => return None,
        }
    }
    tokens.iter().any(|token| !matches!(token, Token::Literal(_))).then_some(tokens)
}

/// Fills a pattern's placeholders with digits from the right. The first placeholder takes all the remaining digits.
fn fill(pattern: &[Token], digits: &str) -> String {
    let first_placeholder = pattern.iter().position(|token| !matches!(token, Token::Literal(_)));
    let mut digits = digits.chars().rev();
    let mut reversed = Vec::new();
    for (index, token) in pattern.iter().enumerate().rev() {
        match token {
            Token::Zero => reversed.push(digits.next().unwrap_or('0')),
            Token::Hash => reversed.extend(digits.next()),
            Token::Literal(c) => reversed.push(*c),
        }
        if Some(index) == first_placeholder {
            reversed.extend(&mut digits);
        }
    }
    reversed.into_iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_shown_by_its_own_section() {
        for (value, format, expected) in [
            (7.5, "0.00_ ", Some("7.50")),
            (7.5, "#0.00", Some("7.50")),
            (7.5, "0.00_);[Red](0.00)", Some("7.50")),
            (-7.5, "0.00;[Red]\\-0.00", Some("-7.50")),
            (0.0, "0.00;-0.00;0", Some("0")),
            (15550200001.0, "0_ ", Some("15550200001")),
            (15550200001.0, "\"+\"General", Some("+15550200001")),
            (5550200.0, "[<=9999999]###-####;(###) ###-####", Some("555-0200")),
            (-7.5, "0.00_);[Red](0.00)", None),
            (-7.5, "0.00;[Red]0.00", None),
            (0.0, "0;-0;;@", None),
            (7.0, ";;;", None),
            (7.0, "[>5]0.0;0", None),
            (7.0, "[$€-407]0", None),
        ] {
            assert_eq!(number(value, format).shown.as_deref().ok(), expected, "{value} as {format}");
        }
    }
}

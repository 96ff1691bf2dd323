//! Validates recipients, and normalizes phone numbers to E.164 with libphonenumber.
//!
//! A misread number sends a message to a stranger, so this module refuses any text that is ambiguous or that holds more
//! than one recipient.

use std::str::FromStr;

use email_address::{EmailAddress, Options};
use rlibphonenumber::{
    CountryCodeSource, NumberLengthType, PHONE_NUMBER_UTIL as NUMBERS, ParseError, PhoneNumber, PhoneNumberFormat,
    PhoneNumberType, Region, ValidationError,
};

/// The reason that a text is not a valid address. It is worded to follow the quoted text in an error message.
pub type AddressError = &'static str;

const MEXICAN_MOBILE: &str = "521";

const NO_ADDRESS: AddressError = "is neither a phone number nor an email address";
const SEVERAL: AddressError = "seems to hold more than one recipient; give each a row of its own";
const UNKNOWN_CODE: AddressError = "does not begin with any country's calling code";
const TWO_READINGS: AddressError = "is one number if it begins with a calling code and another if not; write it with +";
const NO_COUNTRY: AddressError = "has no + before a country code; write it so, or say how to read such numbers with \
                           --country XX (the country that they are in) or --country any (all begin with a calling code)";

/// How to read a phone number that has no `+` or `00`.
#[derive(Clone, Copy, Debug)]
pub enum Country {
    /// Every number begins with a calling code.
    Any,
    /// A number is read as it would be dialled in this country.
    Only(Region),
}

impl FromStr for Country {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let code = text.trim().to_ascii_uppercase();
        let region = code.parse().ok().filter(|&region| NUMBERS.get_country_code_for_region(region).is_some());
        match (region, &*code) {
            (Some(region), _) => Ok(Self::Only(region)),
            (None, "ANY") => Ok(Self::Any),
            (None, "UK") => Err("the United Kingdom's code is GB"),
            (None, _) => Err("expected a country's two letters in ISO 3166, such as BR or GB, or `any`"),
        }
    }
}

/// Whether a text is clearly something other than a phone number, such as an email address or a user id.
pub fn is_not_a_phone_number(text: &str) -> bool {
    text.contains('@') || text.trim_start().starts_with(char::is_alphabetic)
}

/// Checks that a text is exactly `count` comma-separated email addresses. An address may have a display name, as in
/// `Ada <a@b.example>`.
pub fn check_emails(text: &str, count: usize) -> Result<(), AddressError> {
    if text.matches('@').count() > count {
        return Err(SEVERAL);
    }
    let options = Options::default().with_required_tld().without_domain_literal();
    let is_address =
        |part: &str| !part.contains(char::is_control) && EmailAddress::parse_with_options(part.trim(), options).is_ok();
    let is_valid = text.split(',').count() == count && text.split(',').all(is_address);
    if is_valid { Ok(()) } else { Err("is not an email address") }
}

/// Normalizes a phone number to E.164. The number must have a possible length for its country. It need not be in an
/// assigned range, because ranges change faster than releases are made.
pub fn phone_number(text: &str, country: Option<Country>) -> Result<String, AddressError> {
    let (has_plus, digits) = digits(text)?;
    let number = match (country, digits.strip_prefix("00")) {
        (Some(Country::Only(region)), _) if !has_plus => dialled_in(region, &digits),
        (_, Some(after_prefix)) => international(after_prefix),
        (None, None) if !has_plus => Err(NO_COUNTRY),
        (_, None) => international(&digits),
    }?;
    Ok(number.format_as(PhoneNumberFormat::E164).into_owned())
}

/// Returns whether a number has a `+`, and its digits. This check is stricter than libphonenumber, which finds a number
/// in almost any text, turns letters into digits, and silently drops an extension or a second number.
fn digits(text: &str) -> Result<(bool, String), AddressError> {
    let text = without_fraction(text.trim().trim_start_matches('\''))?;
    let is_dash = |c: char| matches!(c, '-' | '\u{2010}'..='\u{2015}' | '\u{2212}');
    // Direction marks come along when a number is copied from a contact card.
    let is_mark = |c: char| matches!(c, '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if text.trim_start_matches(is_mark).starts_with(is_dash) {
        return Err("is a negative number; a spreadsheet may have taken its dashes for a sum, so store it as text");
    }
    let mut has_plus = false;
    let mut digits = String::new();
    for c in text.chars() {
        match c {
            '0'..='9' => digits.push(c),
            '+' | '＋' if digits.is_empty() && !has_plus => has_plus = true,
            // In several countries a slash follows the area code. A later slash begins a second number or an
            // alternative ending.
            '/' if (1..=if has_plus { 7 } else { 5 }).contains(&digits.len()) => {}
            '+' | '/' | ',' | ';' | '|' | '&' | '\n' if digits.len() >= 7 => return Err(SEVERAL),
            '(' | ')' | '.' => {}
            _ if is_dash(c) || is_mark(c) || c.is_whitespace() => {}
            _ => match NUMBERS.normalize_digits_only(c.encode_utf8(&mut [0; 4])) {
                digit if !digit.is_empty() => digits.push_str(&digit),
                _ if digits.len() >= 7 => return Err("has an extension or other text after the number; take that out"),
                _ => return Err(NO_ADDRESS),
            },
        }
    }
    if digits.is_empty() { Err(NO_ADDRESS) } else { Ok((has_plus, digits)) }
}

/// Drops the `.0` that a number gains when a program stores it as a float.
pub fn without_fraction(text: &str) -> Result<&str, AddressError> {
    let is_number =
        |whole: &str| whole.len() > 6 && whole.trim_start_matches('+').bytes().all(|byte| byte.is_ascii_digit());
    match text.split_once('.').filter(|(whole, _)| is_number(whole)) {
        Some((whole, "0" | "00")) => Ok(whole),
        Some(_) => Err("has a fraction, so it is no phone number"),
        None => Ok(text),
    }
}

/// Parses digits that begin with a calling code. A trunk prefix after the code is dropped if the country omits it.
fn international(digits: &str) -> Result<PhoneNumber, AddressError> {
    // Mexico no longer dials a 1 before a mobile number, but WhatsApp ids, and therefore many lists, still have the 1.
    let text = match digits.strip_prefix(MEXICAN_MOBILE).filter(|rest| rest.len() == 10) {
        Some(rest) => format!("+52{rest}"),
        None => format!("+{digits}"),
    };
    check_length(NUMBERS.parse(text, None))
}

/// Lists other spellings of an E.164 number: without the `+`, with a trunk prefix, or both. A ledger of format version
/// 1 may have recorded the recipient under any of them.
pub fn unnormalized_spellings(number: &str) -> Vec<String> {
    let Some(parsed) = number.strip_prefix('+').and_then(|digits| international(digits).ok()) else {
        return Vec::new();
    };
    let (code, national) = number.split_at(1 + parsed.country_code.to_string().len());
    let prefix = if code == "+52" { '1' } else { '0' };
    let with_prefix = format!("{code}{prefix}{national}");
    vec![number[1..].into(), with_prefix[1..].into(), with_prefix]
}

fn is_same_number(a: &PhoneNumber, b: &PhoneNumber) -> bool {
    (a.country_code, a.national_number) == (b.country_code, b.national_number)
}

/// Parses digits as someone in `region` might write them: as a national number, after a calling code, or after an
/// international dialling prefix.
fn dialled_in(region: Region, digits: &str) -> Result<PhoneNumber, AddressError> {
    let abroad = || {
        let parsed = NUMBERS.parse_and_keep_raw_input(digits, Some(region)).ok()?;
        let has_prefix = parsed.country_code_source() == CountryCodeSource::FromNumberWithIdd;
        check_length(Ok(parsed)).ok().filter(|_| has_prefix)
    };
    if let Some(after_prefix) = digits.strip_prefix("00") {
        // Some countries have a longer international prefix that also begins with 00, such as Australia's 0011.
        return match (international(after_prefix), abroad()) {
            (Ok(plain), Some(local)) if !is_same_number(&plain, &local) => match (plain.is_valid(), local.is_valid()) {
                (true, false) => Ok(plain),
                (false, true) => Ok(local),
                _ => Err("could be a number in either of two countries; write it with +"),
            },
            (plain, local) => local.map_or(plain, Ok),
        };
    }
    let code = NUMBERS.get_country_code_for_region(region).unwrap_or_default().to_string();
    let national = international(&format!("{code}{digits}"));
    let whole = international(digits).ok();
    let has_own_code = digits.starts_with(&code);
    match (national, whole) {
        (Ok(national), Some(whole))
            if national.is_valid() && whole.is_valid() && !is_same_number(&national, &whole) =>
        {
            likelier_reading(digits, national, whole)
        }
        (Ok(national), _) if national.is_valid() => Ok(national),
        (_, Some(whole)) if has_own_code => Ok(whole),
        (national, whole) => match abroad() {
            Some(number) => Ok(number),
            // In a list from several countries, a foreign number without its + may well have a possible length here.
            None if national.is_ok() && whole.is_some_and(|whole| whole.is_valid()) => Err(TWO_READINGS),
            None => national,
        },
    }
}

/// Chooses between two valid readings of the same digits: `national`, and `whole`, which begins with a calling code.
fn likelier_reading(digits: &str, national: PhoneNumber, whole: PhoneNumber) -> Result<PhoneNumber, AddressError> {
    let is_mobile = |number: &PhoneNumber| NUMBERS.get_number_type(number) == PhoneNumberType::Mobile;
    let matches_national_format =
        NUMBERS.normalize_digits_only(national.format_as(PhoneNumberFormat::National)) == digits;
    let is_domestic = national.country_code == whole.country_code;
    match (is_mobile(&national), is_mobile(&whole)) {
        _ if matches_national_format => Ok(national),
        // In the remaining cases, the national reading assumes that a spreadsheet dropped the trunk prefix.
        (false, true) if is_domestic => Ok(whole),
        (false, true) => Err(TWO_READINGS),
        _ if is_domestic => Err(TWO_READINGS),
        _ => Ok(national),
    }
}

/// Accepts a parsed number only if its length is possible in its country.
fn check_length(parsed: Result<PhoneNumber, ParseError>) -> Result<PhoneNumber, AddressError> {
    const TOO_SHORT: AddressError = "has too few digits for its country";
    const TOO_LONG: AddressError = "has too many digits for its country";
    let number = parsed.map_err(|error| match error {
        ParseError::InvalidCountryCode => UNKNOWN_CODE,
        ParseError::TooLongNsn => TOO_LONG,
        ParseError::TooShortAfterIdd | ParseError::TooShortNsn | ParseError::NotANumber(_) => TOO_SHORT,
    })?;
    // libphonenumber keeps a trunk zero if the rest would be too short, and then counts the zero as a digit.
    let keeps_a_trunk_zero = || {
        let region = NUMBERS.get_region_for_country_code(number.country_code);
        let example = |kind| NUMBERS.get_example_number_for_type_and_region(region?, kind).ok();
        let mut usual = [PhoneNumberType::FixedLine, PhoneNumberType::Mobile].into_iter().filter_map(example);
        !number.is_valid() && !usual.any(|example| example.italian_leading_zero())
    };
    match number.is_possible_with_reason() {
        Ok(NumberLengthType::IsPossible) if number.italian_leading_zero() && keeps_a_trunk_zero() => Err(TOO_SHORT),
        Ok(NumberLengthType::IsPossible) => Ok(number),
        Ok(NumberLengthType::IsPossibleLocalOnly) | Err(ValidationError::TooShort) => Err(TOO_SHORT),
        Err(ValidationError::TooLong) => Err(TOO_LONG),
        Err(ValidationError::InvalidLength) => Err("has a number of digits that no number in its country has"),
        Err(ValidationError::InvalidCountryCode) => Err(UNKNOWN_CODE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, country: &str) -> Result<String, AddressError> {
        let country = if country.is_empty() { None } else { Some(country.parse().unwrap()) };
        phone_number(text, country)
    }

    #[test]
    fn a_number_is_read_as_its_country_writes_it() {
        for (text, country, expected) in [
            ("131 2555 0142", "CN", "+8613125550142"),
            ("8613125550142", "cn", "+8613125550142"),
            ("13125550142", "any", "+13125550142"),
            ("+1 555 020 0001", "CN", "+15550200001"),
            ("+44 0161 496 0123", "", "+441614960123"),
            ("+44 (0)20 7946 0000", "", "+442079460000"),
            ("(+44) 07700 900123", "", "+447700900123"),
            ("0044 7700 900123", "US", "+447700900123"),
            ("011 44 7700 900123", "US", "+447700900123"),
            ("0011 44 7700 900123", "AU", "+447700900123"),
            ("+39 02 5550 0142", "", "+390255500142"),
            ("0171/5550200", "DE", "+491715550200"),
            ("8 912 345-67-89", "RU", "+79123456789"),
            ("011 15-2345-6789", "AR", "+5491123456789"),
            // Brazil has an area code 55, and India has mobile numbers that begin with 91.
            ("55 99123-4567", "BR", "+5555991234567"),
            ("55 11 99123-4567", "BR", "+5511991234567"),
            ("9123456789", "IN", "+919123456789"),
            ("919123456789", "IN", "+919123456789"),
            ("1 (415) 555-2671", "US", "+14155552671"),
            ("15123456789", "DE", "+4915123456789"),
            ("49 171 1234567", "DE", "+491711234567"),
            ("+52 1 55 1234 5678", "", "+525512345678"),
            ("5215512345678", "MX", "+525512345678"),
            ("＋８１ ９０ １２３４ ５６７８", "", "+819012345678"),
            ("'15550200001.0", "any", "+15550200001"),
        ] {
            assert_eq!(read(text, country).as_deref(), Ok(expected), "{text} in {country}");
        }
    }

    #[test]
    fn an_ambiguous_or_malformed_number_is_refused() {
        for (text, country, expected) in [
            ("131 2555 0142", "", "--country"),
            ("+1 555 020 001", "", "too few"),
            ("+1 020 0001", "", "too few"),
            ("+1 0555 020 001", "", "too few"),
            ("13125550142", "GB", "too many"),
            ("971501234567", "IN", "write it with +"),
            ("447400123456", "DE", "write it with +"),
            ("07700 900123", "any", "calling code"),
            ("+999 1234 5678", "", "calling code"),
            ("-15550200001", "any", "negative"),
            ("+1 555 020 0001 x12", "", "extension"),
            ("+49 30 123456#7", "", "extension"),
            ("+1 800 FLOWERS", "", "neither"),
            ("+15550200001, +15550200002", "", "more than one"),
            ("030 123456/78", "DE", "more than one"),
            ("030 1234\n567890", "DE", "more than one"),
        ] {
            let result = read(text, country);
            assert!(result.as_ref().is_err_and(|error| error.contains(expected)), "{text}: {result:?}");
        }
    }

    #[test]
    fn every_countrys_own_spellings_of_a_number_give_that_number_and_no_other() {
        for region in NUMBERS.get_supported_regions() {
            for kind in [PhoneNumberType::Mobile, PhoneNumberType::FixedLine] {
                let Ok(number) = NUMBERS.get_example_number_for_type_and_region(region, kind) else { continue };
                let e164 = number.format_as(PhoneNumberFormat::E164);
                for text in [&number.format_as(PhoneNumberFormat::National), &e164[1..], &e164] {
                    let read = phone_number(text, Some(Country::Only(region)));
                    let is_ambiguous =
                        kind == PhoneNumberType::FixedLine && text == &e164[1..] && read == Err(TWO_READINGS);
                    assert!(read.as_deref() == Ok(&*e164) || is_ambiguous, "{text} in {region:?}: {read:?}");
                }
            }
        }
    }

    #[test]
    fn a_single_email_address_is_accepted() {
        for good in ["ada@example.com", "Ada Lovelace <ada@example.com>", "o'neil+tag@example.co.uk"] {
            assert_eq!(check_emails(good, 1), Ok(()), "{good}");
        }
    }

    #[test]
    fn a_cell_that_is_not_exactly_one_email_address_is_refused() {
        for bad in [
            "a@example.com ::: a@example.org",
            "a@example.com,b@example.com",
            "mailto:a@example.com",
            "a@example",
            "a@example.com +15550200001",
        ] {
            assert!(check_emails(bad, 1).is_err(), "{bad}");
        }
    }

    #[test]
    fn several_email_addresses_are_accepted_where_the_template_lists_as_many() {
        assert_eq!(check_emails("a@example.com, b@example.com", 2), Ok(()));
    }
}

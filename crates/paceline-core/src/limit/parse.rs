//! Parses rates and durations. The common spellings are accepted, and ambiguous input is rejected.

use std::str::FromStr;

use super::{InvalidLimit, Limit};
use crate::time::Span;

/// Reads a rate such as `200/s`, `5/10s` or `10,000 per hour` as a token bucket.
impl FromStr for Limit {
    type Err = InvalidLimit;

    fn from_str(text: &str) -> Result<Self, InvalidLimit> {
        let text = text.trim().to_ascii_lowercase();
        let (count, rest) = split_number(&text);
        let quantity = parse_count(count).ok_or_else(|| {
            InvalidLimit("a rate starts with a whole number up to 4,294,967,295, as in \"200/s\" or \"1/2s\"".into())
        })?;
        let period = match rest {
            "rps" | "qps" => "s",
            "rpm" => "min",
            "rph" => "h",
            _ => {
                let rest =
                    ["requests", "request", "req", "r"].iter().find_map(|w| rest.strip_prefix(w)).unwrap_or(rest);
                let period = rest.trim_start().strip_prefix('/').or(rest.trim_start().strip_prefix("per "));
                period.ok_or_else(|| InvalidLimit(format!("this rate has no period; write \"{quantity}/s\"")))?
            }
        };
        let period = parse_span(period).ok_or_else(|| {
            InvalidLimit("a period is s, min, h, day or week, or a number of them such as 10s or 30 days".into())
        })?;
        Ok(Self::token_bucket(quantity, period.into()))
    }
}

/// Reads a duration such as `30s`, `1.5 h`, `7 days` or `minute`.
pub fn parse_span(text: &str) -> Option<Span> {
    let (count, unit) = split_number(text.trim());
    let unit = match unit.to_ascii_lowercase().as_str() {
        "ms" | "millisecond" | "milliseconds" => Span::millis(1),
        "s" | "sec" | "secs" | "second" | "seconds" => Span::SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => Span::secs(60),
        "h" | "hr" | "hrs" | "hour" | "hours" => Span::secs(3_600),
        "d" | "day" | "days" => Span::secs(86_400),
        "w" | "week" | "weeks" => Span::secs(7 * 86_400),
        _ => return None,
    };
    let count: f64 = if count.is_empty() { 1.0 } else { count.parse().ok()? };
    Some(Span((count * unit.0 as f64).round() as u64))
}

/// Splits `text` after its leading number, which may contain separators.
fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !(c.is_ascii_digit() || c.is_whitespace() || ".,_".contains(c)));
    let (number, rest) = text.split_at(end.unwrap_or(text.len()));
    (number.trim(), rest)
}

/// Parses a whole number. A separator is accepted only before a group of three digits, because `1,5` means one and a
/// half in much of the world.
fn parse_count(text: &str) -> Option<u32> {
    let groups: Vec<&str> = text.split(|c: char| c == ',' || c == '_' || c.is_whitespace()).collect();
    if groups[1..].iter().any(|group| group.len() != 3) {
        return None;
    }
    groups.concat().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_spellings_that_people_type() {
        for (text, quantity, seconds) in [
            ("200/s", 200, 1),
            (" 200 / second ", 200, 1),
            ("200 rps", 200, 1),
            ("10r/m", 10, 60),
            ("10 requests per minute", 10, 60),
            ("10,000/hour", 10_000, 3_600),
            ("10_000/h", 10_000, 3_600),
            ("10 000/H", 10_000, 3_600),
            ("5/10s", 5, 10),
            ("1000/day", 1_000, 86_400),
        ] {
            let limit: Limit = text.parse().unwrap();
            assert_eq!(limit.quantity, quantity, "{text}");
            assert_eq!(limit.seconds(), seconds, "{text}");
        }
    }

    #[test]
    fn refuses_what_could_mean_two_things() {
        for text in ["", "200", "/s", "1,5/s", "1.000/h", "-1/s", "5/month", "5/", "5/10", "5000000000/s", "1e3/s"] {
            assert!(text.parse::<Limit>().is_err(), "{text}");
        }
    }
}

//! Tests the body scanner, answer matches, and how they settle a reservation.

use http::{HeaderMap, StatusCode};
use paceline_core::answer::{AnswerHead, BodyScanner};
use paceline_core::policy::Policy;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

const POINTERS: [&str; 6] = ["/a", "/a/a", "/a/0", "/b~1c/1/a", "/\"", "/0/a"];
const RESERVED: u32 = 100;

fn any_json() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        r#"[a\\"{}\[\],:é\n ]{0,6}"#.prop_map(Value::from),
    ];
    scalar.prop_recursive(4, 40, 4, |inner| {
        let name = proptest::sample::select(&["a", "b/c", "\"", "0", ""][..]).prop_map(String::from);
        prop_oneof![
            proptest::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            proptest::collection::vec((name, inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// Returns the last value that is not null at `pointer`, as the scanner spells it.
fn last_value(documents: &[Value], pointer: &str) -> Option<String> {
    let found = documents.iter().rev().find_map(|document| document.pointer(pointer).filter(|value| !value.is_null()));
    found.map(|value| match value {
        Value::String(text) => text.clone(),
        Value::Array(_) | Value::Object(_) => String::new(),
        other => other.to_string(),
    })
}

fn scan(body: &str, piece: usize, is_event_stream: bool) -> BodyScanner {
    let mut scanner = BodyScanner::new(POINTERS, is_event_stream);
    for piece in body.as_bytes().chunks(piece) {
        scanner.feed(piece);
    }
    scanner
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2_000) })]

    #[test]
    fn the_scanner_finds_what_a_parser_finds_however_the_body_is_cut(document in any_json(), piece in 1..20_usize) {
        for body in [format!("{document}"), format!("{document:#}")] {
            let scanner = scan(&body, piece, false);
            for pointer in POINTERS {
                let expected = last_value(std::slice::from_ref(&document), pointer);
                prop_assert_eq!(scanner.value(pointer), expected.as_deref(), "{}", pointer);
            }
        }
    }

    #[test]
    fn in_an_event_stream_the_last_value_counts(
        events in proptest::collection::vec(any_json(), 0..4),
        newline in proptest::sample::select(&["\n", "\r\n", "\r"][..]),
        piece in 1..20_usize,
    ) {
        let mut stream = String::new();
        for event in &events {
            let data = format!("{event:#}").replace('\n', "\ndata:");
            stream += &format!(": {{\"a\":1}}\nevent: {{\"a\":2}}\ndata: {data}\n\ndata: not \"JSON {{\n\n");
        }
        let scanner = scan(&stream.replace('\n', newline), piece, true);
        for pointer in POINTERS {
            let expected = last_value(&events, pointer);
            prop_assert_eq!(scanner.value(pointer), expected.as_deref(), "{}", pointer);
        }
    }
}

#[test]
fn a_field_is_found_behind_a_huge_string_and_deep_nesting() {
    let body =
        format!(r#"{{"image":"{}","deep":{}{},"a":7}}"#, "x".repeat(5 << 20), "[".repeat(9_999), "]".repeat(9_999));
    assert_eq!(scan(&body, 16 << 10, false).value("/a"), Some("7"));
}

/// Returns the units that are kept of [`RESERVED`] under a quota's `fields`.
fn kept(fields: &str, status: u16, headers: &[(&'static str, &str)], body: &dyn ToString, is_complete: bool) -> u32 {
    let policy = Policy::parse("policy", &format!("[quotas.q]\nper = []\nlimits = []\n{fields}"), &|_| None).unwrap();
    let rule = policy.quotas[0].base.settle_rule.as_ref().unwrap();
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    let head = AnswerHead { status: StatusCode::from_u16(status).unwrap(), headers: &headers };
    let mut scanner = BodyScanner::new(rule.pointers(head), false);
    scanner.feed(body.to_string().as_bytes());
    rule.units(RESERVED, head, &scanner, is_complete)
}

const SETTLE: &str = "settle = { json = ['/in', '/out'] }";

#[test]
fn the_true_cost_is_the_sum_of_the_pointers_that_hold_a_number() {
    for (body, units) in [
        (json!({ "in": 30, "out": 12 }), 42),
        (json!({ "in": 30 }), 30),
        (json!({ "in": 0.2, "out": "7" }), 8),
        (json!({ "in": 1e30, "out": 1 }), u32::MAX),
        (json!({ "in": -5, "out": null }), RESERVED),
        (json!({ "in": { "cached": 3 } }), RESERVED),
        (json!({}), RESERVED),
    ] {
        assert_eq!(kept(SETTLE, 200, &[], &body, true), units, "{body}");
    }
}

#[test]
fn an_answer_that_was_cut_short_can_raise_a_charge_but_not_lower_it() {
    assert_eq!(kept(SETTLE, 200, &[], &json!({ "in": 3 }), false), RESERVED);
    assert_eq!(kept(SETTLE, 200, &[], &json!({ "in": 300 }), false), 300);
}

#[test]
fn an_answer_that_was_cut_short_counts_if_its_body_might_have_matched() {
    assert_eq!(kept("count = { json = '/failed' }", 200, &[], &json!({}), false), RESERVED);
}

#[test]
fn the_true_cost_can_come_in_a_header() {
    let fields = "settle = { header = 'X-Cost' }";
    for (value, units) in [("7", 7), (" 1.5", 2), ("-1", RESERVED), ("NaN", RESERVED), ("", RESERVED)] {
        assert_eq!(kept(fields, 200, &[("x-cost", value)], &json!({}), true), units, "{value:?}");
    }
}

#[test]
fn a_charge_is_kept_only_if_every_field_of_some_match_holds() {
    let body = json!({ "ok": false, "error": { "code": 17, "message": "wrong password" } });
    for (count, is_kept) in [
        ("{ status = 401 }", true),
        ("{ status = ['4xx'] }", true),
        ("{ status = ['5XX', 403] }", false),
        ("{ header = 'X-Result' }", true),
        ("{ header = 'X-Other' }", false),
        ("{ header = 'X-Result', values = ['denied'] }", true),
        ("{ header = 'X-Result', contains = 'allowed' }", false),
        ("{ json = '/error' }", true),
        ("{ json = ['/none', '/error/code'], values = [17] }", true),
        ("{ json = '/ok', values = [false] }", true),
        ("{ json = '/error/message', contains = 'password' }", true),
        ("{ status = 403, json = '/error/code', values = [17] }", false),
        ("[{ status = 403 }, { json = '/error/code', values = ['17'] }]", true),
    ] {
        let units = kept(&format!("count = {count}"), 401, &[("x-result", "denied")], &body, true);
        assert_eq!(units, if is_kept { RESERVED } else { 0 }, "{count}");
    }
}

#[test]
fn an_answer_that_does_not_count_is_not_settled() {
    let fields = format!("{SETTLE}\ncount = {{ status = '2xx' }}");
    assert_eq!(kept(&fields, 200, &[], &json!({ "in": 5 }), true), 5);
    assert_eq!(kept(&fields, 500, &[], &json!({ "in": 5 }), true), 0);
}

#[test]
fn a_body_that_ends_in_the_middle_of_its_json_does_not_lower_a_charge() {
    assert_eq!(kept("settle.json = ['/u/a', '/u/b']", 200, &[], &r#"{"u":{"a":30,"b":1"#, true), RESERVED);
    assert_eq!(kept("count = { json = '/ok', values = [false] }", 200, &[], &r#"{"ok":fa"#, true), RESERVED);
}

#[test]
fn an_event_stream_may_begin_with_a_byte_order_mark() {
    assert_eq!(scan("\u{feff}data: {\"a\":42}\n\n", 1, true).value("/a"), Some("42"));
}

#[test]
fn only_an_event_of_done_announces_the_end_of_a_stream() {
    for (body, has_ended) in [
        ("data: {}\n\ndata: [DONE]\n", true),
        ("data:[DONE]\r\n\r\n", true),
        ("data: [DONE]", false),
        ("data: \"[DONE]\"\n\n", false),
        ("data: [DONE] or not\n\n", false),
        (": [DONE]\n\n", false),
    ] {
        assert_eq!(scan(body, 3, true).has_announced_end(), has_ended, "{body:?}");
    }
}

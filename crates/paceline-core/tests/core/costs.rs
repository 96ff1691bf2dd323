//! Tests how a quota's `cost` is read from a policy and from a request.

use http::Request;
use paceline_core::classify::{Account, RequestParts};
use paceline_core::policy::Policy;

fn parse(fields: &str) -> Result<Policy, String> {
    let text = format!(
        "keys.tenant = {{ header = 'X-Tenant', optional = true }}\nroutes.'/*' = {{ enforce = ['calls', 'units'], cost = 2 }}\n\
         quotas.calls = {{ per = [], limits = [{{ rate = '9/s' }}] }}\n\
         [quotas.units]\nlimits = [{{ rate = '1000/h' }}]\n{}{fields}",
        if fields.contains("per =") { "" } else { "per = []\n" }
    );
    Policy::parse("policy", &text, &|_| None).map_err(|error| error.to_string())
}

/// Returns what a request costs each quota, or the status that it gets.
fn costs(fields: &str, headers: &[(&str, &str)], body: Option<&str>) -> Result<Vec<u32>, u16> {
    let policy = parse(fields).unwrap();
    let request = headers.iter().fold(Request::post("/"), |request, (name, value)| request.header(*name, *value));
    let head = &request.body(()).unwrap().into_parts().0;
    let request_parts =
        RequestParts { head, body: body.map(str::as_bytes), account: &Account::anonymous(), peer: None };
    let request = policy.classify(&policy.routes[0], request_parts).map_err(|problem| problem.status().as_u16())?;
    Ok(request.claim(&request.route.enforce, &Default::default()).parts.iter().map(|part| part.cost).collect())
}

#[test]
fn a_number_in_the_body_rounds_up_and_anything_else_is_refused() {
    for (body, expected) in [
        (r#"{"n":50}"#, Ok(50)),
        (r#"{"n":0}"#, Ok(0)),
        (r#"{"n":0.1}"#, Ok(1)),
        (r#"{"n":1e2}"#, Ok(100)),
        (r#"{"n":99999999999999999999}"#, Ok(u32::MAX)),
        (r#"{"n":null}"#, Ok(7)),
        ("", Ok(7)),
        (r#"{"n":-1}"#, Err(400)),
        (r#"{"n":-0.5}"#, Err(400)),
        (r#"{"n":"50"}"#, Err(400)),
        (r#"{"n":true}"#, Err(400)),
        (r#"{"n":1,"n":900}"#, Err(400)),
        (r#"{"N":900}"#, Err(400)),
        (r#"{"n":1"#, Err(400)),
    ] {
        let costs = costs("cost = { json = '/n', default = 7 }", &[], Some(body));
        assert_eq!(costs, expected.map(|units| vec![2, units]), "{body}");
    }
}

#[test]
fn a_length_counts_the_items_of_an_array() {
    for (body, expected) in
        [(r#"{"to":[1,[2,3],{}]}"#, Ok(3)), (r#"{"to":[]}"#, Ok(0)), (r#"{"to":"a"}"#, Err(400)), ("{}", Err(400))]
    {
        assert_eq!(costs("cost = { length = '/to' }", &[], Some(body)), expected.map(|units| vec![2, units]), "{body}");
    }
}

#[test]
fn a_header_holds_one_number() {
    let fields = "cost = [3, { header = 'X-Units' }]";
    assert_eq!(costs(fields, &[("x-units", "4.5")], None), Ok(vec![2, 8]));
    for headers in [&[][..], &[("x-units", "-1")], &[("x-units", "inf")], &[("x-units", "1"), ("x-units", "9")]] {
        assert_eq!(costs(fields, headers, None), Err(400), "{headers:?}");
    }
}

#[test]
fn a_body_that_declares_its_size_need_not_be_buffered() {
    let fields = "cost = { body_bytes = 4 }";
    assert_eq!(costs(fields, &[], Some("12345")), Ok(vec![2, 2]));
    assert_eq!(costs(fields, &[("content-length", "4000000")], None), Ok(vec![2, 1_000_000]));
    assert_eq!(costs(fields, &[], None), Err(413));
}

#[test]
fn compressing_a_body_buys_no_quota() {
    assert_eq!(costs("cost = { body_bytes = 4 }", &[("content-encoding", "gzip")], Some("12345")), Err(415));
}

#[test]
fn a_quota_that_does_not_apply_or_only_reports_asks_for_no_cost() {
    for fields in ["per = ['tenant']", "shadow = true"] {
        assert_eq!(costs(&format!("{fields}\ncost = {{ json = '/n' }}"), &[], Some("{}")), Ok(vec![2]), "{fields}");
    }
}

#[test]
fn a_stored_request_keeps_its_cost_and_takes_the_defaults_of_a_new_one() {
    let policy = parse("cost = [3, { json = '/n', default = 7 }]").unwrap();
    let cost = |stored: &[_]| policy.reclassify(&http::Method::POST, "/", "acme", &[], stored).costs[0].1;
    assert_eq!(cost(&[("units".into(), 500)]), 500);
    assert_eq!(cost(&[]), 10);
}

#[test]
fn each_mistake_in_a_charge_is_named() {
    for (fields, message) in [
        ("cost = 1001", "can never fit `units`"),
        ("cost = -1", "a whole number from 0"),
        ("cost = '/max_tokens'", "a term such as"),
        ("cost = []", "at least one term"),
        ("cost = { jsn = '/n' }", "did you mean `json`?"),
        ("cost = { json = 'n' }", "a JSON pointer"),
        ("cost = { json = '/n', header = 'X' }", "exactly one of"),
        ("cost = { body_bytes = 0 }", "a whole number from 1"),
        ("cost = { body_bytes = 4, default = 1 }", "needs no `default`"),
        ("settle = {}", "`settle` has either"),
        ("settle = '/usage'", "must be a table"),
        ("count = {}", "a match needs"),
        ("count = { status = 99 }", "a status from 100 to 599"),
        ("count = { status = '6xx' }", "a status from 100 to 599"),
        ("count = { values = ['A'] }", "`values` needs"),
        ("count = { status = 401, pause = '1s' }", "unknown field `pause`"),
    ] {
        let error = parse(fields).err().unwrap_or_default();
        assert!(error.contains(message), "{fields}: {error}");
    }
}

#[test]
fn the_description_says_what_a_request_costs() {
    let fields =
        "cost = [{ body_bytes = 4 }, { json = '/n', default = 9 }]\nsettle.json = ['/a', '/b']\ncount.status = '2xx'";
    let description = parse(fields).unwrap().to_string();
    for line in [
        "a request costs 1 for each 4 bytes of the body, plus the number /n of the JSON body (or else 9)",
        "it is settled at /a plus /b of the answer",
        "it counts only if the answer has the status 2xx",
    ] {
        assert!(description.contains(line), "{description}");
    }
}

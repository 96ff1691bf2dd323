//! Tests how a request is mapped to its route, its account, its key values and its plans.

use http::Request;
use paceline_core::classify::RequestParts;
use paceline_core::plans::{PlanSource, Plans};
use paceline_core::policy::Policy;

use crate::load;

/// Classifies a request. Returns the route followed by each part of the claim as `key=quantity`, or the error's status.
fn classify(policy: &Policy, plans: &Plans, line: &str, headers: &[(&str, &str)], body: &str) -> Result<String, u16> {
    let (method, uri) = line.split_once(' ').unwrap();
    let request = headers.iter().fold(Request::builder().method(method).uri(uri), |r, (k, v)| r.header(*k, *v));
    let head = &request.body(()).unwrap().into_parts().0;
    let peer = head.headers.get("peer").map_or("192.0.2.1", |peer| peer.to_str().unwrap()).parse().ok();
    let run = || {
        let route = policy.route(&head.method, head.uri.path(), &head.headers)?;
        let account = &policy.auth.identify(route, &head.headers, |key| policy.auth.account(key))?;
        let claim = policy
            .classify(route, RequestParts { head, body: Some(body.as_bytes()), account, peer })?
            .claim(&route.enforce, plans);
        let parts = claim.parts.iter().map(|part| format!(" {}={}", part.key, part.limit_set.limits[0].quantity()));
        Ok(parts.fold(route.pattern.clone(), |text, part| text + &part.replace('\u{1f}', ",")))
    };
    run().map_err(|problem: paceline_core::problem::Problem| problem.status().as_u16())
}

/// Loads a policy with one quota, which is counted by the key that `key` defines.
fn keyed(key: &str, rest: &str) -> Policy {
    load(&format!(
        "[keys.k]\n{key}\n[quotas.q]\nper = ['k']\nlimits = [{{ rate = '1/s' }}]\n[routes.'/{{id}}']\nenforce = ['q']\n{rest}"
    ))
}

/// Returns the counter key of a request's only part, or the error's status.
fn value(policy: &Policy, line: &str, headers: &[(&str, &str)], body: &str) -> Result<String, u16> {
    let text = classify(policy, &Plans::default(), line, headers, body)?;
    Ok(text.split_once(' ').map_or("", |(_, part)| part.rsplit_once('=').unwrap().0).to_owned())
}

#[test]
fn the_most_specific_route_wins_however_the_path_is_spelt() {
    let mut routes = ["/*", "/a/*", "POST /a/*", "/a/{x}", "POST /a/b", "/a/{x}/c", "GET /a/b/{y}", "/d", "GET /D/"];
    for _ in 0..2 {
        routes.reverse();
        let policy = load(&routes.map(|route| format!("[routes.'{route}']\n")).concat());
        for (line, expected) in [
            ("POST /a/b", Ok("POST /a/b")),
            ("post //A/%62/;v=1", Ok("POST /a/b")),
            ("POST /a;x/B?q=/c", Ok("POST /a/b")),
            ("GET /a/b", Ok("/a/{x}")),
            ("GET /a/b/c", Ok("GET /a/b/{y}")),
            ("PUT /a/b/c", Ok("/a/{x}/c")),
            ("POST /a", Ok("POST /a/*")),
            ("PUT /a/b/c/d", Ok("/a/*")),
            ("GET /", Ok("/*")),
            ("GET /d", Ok("GET /D/")),
            ("PUT /D/", Ok("/d")),
            ("GET /z/a%2Fb", Ok("/*")),
            ("POST /a%2fb", Err(400)),
            ("POST /a%5Cb", Err(400)),
            ("POST /a/b%3Bx", Err(400)),
            ("GET /z/../a", Err(400)),
            ("GET /z/%2e%2E;x/a", Err(400)),
            ("GET /z/..%2Fa", Err(400)),
            ("GET /./a", Err(400)),
        ] {
            assert_eq!(classify(&policy, &Plans::default(), line, &[], ""), expected.map(String::from), "{line}");
        }
    }
}

#[test]
fn a_key_in_the_body_has_one_meaning_or_none() {
    let policy = keyed("json = ['/from', '/sms/0/from']\nformat = 'phone'", "");
    let number = Ok("+15550100001");
    for (body, expected) in [
        (r#"{"from":"+1 (555) 010-0001"}"#, number),
        (r#"{"x":{"from":1},"from":"0015550100001"}"#, number),
        (r#"{"fr\u006fm":15550100001}"#, number),
        (r#"{"from":null,"sms":[{"from":"\u202a+1\u00a0555\u2011010.0001"},{"from":2}]}"#, number),
        (r#"{"from":"Acme Ltd"}"#, Ok("Acme Ltd")),
        (r#"{"from":"1","from":"1"}"#, Err(400)),
        (r#"{"from":"1","fr\u006fm":"2"}"#, Err(400)),
        (r#"{"from":"1","FROM":"2"}"#, Err(400)),
        (r#"{"sms":[{"from":"1"}],"ſms":[{"from":"2"}]}"#, Err(400)),
        (r#"{"from":"1"} {"from":"2"}"#, Err(400)),
        (r#"{"from":"1","text":"#, Err(400)),
        (r#"{"from":1.5e10}"#, Err(400)),
        (r#"{"from":["1"]}"#, Err(400)),
        (r#"{"from":true}"#, Err(400)),
        ("[]", Err(400)),
        ("", Err(400)),
        (&format!(r#"{{"from":"{}"}}"#, "x".repeat(257)), Err(400)),
        (&format!(r#"{{"x":{}{},"from":15550100001}}"#, "[".repeat(100_000), "]".repeat(100_000)), number),
    ] {
        assert_eq!(value(&policy, "POST /x", &[], body), expected.map(String::from), "{body:.80}");
    }
}

#[test]
fn a_required_header_key_must_be_given_exactly_once() {
    let header = keyed("header = 'X-Tenant'", "");
    assert_eq!(value(&header, "GET /x", &[("x-tenant", "a")], "").unwrap(), "a");
    assert_eq!(value(&header, "GET /x", &[("x-tenant", "a"), ("x-tenant", "b")], ""), Err(400));
    assert_eq!(value(&header, "GET /x", &[], ""), Err(400));
}

#[test]
fn an_optional_query_key_is_decoded_and_given_at_most_once() {
    let query = keyed("query = 'tenant'\noptional = true", "");
    assert_eq!(value(&query, "GET /x?z=1&t%65nant=a+%62", &[], "").unwrap(), "a b");
    assert_eq!(value(&query, "GET /x?tenant=a&Tenant=b", &[], ""), Err(400));
    assert_eq!(value(&query, "GET /x", &[], "").unwrap(), "");
}

#[test]
fn a_path_key_is_normalised() {
    assert_eq!(value(&keyed("path = 'id'", ""), "GET //%41b/", &[], "").unwrap(), "ab");
}

#[test]
fn a_key_with_the_name_of_a_secret_is_hashed() {
    assert!(value(&keyed("query = 'api_key'", ""), "GET /x?api_key=secret", &[], "").unwrap().starts_with("key_"));
}

#[test]
fn forwarding_headers_count_only_from_trusted_proxies() {
    let policy = load(
        "[server]\ntrusted_proxies = ['10.0.0.0/8']\n[quotas.q]\nper = ['client_ip']\nlimits = [{ rate = '1/s' }]\n\
         [routes.'/*']\nenforce = ['q']",
    );
    for (peer, chain, expected) in [
        ("192.0.2.1", "198.51.100.1", "192.0.2.1"),
        ("10.0.0.1", "203.0.113.9, 198.51.100.1:4711, 10.0.0.2", "198.51.100.1"),
        ("::ffff:10.0.0.1", "2001:db8:1:2:3:4:5:6", "2001:db8:1:2::/64"),
        ("10.0.0.1", "198.51.100.1, junk", "10.0.0.1"),
    ] {
        let client = value(&policy, "GET /", &[("peer", peer), ("x-forwarded-for", chain)], "").unwrap();
        assert_eq!(client, expected, "{chain} from {peer}");
    }
}

/// Loads a policy whose one account has the keys `acme-secret` and `abc`, and whose route `/open` needs no credential.
fn policy_with_account() -> Policy {
    load(
        "[auth]\nheader = 'Authorization'\n[accounts.acme]\nkeys = [{ env = 'ACME_KEY' }, \
         { sha256 = 'ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad' }]\n\
         [quotas.q]\nper = ['account']\nlimits = [{ rate = '1/s' }]\n\
         [routes.'/*']\nenforce = ['q']\n[routes.'/open']\nenforce = ['q']\nauth = false",
    )
}

#[test]
fn an_account_is_its_keys_however_they_are_sent() {
    let policy = policy_with_account();
    for sent in
        ["acme-secret", "Bearer acme-secret", "bEARER   abc", "Basic YWJjOg==", "Basic YWJjOg", "Basic OmFiYw=="]
    {
        assert_eq!(value(&policy, "GET /", &[("authorization", sent)], "").unwrap(), "acme", "{sent}");
    }
}

#[test]
fn an_unknown_credential_is_unauthorized() {
    assert_eq!(value(&policy_with_account(), "GET /", &[("authorization", "Bearer other")], ""), Err(401));
}

#[test]
fn a_repeated_credential_is_a_bad_request() {
    let headers = [("authorization", "abc"), ("authorization", "abc")];
    assert_eq!(value(&policy_with_account(), "GET /", &headers, ""), Err(400));
}

#[test]
fn a_request_without_a_credential_is_anonymous_on_an_open_route() {
    assert_eq!(value(&policy_with_account(), "GET /open", &[], "").unwrap(), "anonymous");
}

#[test]
fn an_options_request_needs_a_credential_unless_it_is_a_preflight() {
    let policy = policy_with_account();
    assert_eq!(value(&policy, "OPTIONS /", &[], ""), Err(401));
    let preflight = [("origin", "https://a.example"), ("access-control-request-method", "POST")];
    assert_eq!(classify(&policy, &Plans::default(), "OPTIONS /", &preflight, "").unwrap(), "preflight");
}

/// Returns the quantity of the limit that applies to `query`, which gives the keys `a` and `b`. Each plan is named after
/// its quantity, and the base quantity is 1.
fn quantity(plans: &Plans, query: &str) -> u32 {
    let policy = load(
        "[keys.a]\nquery = 'a'\n[keys.b]\nquery = 'b'\nformat = 'phone'\n\
         [quotas.q]\nper = ['a', 'b']\nlimits = [{ rate = '1/s' }]\n[routes.'/*']\nenforce = ['q']\n\
         [plans.two]\nq = [{ rate = '2/s' }]\n[plans.three]\nq = [{ rate = '3/s' }]\n[plans.other]\n\
         [assign]\na.x = 'two'\nb.'1 555 010 0001' = 'three'\nb.y = 'other'",
    );
    let claim = classify(&policy, plans, &format!("GET /?{query}"), &[], "").unwrap();
    claim.rsplit_once('=').unwrap().1.parse().unwrap()
}

#[test]
fn the_last_key_whose_plan_names_the_quota_wins() {
    for (query, expected) in [("a=z&b=z", 1), ("a=x&b=z", 2), ("a=x&b=y", 2), ("a=x&b=15550100001", 3)] {
        assert_eq!(quantity(&Plans::default(), query), expected, "{query}");
    }
}

#[test]
fn the_upstreams_plan_applies_only_where_the_policy_assigns_none() {
    let mut plans = Plans::default();
    plans.set(PlanSource::Upstream, "a", "x", Some("three"));
    plans.set(PlanSource::Upstream, "a", "z", Some("three"));
    assert_eq!(quantity(&plans, "a=x&b=z"), 2);
    assert_eq!(quantity(&plans, "a=z&b=z"), 3);
}

#[test]
fn an_operators_plan_overrides_the_policy_and_the_upstream() {
    let mut plans = Plans::default();
    plans.set(PlanSource::Upstream, "a", "x", Some("three"));
    plans.set(PlanSource::Operator, "a", "x", Some("other"));
    assert_eq!(quantity(&plans, "a=x&b=z"), 1);
}

#[test]
fn a_caller_paces_a_request_that_lacks_the_key_of_a_shadow_quota() {
    let policy = load(
        "keys.team.header = 'X-Team'
         quotas.api = { per = [], limits = [{ rate = '1/s' }] }
         quotas.trial = { per = ['team'], limits = [{ rate = '1/s' }], shadow = true }
         routes.'/*'.enforce = ['api', 'trial']",
    );
    let enforced = classify(&policy.for_caller(), &Plans::default(), "GET /", &[], "");
    assert_eq!(enforced.as_deref(), Ok("/*"), "no quota is enforced");
}

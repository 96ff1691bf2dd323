//! The key that is charged is the one that a full parser finds.
#![no_main]

use std::sync::LazyLock;

use paceline_core::classify::{Account, RequestParts};
use paceline_core::policy::Policy;
use serde_json::Value;

const TEXT: &str =
    "keys.k.json = ['/from', '/a/1/b']\nquotas.q = { per = ['k'], limits = [] }\nroutes.'/*'.enforce = ['q']";
static POLICY: LazyLock<Policy> = LazyLock::new(|| paceline_engine::parse_policy(TEXT).unwrap());

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let (head, ()) = http::Request::new(()).into_parts();
    let request_parts = RequestParts { head: &head, body: Some(body), account: &Account::anonymous(), peer: None };
    let (Ok(request), Ok(json)) =
        (POLICY.classify(&POLICY.routes[0], request_parts), serde_json::from_slice::<Value>(body))
    else {
        return;
    };
    let found = ["/from", "/a/1/b"].iter().filter_map(|pointer| json.pointer(pointer)).find(|value| !value.is_null());
    let expected = found.map(|value| value.as_str().map_or(value.to_string(), |text| text.replace('\u{1f}', " ")));
    assert_eq!(request.value(2), expected.as_deref());
});

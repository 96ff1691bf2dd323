//! No other spelling of a path has another route.
#![no_main]

use std::sync::LazyLock;

use paceline_core::policy::Policy;

static POLICY: LazyLock<Policy> = LazyLock::new(|| paceline_engine::parse_policy("preset = 'ycloud'").unwrap());

libfuzzer_sys::fuzz_target!(|path: &str| {
    let route = |path: &str| POLICY.route(&http::Method::POST, path, &Default::default()).map(|route| route.index).ok();
    POLICY.status_route(&http::Method::GET, path);
    for spelling in [path.to_ascii_uppercase(), path.replace('/', "//"), format!("{path}/"), path.replace('/', "/;x/")]
    {
        assert_eq!(route(&spelling), route(path), "{spelling}");
    }
});

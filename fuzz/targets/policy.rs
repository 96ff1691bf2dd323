//! A policy is refused with a message, or can be described, read as a caller, and routed by.
#![no_main]

use paceline_core::policy::Policy;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Policy::parse("policy", text, &|name| Some(name.into())) {
        Err(error) => assert!(error.to_string().starts_with("error")),
        Ok(policy) => {
            assert!(!policy.to_string().is_empty() && policy.warnings_after(&policy).is_empty());
            let policy = policy.for_caller();
            assert!(policy.route(&http::Method::POST, "/v2/sms", &Default::default()).is_ok());
        }
    }
});

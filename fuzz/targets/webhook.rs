//! Only the right signature passes, and any body can be read. The first line is the signature.
#![no_main]

use paceline_core::time::Wall;
#[allow(dead_code, reason = "the gateway uses the rest")]
#[path = "../../crates/paceline-server/src/provider/ycloud.rs"]
mod ycloud;

use paceline_core::request::Fields;
use ring::hmac;
use ycloud::{event, is_signed};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let ((signature, body), now) = (text.split_once('\n').unwrap_or((text, "")), Wall(1_800_000_000_000_000));
    let key = hmac::Key::new(hmac::HMAC_SHA256, b"another secret");
    let tag = hex::encode(hmac::sign(&key, format!("1800000000.{body}").as_bytes()));
    assert!(is_signed("another secret", &format!("t=1800000000,s={tag}"), body.as_bytes(), now));
    assert!(!is_signed("secret", signature, body.as_bytes(), now));
    event(body.as_bytes());
    if let Some(fields) = Fields::of(body.as_bytes()) {
        assert_eq!(Fields::of(&fields.with(&[("id", "ours")])).unwrap().text("id").unwrap(), "ours");
    }
});

//! Any limit that is accepted admits a first request, and its advertised wait is enough.
#![no_main]

use std::sync::Arc;

use paceline_core::claim::{LimitSet, Part};
use paceline_core::decision::Decision;
use paceline_core::limit::{Limit, Usage, parse_span};
use paceline_core::time::Now;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(span) = parse_span(text) {
        assert!(!span.to_string().is_empty());
    }
    let Ok(bucket) = text.parse::<Limit>() else { return };
    let quantity = bucket.quantity();
    let period = bucket.period();
    for limit in [bucket, Limit::fixed_window(quantity, period), Limit::sliding_window(quantity, period)] {
        let Ok(limit_set) = LimitSet::new("api", &[], vec![limit]).map(Arc::new) else { continue };
        let part = Part::new(&limit_set, "", quantity);
        let mut usage = Usage::default();
        let mut now = Now::at(1_800_000_000_000_000);
        for _ in 0..3 {
            let mut decision = Decision::default();
            decision.check(0, &part, &mut usage, now);
            assert!(!decision.refused);
            decision.charge(&part, &mut usage, now.mono);
            now = now + decision.wait;
        }
    }
});

//! Any limit that is accepted admits a first request, and its advertised wait is enough.
#![no_main]

use paceline::Limit;
use paceline_core::claim::Allowance;
use paceline_core::decision::Decision;
use paceline_core::limit::{Usage, parse_span};
use paceline_core::time::Now;

libfuzzer_sys::fuzz_target!(|text: &str| {
    parse_span(text).map(|span| span.to_string());
    let Ok(bucket) = text.parse::<Limit>() else { return };
    let (quantity, period) = (bucket.quantity(), bucket.period());
    for limit in [bucket, Limit::fixed_window(quantity, period), Limit::sliding_window(quantity, period)] {
        let Ok(allowance) = Allowance::new("api", &[], vec![limit]) else { continue };
        let (mut usage, mut now) = (Usage::default(), Now::at(1_800_000_000_000_000));
        for _ in 0..3 {
            let mut decision = Decision::default();
            decision.check(0, &allowance, &mut usage, quantity, now);
            assert!(!decision.refused);
            decision.charge(&allowance, &mut usage, quantity, now.mono);
            now = now + decision.wait;
        }
    }
});

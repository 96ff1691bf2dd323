//! Any bytes, as a state file and as a frame whose checksum is right, are refused or can be counted on.
#![no_main]

#[allow(dead_code, reason = "the gateway uses the rest")]
#[path = "../../crates/paceline-server/src/state/journal.rs"]
mod journal;

use std::io::{Seek, Write};
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use paceline_core::policy::Policy;
use paceline_core::time::{Now, Span};
use paceline_engine::Clock;
use paceline_engine::store::{Counters, SavedKey};

const TEXT: &str = "routes.'/*'.enforce = ['q']\nquotas.q = { per = [], limits = [{ rate = '9/s' }, \
    { rate = '9/min', algorithm = 'fixed_window' }, { rate = '9/min', algorithm = 'sliding_window' }] }";
static POLICY: LazyLock<Policy> = LazyLock::new(|| paceline_engine::parse_policy(TEXT).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
    if let Ok(mut reader) = journal::JournalReader::open(file, 1) {
        while let Ok(Some(_)) = reader.next() {}
    }

    let Ok((then, keys)) = postcard::from_bytes::<(Now, Vec<SavedKey>)>(bytes) else { return };
    let counters = Counters::new(1_000, Clock::manual(UNIX_EPOCH + Duration::from_secs(1_800_000_000)));
    keys.into_iter().for_each(|key| counters.restore(key, then, Span::ZERO, counters.clock().now()));
    let request = POLICY.reclassify(&http::Method::GET, "/", "", &[], &[]);
    drop(counters.take(&request.claim(&request.route.enforce, &Default::default())));
    counters.sweep();
});

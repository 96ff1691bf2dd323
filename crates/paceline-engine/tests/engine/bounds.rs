//! Tests that the counters in memory keep their usage when limits change, and stay bounded when keys flood in.
//!
//! Neither a change of limits nor memory pressure may give a caller back the units that it has spent.

use std::sync::Arc;

use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::limit::Limit;
use paceline_core::policy::Policy;
use paceline_core::time::Span;
use paceline_engine::store::Counters;

use crate::{HOUR, SECOND, clock};

fn quota(name: &str, limits: &[Limit]) -> Arc<LimitSet> {
    LimitSet::new(name, &["key"], limits.to_vec()).unwrap().into()
}

fn claim<'p>(quotas: &[&'p Arc<LimitSet>], key: &str, owner: Owner) -> Claim<'p> {
    Claim { owner, parts: quotas.iter().map(|&limit_set| Part::new(limit_set, key.into(), 1)).collect() }
}

/// Takes one unit from each quota. Returns the units that remain, or the wait if the claim is refused.
fn take(counters: &Counters, quotas: &[&Arc<LimitSet>], key: &str, owner: Owner) -> Result<u32, Span> {
    let decision = counters.take(&claim(quotas, key, owner)).decision;
    if decision.refused { Err(decision.wait) } else { Ok(decision.limit_status.unwrap().remaining) }
}

const ACME: Owner = Owner { slot: 1, proven: true };

#[test]
fn usage_keeps_its_meaning_when_the_quantity_changes() {
    for limit in [Limit::token_bucket as fn(_, _) -> _, Limit::fixed_window, Limit::sliding_window] {
        let counters = Counters::new(100, clock());
        let hourly = |quantity| quota("api", &[limit(quantity, HOUR)]);
        let algorithm = limit(1, HOUR).algorithm();
        for _ in 0..5 {
            assert!(take(&counters, &[&hourly(5)], "key", ACME).is_ok(), "{algorithm:?}");
        }
        assert_eq!(take(&counters, &[&hourly(3)], "key", ACME), Err(Span::secs(3_600)), "{algorithm:?}");
        assert_eq!(take(&counters, &[&hourly(10)], "key", ACME), Ok(4), "{algorithm:?}");
    }
}

#[test]
fn usage_waits_for_a_plan_to_come_back() {
    let counters = Counters::new(100, clock());
    let hourly = quota("api", &[Limit::fixed_window(2, HOUR)]);
    let other = quota("api", &[Limit::token_bucket(9, SECOND), Limit::sliding_window(9, SECOND), Limit::in_flight(9)]);
    assert_eq!(take(&counters, &[&hourly], "key", ACME), Ok(1));
    assert_eq!(take(&counters, &[&other], "key", ACME), Ok(8));
    assert_eq!(take(&counters, &[&hourly], "key", ACME), Ok(0));
}

#[test]
fn claims_on_several_quotas_are_all_or_nothing_and_never_deadlock() {
    let counters = Counters::new(100, clock());
    let small = quota("small", &[Limit::fixed_window(3_000, HOUR)]);
    let large = quota("large", &[Limit::fixed_window(9_000, HOUR)]);
    std::thread::scope(|scope| {
        for order in [[&small, &large], [&large, &small]] {
            let counters = &counters;
            scope.spawn(move || {
                for _ in 0..5_000 {
                    _ = take(counters, &order, "key", ACME);
                }
            });
        }
    });
    assert_eq!(take(&counters, &[&large], "key", ACME), Ok(5_999));
}

#[test]
fn the_sweeper_removes_idle_keys_and_keeps_a_spent_key() {
    let clock = clock();
    let hourly = quota("a", &[Limit::fixed_window(1, HOUR)]);
    let secondly = quota("b", &[Limit::token_bucket(1, SECOND)]);
    let counters = Counters::new(5_000_000, clock.clone());
    assert_eq!(take(&counters, &[&hourly], "spent", ACME), Ok(0));
    for key in 0..1_000_000 {
        assert!(take(&counters, &[&secondly], &key.to_string(), ACME).is_ok(), "key {key}");
    }
    clock.advance(2 * SECOND);
    // The sweeper's thread runs on the real clock.
    for _ in 0..600 {
        std::thread::sleep(SECOND / 10);
        if counters.keys() == 1 {
            break;
        }
    }
    assert_eq!(counters.keys(), 1);
    assert!(take(&counters, &[&hourly], "spent", ACME).is_err());
}

#[test]
fn at_the_bound_the_owner_with_the_most_keys_is_refused_first() {
    let clock = clock();
    let api = quota("api", &[Limit::fixed_window(9, HOUR)]);
    let counters = Counters::new(100, clock.clone());
    // This tries 500 new keys, and counts those that are admitted.
    let add_keys = |owner: Owner| {
        (0..500).filter(|n| take(&counters, &[&api], &format!("{}/{n}", owner.slot), owner).is_ok()).count()
    };
    assert_eq!(add_keys(ACME), 100);
    assert_eq!(add_keys(Owner { slot: 2, proven: true }), 5);
    assert_eq!(take(&counters, &[&api], "1/0", ACME), Ok(7), "an existing key still works");
    clock.advance(HOUR);
    counters.sweep();
    assert_eq!(add_keys(Owner { slot: 3, proven: true }), 100);
}

#[test]
fn unproven_credentials_evict_each_other_and_no_customer() {
    let counters = Counters::new(10, clock());
    let api = quota("api", &[Limit::fixed_window(9, HOUR)]);
    let unproven = Owner { proven: false, ..ACME };
    assert_eq!(take(&counters, &[&api], "customer", unproven), Ok(8));
    counters.protect_counters(&claim(&[&api], "customer", unproven));
    for key in 0..400_000 {
        assert_eq!(take(&counters, &[&api], &key.to_string(), unproven), Ok(8), "key {key}");
    }
    assert!(counters.keys() < 140_000);
    assert_eq!(take(&counters, &[&api], "customer", ACME), Ok(7));
    assert_eq!(take(&counters, &[&api], "newcomer", ACME), Ok(8));
}

#[test]
fn a_bucket_that_is_slowed_is_kept_until_it_is_full_at_the_new_rate() {
    let policy = |rate| {
        let text = format!("quotas.api = {{ per = [], limits = [{{ rate = '{rate}' }}] }}");
        Policy::parse("policy", &text, &|_| None).unwrap()
    };
    let quota = |policy: &Policy| policy.quotas[0].base.clone();
    let fast = policy("600/min");
    let slow = policy("10/min");
    let clock = clock();
    let counters = Counters::for_policy(&fast, clock.clone());
    for _ in 0..10 {
        assert!(take(&counters, &[&quota(&fast)], "", ACME).is_ok());
    }
    counters.set_policy(&slow);
    clock.advance(7 * SECOND);
    counters.sweep();
    assert_eq!(take(&counters, &[&quota(&slow)], "", ACME), Ok(0));
    clock.advance(61 * SECOND);
    counters.sweep();
    assert_eq!(counters.keys(), 0);
}

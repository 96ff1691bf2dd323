//! What happens to usage when limits change, and when memory runs short.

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

/// What is left, or the wait.
fn take(counters: &Counters, quotas: &[&Arc<LimitSet>], key: &str, owner: Owner) -> Result<u32, Span> {
    let decision = counters.take(&claim(quotas, key, owner)).decision;
    if decision.refused { Err(decision.wait) } else { Ok(decision.limit_status.unwrap().remaining) }
}

const ACME: Owner = Owner { slot: 1, proven: true };

#[test]
fn usage_keeps_its_meaning_when_the_quantity_changes() {
    for (limit, wait) in
        [(Limit::token_bucket as fn(_, _) -> _, 3_600), (Limit::fixed_window, 3_600), (Limit::sliding_window, 3_600)]
    {
        let counters = Counters::new(100, clock());
        let [three, five, ten] = [3, 5, 10].map(|quantity| quota("api", &[limit(quantity, HOUR)]));
        (0..5).for_each(|_| assert!(take(&counters, &[&five], "key", ACME).is_ok()));
        assert_eq!(take(&counters, &[&three], "key", ACME), Err(Span::secs(wait)));
        assert_eq!(take(&counters, &[&ten], "key", ACME), Ok(4));
    }
}

#[test]
fn usage_waits_for_a_plan_to_come_back() {
    let counters = Counters::new(100, clock());
    let hourly = quota("api", &[Limit::fixed_window(2, HOUR)]);
    let other = quota("api", &[Limit::token_bucket(9, SECOND), Limit::sliding_window(9, SECOND), Limit::in_flight(9)]);
    assert_eq!([&hourly, &other, &hourly].map(|quota| take(&counters, &[quota], "key", ACME)), [Ok(1), Ok(8), Ok(0)]);
}

#[test]
fn claims_on_several_quotas_are_all_or_nothing_and_never_deadlock() {
    let counters = Counters::new(100, clock());
    let (small, large) =
        (quota("small", &[Limit::fixed_window(3_000, HOUR)]), quota("large", &[Limit::fixed_window(9_000, HOUR)]));
    std::thread::scope(|scope| {
        for order in [[&small, &large], [&large, &small]] {
            let counters = &counters;
            scope.spawn(move || (0..5_000).for_each(|_| _ = take(counters, &order, "key", ACME)));
        }
    });
    assert_eq!(take(&counters, &[&large], "key", ACME), Ok(5_999));
}

#[test]
fn one_off_keys_go_by_themselves_and_a_spent_key_stays_spent() {
    let (clock, hourly, secondly) =
        (clock(), quota("a", &[Limit::fixed_window(1, HOUR)]), quota("b", &[Limit::token_bucket(1, SECOND)]));
    let counters = Counters::new(5_000_000, clock.clone());
    assert_eq!(take(&counters, &[&hourly], "spent", ACME), Ok(0));
    (0..1_000_000).for_each(|key| assert!(take(&counters, &[&secondly], &key.to_string(), ACME).is_ok()));
    clock.advance(2 * SECOND);
    let swept = (0..600).any(|_| {
        std::thread::sleep(SECOND / 10);
        counters.keys() == 1
    });
    assert!(swept && take(&counters, &[&hourly], "spent", ACME).is_err());
}

#[test]
fn at_the_bound_whoever_holds_most_is_refused_first() {
    let (clock, api) = (clock(), quota("api", &[Limit::fixed_window(9, HOUR)]));
    let counters = Counters::new(100, clock.clone());
    let add = |owner: Owner| {
        (0..500).filter(|n| take(&counters, &[&api], &format!("{}/{n}", owner.slot), owner).is_ok()).count()
    };
    assert_eq!([ACME, Owner { slot: 2, proven: true }].map(add), [100, 5]);
    assert_eq!(take(&counters, &[&api], "1/0", ACME), Ok(7), "what it holds still works");
    clock.advance(HOUR);
    counters.sweep();
    assert_eq!(add(Owner { slot: 3, proven: true }), 100);
}

#[test]
fn junk_credentials_evict_each_other_and_no_customer() {
    let (counters, api) = (Counters::new(10, clock()), quota("api", &[Limit::fixed_window(9, HOUR)]));
    let unproven = Owner { proven: false, ..ACME };
    assert_eq!(take(&counters, &[&api], "customer", unproven), Ok(8));
    counters.vouch(&claim(&[&api], "customer", unproven));
    (0..400_000).for_each(|key| assert_eq!(take(&counters, &[&api], &key.to_string(), unproven), Ok(8)));
    assert!(counters.keys() < 140_000);
    assert_eq!(take(&counters, &[&api], "customer", ACME), Ok(7));
    assert_eq!(take(&counters, &[&api], "newcomer", ACME), Ok(8));
}

#[test]
fn a_bucket_that_is_slowed_is_kept_until_it_is_whole_at_the_new_rate() {
    let policy = |rate| {
        let text = format!("quotas.api = {{ per = [], limits = [{{ rate = '{rate}' }}] }}");
        Policy::parse("policy", &text, &|_| None).unwrap()
    };
    let (fast, slow, clock) = (policy("600/min"), policy("10/min"), clock());
    let (counters, quota) = (Counters::under(&fast, clock.clone()), |policy: &Policy| policy.quotas[0].base.clone());
    (0..10).for_each(|_| assert!(take(&counters, &[&quota(&fast)], "", ACME).is_ok()));
    counters.set_policy(&slow);
    clock.advance(7 * SECOND);
    counters.sweep();
    assert_eq!(take(&counters, &[&quota(&slow)], "", ACME), Ok(0));
    clock.advance(61 * SECOND);
    counters.sweep();
    assert_eq!(counters.keys(), 0);
}

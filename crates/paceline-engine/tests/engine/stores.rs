//! One suite for the counters in memory, on one server and on a Cluster; and the same random traces through all three.

use std::time::Duration;

use futures_util::future::join_all;
use http::HeaderMap;
use paceline_core::classify::{Account, Facts};
use paceline_core::policy::Policy;
use paceline_engine::meter::Amend;
use paceline_engine::store::redis::Store;
use paceline_engine::store::{OpenCharge, Permit};
use paceline_engine::{Clock, Engine, Evaluation};
use paceline_test_support::{Cluster, Redis};

use crate::{HOUR, SECOND, clock};

struct Fixture {
    engine: Engine,
    clock: Clock,
}

/// A claim that a store has decided.
struct Call<'p> {
    evaluation: Evaluation<'p>,
    charge: OpenCharge,
    _permit: Option<Permit>,
}

impl Fixture {
    async fn new(url: Option<&str>, clock: &Clock) -> Self {
        let engine = Engine::new(&policy("limits = []", "limits = []"), clock.clone());
        if let Some(url) = url {
            let store =
                Store::builder(url, format!("t{}", fastrand::u64(..))).timeout(30 * SECOND).clock(clock.clone());
            engine.share(store.connect().await.unwrap());
        }
        Self { engine, clock: clock.clone() }
    }

    async fn call<'p>(&self, policy: &'p Policy, path: &str) -> Call<'p> {
        let (head, ()) = http::Request::get(path).body(()).unwrap().into_parts();
        let route = policy.route(&head.method, head.uri.path(), &head.headers).unwrap();
        let account = Account::anonymous();
        let request = policy.classify(route, Facts { head: &head, body: None, account: &account, peer: None }).unwrap();
        let claim = request.claim(&route.enforce, &Default::default());
        let counters = &self.engine.counters;
        let taken = match self.engine.store.get() {
            Some(store) => store.take(counters, &claim).await.unwrap(),
            None => counters.take(&claim),
        };
        Call {
            charge: OpenCharge::new(counters, &claim, taken.receipt),
            evaluation: Evaluation { request, account, claim, decision: taken.decision },
            _permit: taken.permit,
        }
    }

    async fn admitted(&self, policy: &Policy, path: &str, calls: usize) -> usize {
        join_all((0..calls).map(|_| self.call(policy, path)))
            .await
            .iter()
            .filter(|call| !call.evaluation.decision.refused)
            .count()
    }

    fn describe(&self, call: &Call) -> String {
        let (mut headers, decision) = (HeaderMap::new(), call.evaluation.decision);
        call.evaluation.write_headers(&self.engine, &mut headers);
        let shadowed = if decision.refused { 0 } else { decision.shadowed };
        format!(
            "{} {:?} {:?} {shadowed} {headers:?}",
            decision.refused,
            decision.wait,
            decision.limit_status.map(|s| s.reset)
        )
    }
}

/// The quota `one` counts by the query's `a`, and `two` by `a` and `b`.
fn policy(one: &str, two: &str) -> Policy {
    let text = format!(
        "keys.a.query = 'a'\nkeys.b = {{ query = 'b', optional = true }}
         quotas.one = {{ per = ['a'], {one} }}\nquotas.two = {{ per = ['b', 'a'], {two} }}
         routes.'/'.enforce = ['one', 'two']\nroutes.'/dear' = {{ enforce = ['two', 'one'], cost = 3 }}"
    );
    paceline_engine::parse_policy(&text).unwrap()
}

fn hourly(quantity: u32, algorithm: &str) -> String {
    format!("limits = [{{ rate = '{quantity}/h', algorithm = '{algorithm}' }}]")
}

const ALGORITHMS: [&str; 3] = ["token_bucket", "fixed_window", "sliding_window"];

async fn parallel_calls_get_exactly_the_limit_and_each_its_own_remainder(fixture: &Fixture) {
    for algorithm in ALGORITHMS {
        let policy = policy(&hourly(40, algorithm), "limits = []");
        let calls = join_all((0..500).map(|_| fixture.call(&policy, "/?a=parallel"))).await;
        let admitted = calls.iter().map(|call| call.evaluation.decision).filter(|decision| !decision.refused);
        let mut remainders: Vec<u32> = admitted.map(|decision| decision.limit_status.unwrap().remaining).collect();
        remainders.sort_unstable();
        assert!(remainders.into_iter().eq(0..40), "{algorithm}");
    }
}

async fn linked_quotas_are_charged_all_or_not_at_all_whatever_their_keys(fixture: &Fixture) {
    let policy = policy(&hourly(10, "fixed_window"), &hourly(4, "sliding_window"));
    for a in ["a", "%7Bx%7D", "%7D", "%7B", "*:%00"] {
        let mut admitted = Vec::new();
        for b in ["a", "%7Bx%7D", "%7D"] {
            admitted.push(fixture.admitted(&policy, &format!("/?a={a}&b={b}"), 9).await);
        }
        assert_eq!(admitted, [4, 4, 2], "{a}");
    }
}

async fn usage_outlives_an_edit_of_the_limits(fixture: &Fixture) {
    for algorithm in ALGORITHMS {
        let [five, ten, three] = [5, 10, 3].map(|quantity| policy(&hourly(quantity, algorithm), "limits = []"));
        let (other, path) = (policy("limits = [{ rate = '3/min' }]", "limits = []"), format!("/?a=edit-{algorithm}"));
        assert_eq!([fixture.admitted(&five, &path, 9).await, fixture.admitted(&other, &path, 9).await], [5, 3]);
        assert_eq!(fixture.admitted(&ten, &path, 9).await, 5);
        fixture.clock.advance(Duration::from(fixture.call(&three, &path).await.evaluation.decision.wait) - SECOND);
        assert_eq!(fixture.admitted(&three, &path, 1).await, 0);
        fixture.clock.advance(SECOND);
        assert_eq!(fixture.admitted(&three, &path, 1).await, 1, "{algorithm}");
    }
}

async fn a_place_in_flight_is_held_until_its_permit_is_dropped(fixture: &Fixture) {
    let policy = policy("limits = [{ in_flight = 4 }]", "limits = []");
    let (three, one) = (fixture.call(&policy, "/dear?a=busy").await, fixture.call(&policy, "/?a=busy").await);
    assert_eq!((one.evaluation.decision.refused, fixture.admitted(&policy, "/?a=busy", 9).await), (false, 0));
    drop(three);
    assert_eq!(fixture.admitted(&policy, "/?a=busy", 9).await, 3);
}

async fn a_huge_bucket_is_exact(fixture: &Fixture) {
    let policy = policy("limits = [{ rate = '4,000,000,000/day', burst = 100_000_000 }]", "limits = []");
    fixture.call(&policy, "/dear?a=huge").await;
    fixture.clock.advance(87_600 * HOUR);
    assert_eq!(fixture.call(&policy, "/?a=huge").await.evaluation.decision.limit_status.unwrap().remaining, 99_999_999);
}

async fn suite(url: Option<&str>) {
    let fixture = &Fixture::new(url, &clock()).await;
    parallel_calls_get_exactly_the_limit_and_each_its_own_remainder(fixture).await;
    linked_quotas_are_charged_all_or_not_at_all_whatever_their_keys(fixture).await;
    usage_outlives_an_edit_of_the_limits(fixture).await;
    a_place_in_flight_is_held_until_its_permit_is_dropped(fixture).await;
    a_huge_bucket_is_exact(fixture).await;
}

fn random_quota(random: &mut fastrand::Rng) -> String {
    let mut shapes: Vec<usize> = (0..10).collect();
    random.shuffle(&mut shapes);
    let count = random.usize(..4);
    let limit = |&shape: &usize| match (shape, random.u8(3..12)) {
        (9, quantity) => format!("{{ in_flight = {quantity} }}"),
        (_, quantity) => {
            format!("{{ rate = '{quantity}/{}s', algorithm = '{}' }}", [1, 3, 10][shape / 3], ALGORITHMS[shape % 3])
        }
    };
    let limits: Vec<String> = shapes[..count].iter().map(limit).collect();
    let cost = ["", "", ", cost = 0", ", cost = 2"][random.usize(..4)];
    format!("limits = [{}], shadow = {}{cost}", limits.join(", "), random.u8(..5) == 0)
}

/// Settles the same calls on both subjects: for less, for nothing, or for a debt.
fn settle_some(open: &mut [Vec<Call>; 2], random: &mut fastrand::Rng) {
    for _ in 0..random.usize(..4).min(open[0].len()) {
        let index = random.usize(..open[0].len());
        let part = random.usize(..open[0][index].evaluation.claim.parts.len());
        let units = random.choice([0, 0, 1, 2, 5, 20]).unwrap();
        for calls in open.iter_mut() {
            calls.remove(index).charge.amend(part, units);
        }
    }
}

async fn agrees_with_memory(url: &str, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let (mut random, clock) = (fastrand::Rng::with_seed(seed), clock());
        let policy = policy(&random_quota(&mut random), &random_quota(&mut random));
        let fixtures = [Fixture::new(None, &clock).await, Fixture::new(Some(url), &clock).await];
        // The calls whose charges are still open, on each subject.
        let mut open: [Vec<Call>; 2] = Default::default();
        for step in 0..80 {
            // A remembered refusal does not see what other claims have added since, so a second passes between kinds.
            let path = format!("/{}?a={}&b={}", ["", "dear"][random.usize(..2)], random.u8(..2), random.u8(..2));
            clock.advance(SECOND);
            for _ in 0..random.u8(1..4) {
                clock.advance(Duration::from_micros([0, random.u64(..300_000), 500_000][random.usize(..3)]));
                let (count, mut described) = (random.usize(1..5), Vec::new());
                for (fixture, open) in fixtures.iter().zip(&mut open) {
                    let calls = join_all((0..count).map(|_| fixture.call(&policy, &path))).await;
                    described.push(calls.iter().map(|call| fixture.describe(call)).collect::<Vec<_>>());
                    open.extend(calls);
                }
                assert_eq!(described[0], described[1], "seed {seed}, step {step}");
                settle_some(&mut open, &mut random);
                // The store amends by its clock when the amendment arrives, so the clock must wait for that.
                fixtures[1].engine.store.get().unwrap().publish().await.unwrap();
            }
            if step % 7 == 0 {
                open = Default::default();
            }
        }
    }
}

#[tokio::test]
async fn in_memory() {
    suite(None).await;
}

#[tokio::test]
async fn on_one_server() {
    let redis = Redis::start(&[]);
    suite(Some(&redis.url)).await;
    agrees_with_memory(&redis.url, 0..60).await;
}

#[tokio::test]
async fn on_a_cluster() {
    let Cluster(shards) = &Cluster::start();
    suite(Some(&shards[0].url)).await;
    agrees_with_memory(&shards[1].url, 60..80).await;
    assert!(shards.iter().all(|shard| shard.cli(&["keys", "*:e:*"]).contains("paceline:1:")), "each shard has keys");
}

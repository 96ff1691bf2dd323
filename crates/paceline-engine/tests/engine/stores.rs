//! Tests that the counters behave the same in memory, on one Redis server and on a Cluster.
//!
//! The limit algorithms are written twice, in Rust and in Lua. One conformance suite therefore runs on all three
//! stores, and a differential test replays the same random traces in memory and in Redis.

use std::time::Duration;

use futures_util::future::join_all;
use http::HeaderMap;
use paceline_core::classify::{Account, RequestParts};
use paceline_core::policy::Policy;
use paceline_engine::meter::Amend;
use paceline_engine::store::redis::RedisStore;
use paceline_engine::store::{OpenCharge, Permit};
use paceline_engine::{Clock, Engine, Evaluation};
use paceline_test_support::{Cluster, Redis};

use crate::{HOUR, SECOND, clock};

/// An engine on the store under test.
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
    /// Creates an engine that counts in Redis at `url`, under a name of its own, or else in memory.
    async fn new(url: Option<&str>, clock: &Clock) -> Self {
        let engine = Engine::new(&policy("limits = []", "limits = []"), clock.clone());
        if let Some(url) = url {
            let store =
                RedisStore::builder(url, format!("t{}", fastrand::u64(..))).timeout(30 * SECOND).clock(clock.clone());
            engine.share(store.connect().await.unwrap());
        }
        Self { engine, clock: clock.clone() }
    }

    /// Classifies a request for `path`, and takes its claim from the store.
    async fn call<'p>(&self, policy: &'p Policy, path: &str) -> Call<'p> {
        let (head, ()) = http::Request::get(path).body(()).unwrap().into_parts();
        let route = policy.route(&head.method, head.uri.path(), &head.headers).unwrap();
        let account = Account::anonymous();
        let request =
            policy.classify(route, RequestParts { head: &head, body: None, account: &account, peer: None }).unwrap();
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

    /// Makes `count` calls concurrently, and returns how many were admitted.
    async fn admitted(&self, policy: &Policy, path: &str, count: usize) -> usize {
        let calls = join_all((0..count).map(|_| self.call(policy, path))).await;
        calls.iter().filter(|call| !call.evaluation.decision.refused).count()
    }

    /// Describes a call's decision and its response headers, for comparison between stores.
    fn describe(&self, call: &Call) -> String {
        let decision = call.evaluation.decision;
        let mut headers = HeaderMap::new();
        call.evaluation.write_headers(&self.engine, &mut headers);
        let shadowed = if decision.refused { 0 } else { decision.shadowed };
        format!(
            "{} {:?} {:?} {shadowed} {headers:?}",
            decision.refused,
            decision.wait,
            decision.limit_status.map(|status| status.reset)
        )
    }
}

/// Builds a policy from the settings of two quotas. The quota `one` counts by the query parameter `a`, and `two` by `a`
/// and `b`. The route `/` costs one unit, and `/dear` costs three.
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
        assert_eq!(remainders, Vec::from_iter(0..40), "{algorithm}");
    }
}

async fn linked_quotas_are_charged_all_or_not_at_all_whatever_their_keys(fixture: &Fixture) {
    let policy = policy(&hourly(10, "fixed_window"), &hourly(4, "sliding_window"));
    // The values have characters that are special in a hash tag, a key's name or a pattern.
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
        let five = policy(&hourly(5, algorithm), "limits = []");
        let ten = policy(&hourly(10, algorithm), "limits = []");
        let three = policy(&hourly(3, algorithm), "limits = []");
        let other = policy("limits = [{ rate = '3/min' }]", "limits = []");
        let path = format!("/?a=edit-{algorithm}");
        assert_eq!(fixture.admitted(&five, &path, 9).await, 5, "{algorithm}");
        assert_eq!(fixture.admitted(&other, &path, 9).await, 3, "{algorithm}");
        assert_eq!(fixture.admitted(&ten, &path, 9).await, 5, "{algorithm}");
        let wait = fixture.call(&three, &path).await.evaluation.decision.wait;
        fixture.clock.advance(Duration::from(wait) - SECOND);
        assert_eq!(fixture.admitted(&three, &path, 1).await, 0, "{algorithm}");
        fixture.clock.advance(SECOND);
        assert_eq!(fixture.admitted(&three, &path, 1).await, 1, "{algorithm}");
    }
}

async fn units_stay_in_flight_until_their_permit_is_dropped(fixture: &Fixture) {
    let policy = policy("limits = [{ in_flight = 4 }]", "limits = []");
    let three_units = fixture.call(&policy, "/dear?a=busy").await;
    let one_unit = fixture.call(&policy, "/?a=busy").await;
    assert!(!one_unit.evaluation.decision.refused);
    assert_eq!(fixture.admitted(&policy, "/?a=busy", 9).await, 0);
    drop(three_units);
    assert_eq!(fixture.admitted(&policy, "/?a=busy", 9).await, 3);
}

async fn a_huge_bucket_is_exact(fixture: &Fixture) {
    let policy = policy("limits = [{ rate = '4,000,000,000/day', burst = 100_000_000 }]", "limits = []");
    fixture.call(&policy, "/dear?a=huge").await;
    fixture.clock.advance(87_600 * HOUR);
    assert_eq!(fixture.call(&policy, "/?a=huge").await.evaluation.decision.limit_status.unwrap().remaining, 99_999_999);
}

/// Makes a test of each scenario in memory and on one server. It also defines `run_all_scenarios` for the Cluster,
/// which is too slow to start once for each scenario.
macro_rules! conformance_suite {
    ($($scenario:ident),* $(,)?) => {
        $(mod $scenario {
            use super::{Fixture, Redis, clock};

            #[tokio::test]
            async fn in_memory() {
                super::$scenario(&Fixture::new(None, &clock()).await).await;
            }

            #[tokio::test]
            async fn on_one_server() {
                let redis = Redis::start(&[]);
                super::$scenario(&Fixture::new(Some(&redis.url), &clock()).await).await;
            }
        })*

        async fn run_all_scenarios(url: &str) {
            let fixture = Fixture::new(Some(url), &clock()).await;
            $($scenario(&fixture).await;)*
        }
    };
}

conformance_suite!(
    parallel_calls_get_exactly_the_limit_and_each_its_own_remainder,
    linked_quotas_are_charged_all_or_not_at_all_whatever_their_keys,
    usage_outlives_an_edit_of_the_limits,
    units_stay_in_flight_until_their_permit_is_dropped,
    a_huge_bucket_is_exact,
);

/// Returns the settings of a quota with up to three distinct limits.
fn random_quota(random: &mut fastrand::Rng) -> String {
    // Shapes 0 to 8 are the three algorithms over three periods, and shape 9 is a concurrency limit.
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

/// Amends the same few calls on both fixtures, to costs that range from a full refund to a debt.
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

/// Replays one random trace for each seed in memory and in Redis, and checks that every decision is the same.
async fn agrees_with_memory(url: &str, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let clock = clock();
        let policy = policy(&random_quota(&mut random), &random_quota(&mut random));
        let fixtures = [Fixture::new(None, &clock).await, Fixture::new(Some(url), &clock).await];
        // Each fixture has a list of the calls whose charges are still open.
        let mut open: [Vec<Call>; 2] = Default::default();
        for step in 0..80 {
            // A cached refusal does not see what other claims have added since. A second therefore passes before each
            // new path, which lets the cache expire.
            let path = format!("/{}?a={}&b={}", ["", "dear"][random.usize(..2)], random.u8(..2), random.u8(..2));
            clock.advance(SECOND);
            for _ in 0..random.u8(1..4) {
                clock.advance(Duration::from_micros([0, random.u64(..300_000), 500_000][random.usize(..3)]));
                let count = random.usize(1..5);
                let mut described = Vec::new();
                for (fixture, open) in fixtures.iter().zip(&mut open) {
                    let calls = join_all((0..count).map(|_| fixture.call(&policy, &path))).await;
                    described.push(calls.iter().map(|call| fixture.describe(call)).collect::<Vec<_>>());
                    open.extend(calls);
                }
                assert_eq!(described[0], described[1], "seed {seed}, step {step}");
                settle_some(&mut open, &mut random);
                // Redis applies an amendment at the time of its arrival, so the amendments are flushed before the clock
                // moves on.
                fixtures[1].engine.store.get().unwrap().publish().await.unwrap();
            }
            if step % 7 == 0 {
                open = Default::default();
            }
        }
    }
}

#[tokio::test]
async fn one_server_agrees_with_memory() {
    let redis = Redis::start(&[]);
    agrees_with_memory(&redis.url, 0..60).await;
}

#[tokio::test]
async fn a_cluster_conforms_and_uses_every_shard() {
    let Cluster(shards) = &Cluster::start();
    run_all_scenarios(&shards[0].url).await;
    agrees_with_memory(&shards[1].url, 60..80).await;
    for (index, shard) in shards.iter().enumerate() {
        assert!(shard.cli(&["keys", "*:e:*"]).contains("paceline:1:"), "shard {index} has no keys");
    }
}

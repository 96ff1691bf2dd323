//! The queue under crashes and a failing disk.

use std::collections::HashSet;
use std::time::Duration;

use reqwest::Method;
use tokio::task::JoinSet;

use crate::harness::*;

/// How many crashes a test causes. `PACELINE_CRASH_ROUNDS=200 cargo test crashes` runs the tests for longer.
fn rounds(usual: u64) -> u64 {
    std::env::var("PACELINE_CRASH_ROUNDS").map_or(usual, |rounds| rounds.parse().unwrap())
}

/// An upstream that answers after a random delay, so that a crash finds messages in flight.
async fn uneven_upstream() -> Upstream {
    let upstream = Upstream::start().await;
    let mut latencies = fastrand::Rng::with_seed(1);
    upstream.script(move |_| Answer::ok().after_millis(latencies.u64(..30)));
    upstream
}

const SENDERS: usize = 16;
/// What one crash may leave unknown for each sender: the messages on their way, of which a recipient has at most one.
const RECIPIENTS: usize = 7;

/// Many senders post to the gateways until they are done or cut off. Each returns what was accepted.
fn produce(gateways: &[Paceline], round: u64) -> JoinSet<Vec<String>> {
    let producer = |sender: usize| {
        let request = gateways[(sender + round as usize) % gateways.len()].request(Method::POST, QUEUED);
        async move {
            let mut accepted = Vec::new();
            for number in 0..60 {
                let mut body = message(number % RECIPIENTS);
                let name = format!("{round}/{sender}/{number}");
                body["from"] = format!("+1555010{sender:04}").into();
                body["externalId"] = name.as_str().into();
                let Ok(response) = request.try_clone().unwrap().body(body.to_string()).send().await else { break };
                if response.status() == 200 {
                    accepted.push(name);
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            accepted
        }
    };
    (0..SENDERS).map(producer).collect()
}

async fn assert_none_lost_or_repeated(gateway: &Paceline, upstream: &Upstream, accepted: &[String]) {
    gateway.drained().await;
    let unknown = HashSet::<String>::from_iter(gateway.external_ids("unknown").await);
    let ledger = upstream.external_ids();
    let delivered: HashSet<&String> = ledger.iter().collect();
    println!("{} accepted, {} delivered, {} unknown", accepted.len(), delivered.len(), unknown.len());
    assert!(!accepted.is_empty(), "the crashes came too early to prove anything");
    assert!(!unknown.is_empty(), "the crashes came too early to prove anything");
    assert!(unknown.len() <= rounds(6) as usize * SENDERS * RECIPIENTS, "more are unknown than were on their way");
    assert!(unknown.len() <= accepted.len() / 5, "too many are unknown for the rest to prove anything");
    assert_eq!(delivered.len(), ledger.len(), "a message was sent twice");
    for name in accepted {
        assert!(delivered.contains(name) || unknown.contains(name), "the message {name} was lost");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn crashes_lose_nothing_and_repeat_nothing() {
    let upstream = uneven_upstream().await;
    let mut random = fastrand::Rng::with_seed(rounds(6));
    let setup = Setup::new("serve", WITHOUT_PAIR_RATE, &upstream.url);
    let mut accepted = Vec::new();
    for round in 0..rounds(6) {
        let gateway = setup.start().await;
        let producers = produce(std::slice::from_ref(&gateway), round);
        tokio::time::sleep(Duration::from_millis(random.u64(..900))).await;
        gateway.kill().await;
        accepted.extend(producers.join_all().await.concat());
    }
    assert_none_lost_or_repeated(&setup.start().await, &upstream, &accepted).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn crashes_of_three_nodes_and_their_stores_lose_nothing_and_repeat_nothing() {
    let upstream = uneven_upstream().await;
    let mut random = fastrand::Rng::with_seed(rounds(6));
    let mut stores = Stores::start();
    let setup = || stores.share(Setup::new("serve", WITHOUT_PAIR_RATE, &upstream.url));
    let mut nodes = [setup().start().await, setup().start().await, setup().start().await];
    let mut accepted = Vec::new();
    for round in 0..rounds(6) {
        let producers = produce(&nodes, round);
        let victim = random.usize(..3);
        tokio::time::sleep(Duration::from_millis(random.u64(200..900))).await;
        match round % 6 {
            1 => tokio::task::block_in_place(|| stores.redis.restart()),
            3 => tokio::task::block_in_place(|| stores.postgres.restart()),
            4 => {
                nodes[victim].signal("STOP");
                tokio::time::sleep(Duration::from_secs(8)).await;
                nodes[victim].signal("CONT");
            }
            _ => nodes[victim].restart("KILL").await,
        }
        accepted.extend(producers.join_all().await.concat());
    }
    assert_none_lost_or_repeated(&nodes[0], &upstream, &accepted).await;
}

#[tokio::test]
async fn sigterm_leaves_nothing_unknown() {
    let upstream = Upstream::start().await;
    upstream.script(|_| Answer::ok().after_millis(200));
    let mut gateway = Paceline::serve(PRESET, &upstream.url).await;
    (0..100).map(|n| gateway.post(QUEUED, &message(n))).collect::<JoinSet<_>>().join_all().await;
    gateway.restart("TERM").await;
    gateway.drained().await;
    assert_eq!(gateway.count("sent").await, 100);
    assert_eq!(upstream.posts().len(), 100);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_limit_on_file_size_is_503_and_the_queue_recovers_when_it_is_lifted() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    let limit_files = |bytes| {
        rlimit::prlimit(gateway.id() as i32, rlimit::Resource::FSIZE, Some((bytes, rlimit::INFINITY)), None).unwrap()
    };
    limit_files(600_000);
    let mut accepted = Vec::new();
    let mut refused = 0;
    for number in 0..100 {
        let reply = gateway.post(QUEUED, &message(number)).await;
        if reply.status == 200 {
            accepted.push(format!("m{number}"));
        } else {
            assert_eq!(reply.status, 503, "{reply:?}");
            assert_eq!(reply.header("paceline-outcome"), "not-sent", "{reply:?}");
            refused += 1;
        }
    }
    assert!(refused > 0, "the limit was never reached");

    limit_files(rlimit::INFINITY);
    until("it accepts again", async || gateway.post(QUEUED, &message(100)).await.status == 200).await;
    gateway.drained().await;
    let mut delivered = upstream.external_ids();
    accepted.push("m100".into());
    delivered.sort();
    accepted.sort();
    assert_eq!(delivered, accepted);
}

/// A setup without a secret, whose state folder has a message that is sealed with [`SECRET`].
async fn with_sealed_queue() -> Setup {
    let setup = Setup::new("serve", PRESET, "sandbox");
    let gateway = setup.clone().env("PACELINE_SECRET", SECRET).start().await;
    gateway.post(QUEUED, &message(0)).await;
    gateway.kill().await;
    setup
}

/// Asserts that the start fails with this exit code and message, and changes no file of the state folder.
async fn assert_stops_untouched(setup: &Setup, code: i32, expected: &str) {
    let names = ["queue.db", "queue.db-wal", "counters", "secret"];
    let read = |name| std::fs::read(setup.path("state").join(name)).unwrap_or_default();
    let before = names.map(read);
    assert_exits(&mut setup.command(), code, expected).await;
    for (name, before) in names.into_iter().zip(before) {
        let is_unchanged = read(name) == before;
        assert!(is_unchanged, "the failed start changed {name}");
    }
}

#[tokio::test]
async fn another_secret_stops_the_start() {
    let setup = with_sealed_queue().await.env("PACELINE_SECRET", &"b".repeat(32));
    assert_stops_untouched(&setup, 1, "another secret").await;
}

#[tokio::test]
async fn a_short_secret_stops_the_start() {
    let setup = with_sealed_queue().await.env("PACELINE_SECRET", "short");
    assert_stops_untouched(&setup, 2, "32 characters").await;
}

#[tokio::test]
async fn a_missing_secret_stops_the_start() {
    assert_stops_untouched(&with_sealed_queue().await, 1, "sealed with a PACELINE_SECRET").await;
}

#[tokio::test]
async fn a_newer_format_stops_the_start() {
    let setup = with_sealed_queue().await.env("PACELINE_SECRET", SECRET);
    rusqlite::Connection::open(setup.path("state/queue.db")).unwrap().pragma_update(None, "user_version", 4).unwrap();
    assert_stops_untouched(&setup, 1, "format version 4").await;
}

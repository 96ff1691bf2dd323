//! The queue under crashes and a failing disk.

use std::collections::HashSet;
use std::time::Duration;

use reqwest::Method;
use tokio::task::JoinSet;

use crate::harness::*;

/// `PACELINE_CRASH_ROUNDS=200 cargo test crashes` runs them for longer.
fn rounds(usual: u64) -> u64 {
    std::env::var("PACELINE_CRASH_ROUNDS").map_or(usual, |rounds| rounds.parse().unwrap())
}

async fn uneven_upstream() -> Upstream {
    let (upstream, mut latencies) = (Upstream::start().await, fastrand::Rng::with_seed(1));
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
                let (mut body, name) = (message(number % RECIPIENTS), format!("{round}/{sender}/{number}"));
                (body["from"], body["externalId"]) = (format!("+1555010{sender:04}").into(), name.as_str().into());
                let Ok(response) = request.try_clone().unwrap().body(body.to_string()).send().await else { break };
                accepted.extend((response.status() == 200).then_some(name));
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            accepted
        }
    };
    (0..SENDERS).map(producer).collect()
}

async fn assert_none_lost_or_repeated(gateway: &Paceline, upstream: &Upstream, accepted: &[String]) {
    gateway.drained().await;
    let (unknown, ledger) =
        (HashSet::<String>::from_iter(gateway.external_ids("unknown").await), upstream.external_ids());
    let delivered: HashSet<&String> = ledger.iter().collect();
    println!("{} accepted, {} delivered, {} unknown", accepted.len(), delivered.len(), unknown.len());
    assert!(!accepted.is_empty() && !unknown.is_empty(), "the crashes came too early to prove anything");
    assert!(unknown.len() <= rounds(6) as usize * SENDERS * RECIPIENTS, "more are unknown than were on their way");
    assert!(unknown.len() <= accepted.len() / 5, "too many are unknown for the rest to prove anything");
    assert_eq!(delivered.len(), ledger.len(), "a message was sent twice");
    assert!(accepted.iter().all(|name| delivered.contains(name) || unknown.contains(name)), "a message was lost");
}

#[tokio::test(flavor = "multi_thread")]
async fn crashes_lose_nothing_and_repeat_nothing() {
    let (upstream, mut random) = (uneven_upstream().await, fastrand::Rng::with_seed(rounds(6)));
    let (setup, mut accepted) = (Setup::new("serve", WITHOUT_PAIR_RATE, &upstream.url), Vec::new());
    for round in 0..rounds(6) {
        let gateway = [setup.start().await];
        let producers = produce(&gateway, round);
        tokio::time::sleep(Duration::from_millis(random.u64(..900))).await;
        let [gateway] = gateway;
        gateway.kill().await;
        accepted.extend(producers.join_all().await.concat());
    }
    assert_none_lost_or_repeated(&setup.start().await, &upstream, &accepted).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn crashes_of_three_nodes_and_their_stores_lose_nothing_and_repeat_nothing() {
    let (upstream, mut random, mut stores) =
        (uneven_upstream().await, fastrand::Rng::with_seed(rounds(6)), Stores::start());
    let setup = || stores.share(Setup::new("serve", WITHOUT_PAIR_RATE, &upstream.url));
    let (mut nodes, mut accepted) = ([setup().start().await, setup().start().await, setup().start().await], Vec::new());
    for round in 0..rounds(6) {
        let (producers, victim) = (produce(&nodes, round), random.usize(..3));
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
    assert_eq!((gateway.count("sent").await, upstream.posts().len()), (100, 100));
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
    let (mut accepted, mut refused) = (Vec::new(), 0);
    for number in 0..100 {
        let reply = gateway.post(QUEUED, &message(number)).await;
        match reply.status {
            200 => accepted.push(format!("m{number}")),
            _ => refused += usize::from((reply.status, reply.header("paceline-outcome")) == (503, "not-sent")),
        }
    }
    assert!(refused > 0 && refused + accepted.len() == 100);

    limit_files(rlimit::INFINITY);
    until("it accepts again", async || gateway.post(QUEUED, &message(100)).await.status == 200).await;
    gateway.drained().await;
    let mut delivered = upstream.external_ids();
    accepted.push("m100".into());
    [&mut delivered, &mut accepted].into_iter().for_each(|names| names.sort());
    assert_eq!(delivered, accepted);
}

#[tokio::test]
async fn a_wrong_secret_or_a_newer_format_stops_the_start_and_touches_nothing() {
    let plain = Setup::new("serve", PRESET, "sandbox");
    let sealed = plain.clone().env("PACELINE_SECRET", &"a".repeat(32));
    let gateway = sealed.start().await;
    gateway.post(QUEUED, &message(0)).await;
    gateway.kill().await;
    let stops = async |setup: &Setup, code, expected: &str| {
        let files = || {
            ["queue.db", "queue.db-wal", "counters", "secret"]
                .map(|name| std::fs::read(setup.path("state").join(name)).unwrap_or_default())
        };
        let (before, (exit, said)) = (files(), run(&mut setup.command()).await);
        assert!(exit == code && said.contains(expected) && files() == before, "{said}");
    };
    stops(&plain.clone().env("PACELINE_SECRET", &"b".repeat(32)), 1, "another secret").await;
    stops(&plain.clone().env("PACELINE_SECRET", "short"), 2, "32 characters").await;
    stops(&plain, 1, "sealed with a PACELINE_SECRET").await;
    rusqlite::Connection::open(plain.path("state/queue.db")).unwrap().pragma_update(None, "user_version", 4).unwrap();
    stops(&sealed, 1, "format version 4").await;
}

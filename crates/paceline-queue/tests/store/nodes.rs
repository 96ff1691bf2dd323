//! What only a store with several nodes must do: fencing, failover, and races between nodes.

use futures_util::future::join_all;
use paceline_core::time::Wall;
use paceline_engine::Clock;
use paceline_queue::message::*;
use paceline_queue::reconcile::Event;
use paceline_queue::store::postgres::Postgres;
use paceline_queue::store::{
    Accepted, DeliveryStore, IdempotencyState, IdempotencyStore, MessageStore, QueueStore, Result, StoreErrorKind,
};
use paceline_test_support::Postgres as Server;

use crate::fixture::{Fixture, at_most, lane};

/// Starts a new node on the server's database.
pub async fn join(server: &Server, check: &[u8], clock: &Clock) -> Result<Postgres> {
    let watermark = server.scratch_file(&format!("mark-{}", fastrand::u64(..)));
    Postgres::open(server.url.parse().unwrap(), None, ("test", check), watermark, clock.clone()).await
}

/// Makes every node's lease run out now. It does nothing if the schema does not exist yet.
pub fn end_all_leases(server: &Server) {
    server.sql("DO $$ BEGIN UPDATE paceline.nodes SET expires = now(); EXCEPTION WHEN undefined_table THEN END $$");
}

async fn two_nodes() -> (Fixture<Server>, Postgres) {
    let fixture = Fixture::<Server>::new().await;
    let other = join(&fixture.backend, b"check", &fixture.clock).await.unwrap();
    (fixture, other)
}

#[tokio::test]
async fn nodes_that_start_together_migrate_once() {
    let server = Server::start(&[], &[]);
    let clock = Clock::default();
    let nodes = join_all((0..6).map(|_| join(&server, b"check", &clock))).await;
    for node in &nodes {
        assert_eq!(node.as_ref().err().map(ToString::to_string), None);
    }
    assert_eq!(server.sql("SELECT count(*), min(version) FROM paceline.meta"), "1|3");
}

#[tokio::test]
async fn two_webhooks_at_once_do_not_give_one_provider_id_to_two_messages() {
    let (fixture, other) = two_nodes().await;
    for name in ["a", "b"] {
        let message = NewMessage { external_id: Some(name.into()), ..fixture.message(name) };
        fixture.attempt(fixture.add(message).await, State::Unknown).await;
    }
    let event = |name: &str| Event {
        endpoint: "/whatsapp/messages".into(),
        provider_id: "theirs".into(),
        external_id: name.into(),
        sender: Some("+15550100001".into()),
        recipients: vec![name.into()],
    };
    let (client, connection) = tokio_postgres::connect(&fixture.backend.url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    // Holding the lock lets both nodes match their webhooks before either can settle its message.
    client.batch_execute("BEGIN; SELECT paceline.take_turn()").await.unwrap();
    let let_both_go = async {
        let waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'advisory' AND query LIKE '%witness%'";
        while client.query(waiting, &[]).await.unwrap().len() < 2 {
            client.batch_execute("SELECT pg_stat_clear_snapshot(), pg_sleep(0.01)").await.unwrap();
        }
        client.batch_execute("COMMIT").await.unwrap();
        Ok(())
    };
    tokio::try_join!(fixture.store.apply_webhook(event("a")), other.apply_webhook(event("b")), let_both_go).unwrap();
    let counts = other.counts().await.unwrap().by_state;
    assert_eq!(counts[State::Sent as usize], 1);
    assert_eq!(counts[State::Unknown as usize], 1);
}

#[tokio::test]
async fn another_secret_or_a_newer_format_is_refused_untouched() {
    let server = Server::start(&[], &[]);
    let clock = Clock::default();
    drop(join(&server, b"check", &clock).await.unwrap());
    let refusal = async |check: &[u8]| {
        // A dump has a random token in the lines that begin with a backslash.
        let contents = || server.dump().lines().filter(|line| !line.starts_with('\\')).collect::<String>();
        let before = contents();
        let error = join(&server, check, &clock).await.err().unwrap();
        assert_eq!(contents(), before);
        error.to_string()
    };
    assert!(refusal(b"other").await.contains("another secret"));
    server.sql("UPDATE paceline.meta SET version = 4");
    assert!(refusal(b"check").await.contains("format version 4"));
}

#[tokio::test]
async fn any_node_accepts_and_only_the_owner_sends() {
    let (fixture, other) = two_nodes().await;
    let first = fixture.add_to("a").await;
    fixture.store.notifier().notified().await;
    let Accepted::Stored(second) = other.accept(fixture.message("b"), at_most(9)).await.unwrap() else {
        panic!("not stored")
    };
    assert_eq!(fixture.store.notifier().notified().await.len(), 1, "the owner hears of it");
    assert_eq!(fixture.front().await, [first, second]);
    assert!(other.front(lane("acme").id(), 9).await.unwrap().ready.is_empty());
    assert!(other.begin(first).await.unwrap().is_none());
    assert!(fixture.begin(first).await);
}

#[tokio::test]
async fn parallel_accepts_on_two_nodes_keep_the_cap_the_order_and_one_message_for_a_key() {
    let (fixture, other) = two_nodes().await;
    let stores: [&dyn QueueStore; 2] = [&*fixture.store, &other];
    let idempotency = Some(Idempotency { key: [1; 32], request: [1; 32], expires: fixture.after(9) });
    let keyed = (0..20).map(|n| stores[n % 2].accept(NewMessage { idempotency, ..fixture.message("0") }, at_most(100)));
    let answers: Vec<Accepted> = join_all(keyed).await.into_iter().map(Result::unwrap).collect();
    let Some(&Accepted::Stored(seq)) = answers.iter().find(|answer| matches!(answer, Accepted::Stored(_))) else {
        panic!("not stored: {answers:?}")
    };
    assert_eq!(answers.iter().filter(|&&answer| answer == Accepted::Repeated(seq)).count(), 19);

    let answers =
        join_all((0..300).map(|n| stores[n % 2].accept(fixture.message(&(n % 5).to_string()), at_most(100)))).await;
    assert_eq!(answers.iter().filter(|answer| matches!(answer, Ok(Accepted::Stored(..)))).count(), 99);
    let fronts = join_all(stores.map(|store| store.front(lane("acme").id(), 99))).await;
    assert_eq!(fronts.into_iter().map(|front| front.unwrap().ready.len()).sum::<usize>(), 5);
}

#[tokio::test]
async fn a_node_that_lost_its_lease_is_fenced_off_but_may_tell_how_its_attempts_ended() {
    let fixture = Fixture::<Server>::new().await;
    let sent = fixture.add_to("a").await;
    let throttled = fixture.add_to("b").await;
    let waiting = fixture.add_to("c").await;
    assert!(fixture.begin(sent).await);
    assert!(fixture.begin(throttled).await);
    let key = Idempotency { key: [1; 32], request: [1; 32], expires: fixture.after(9) };
    fixture.store.begin_idempotent(key, true).await.unwrap();
    // The first node renews its lease each second, and may do so between the lease's end and the successor's start. The
    // two steps are therefore repeated until the successor has taken over.
    let mut successor = None;
    while fixture.state(sent).await == Some(State::Sending) {
        drop(successor.take());
        end_all_leases(&fixture.backend);
        successor = join(&fixture.backend, b"check", &fixture.clock).await.ok();
    }
    let successor = successor.unwrap();
    assert_eq!(successor.begin_idempotent(key, true).await.unwrap(), Some(IdempotencyState::Unknown));
    assert!(!fixture.begin(waiting).await);
    assert!(successor.begin(waiting).await.unwrap().is_some());

    fixture.settle(sent, State::Sent).await;
    fixture.settle(throttled, State::Waiting).await;
    fixture.settle(waiting, State::Failed).await;
    assert_eq!(fixture.state(sent).await, Some(State::Sent));
    assert_eq!(fixture.state(throttled).await, Some(State::Unknown));
    assert_eq!(fixture.state(waiting).await, Some(State::Sending));
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_is_neither_lost_nor_repeated() {
    let fixture = Fixture::<Server>::new().await;
    let cut = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = 'paceline'";
    let mut stored = 0;
    let is_cutting = std::sync::atomic::AtomicBool::new(true);
    let message = NewMessage { order: None, expires: Wall(u64::MAX), ..fixture.message("a") };
    std::thread::scope(|scope| {
        let store = &fixture.store;
        let is_cutting = &is_cutting;
        let accepting = scope.spawn(move || {
            let mut stored = 0;
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            while is_cutting.load(std::sync::atomic::Ordering::Relaxed) {
                let answers = runtime.block_on(async {
                    join_all((0..8).map(|_| store.accept(message.clone(), at_most(u64::MAX)))).await
                });
                for error in answers.iter().filter_map(|answer| answer.as_ref().err()) {
                    assert_ne!(error.kind(), StoreErrorKind::InDoubt, "{error}");
                }
                stored += answers.iter().flatten().count();
                std::thread::sleep(std::time::Duration::from_micros(100));
            }
            stored
        });
        for _ in 0..8 {
            std::thread::sleep(std::time::Duration::from_millis(400));
            fixture.backend.sql(cut);
        }
        is_cutting.store(false, std::sync::atomic::Ordering::Relaxed);
        stored = accepting.join().unwrap();
    });
    assert!(stored > 0);
    assert_eq!(fixture.backend.sql("SELECT count(*) FROM paceline.messages"), stored.to_string());
}

//! Accepting messages: idempotency keys, and the bounds on an account's backlog.

use futures_util::future::join_all;
use paceline_core::time::Span;
use paceline_queue::message::*;
use paceline_queue::store::{Accepted, Capacity, IdempotencyState};

use crate::Backend;
use crate::fixture::{Fixture, at_most, lane};

pub async fn an_idempotency_key_makes_one_message(fixture: Fixture<impl Backend>) {
    let expires = fixture.after(10);
    let message = fixture.message("a");
    let keyed = |request| NewMessage {
        idempotency: Some(Idempotency { key: [1; 32], request: [request; 32], expires }),
        ..message.clone()
    };
    let (first, twin) = tokio::join!(fixture.add(keyed(1)), fixture.store.accept(keyed(1), at_most(9)));
    assert_eq!(twin.unwrap(), Accepted::Repeated(first));
    let fixture = fixture.restart().await;
    let when_full = fixture.store.accept(keyed(1), at_most(0)).await;
    assert_eq!(when_full.unwrap(), Accepted::Repeated(first));
    assert_eq!(fixture.store.accept(keyed(2), at_most(9)).await.unwrap(), Accepted::KeyReused);
    fixture.advance(10);
    fixture.store.sweep(Span::secs(10)).await.unwrap();
    assert_ne!(fixture.add(keyed(2)).await, first);
}

pub async fn a_live_key_keeps_its_first_outcome(fixture: Fixture<impl Backend>) {
    let keys = [1, 2, 3].map(|key| Idempotency { key: [key; 32], request: [0; 32], expires: fixture.after(10) });
    for key in keys {
        assert_eq!(fixture.store.begin_idempotent(key, false).await.unwrap(), None);
        assert_eq!(fixture.store.begin_idempotent(key, true).await.unwrap(), None);
        assert_eq!(fixture.store.begin_idempotent(key, true).await.unwrap(), Some(IdempotencyState::InProgress));
    }
    fixture.store.finish_idempotent(keys[0].key, Some(b"answer".into())).await.unwrap();
    fixture.store.finish_idempotent(keys[1].key, None).await.unwrap();
    let fixture = fixture.restart().await;
    let other_request = Idempotency { request: [9; 32], ..keys[0] };
    let expected = [
        Some(IdempotencyState::Answered(b"answer".into())),
        None,
        Some(IdempotencyState::Unknown),
        Some(IdempotencyState::KeyReused),
    ];
    for (key, expected) in keys.into_iter().chain([other_request]).zip(expected) {
        assert_eq!(fixture.store.begin_idempotent(key, false).await.unwrap(), expected, "{key:?}");
    }
}

pub async fn an_account_has_a_cap_of_its_own(fixture: Fixture<impl Backend>) {
    let first = fixture.add_to("a").await;
    fixture.add_to("b").await;
    let fixture = fixture.restart().await;
    let is_full = async |account| {
        fixture.store.accept(NewMessage { lane: lane(account), ..fixture.message("c") }, at_most(2)).await.unwrap()
            == Accepted::Full
    };
    assert!(is_full("acme").await);
    assert!(!is_full("globex").await);
    fixture.attempt(first, State::Sent).await;
    assert!(!is_full("acme").await);
    assert!(is_full("acme").await);
}

pub async fn an_account_has_a_bound_in_bytes(fixture: Fixture<impl Backend>) {
    async fn fits(fixture: &Fixture<impl Backend>, account: &str, bytes: usize) -> bool {
        let payload = Payload { sealed: b"sealed".into(), body: vec![b'x'; bytes].into() };
        let message = NewMessage { lane: lane(account), payload, order: None, ..fixture.message("a") };
        let capacity = Capacity { bytes: 25_000, ..Capacity::UNLIMITED };
        fixture.store.accept(message, capacity).await.unwrap() != Accepted::Full
    }
    let together = join_all([10_000, 10_000, 10_000, 1_000].map(|bytes| fits(&fixture, "acme", bytes))).await;
    assert_eq!(together, [true, true, false, true]);
    let fixture = fixture.restart().await;
    assert!(!fits(&fixture, "acme", 5_000).await);
    assert!(fits(&fixture, "globex", 5_000).await);

    let first = fixture.attempt(fixture.front().await[0], State::Failed).await;
    fixture.store.change(first, Change::Retry(fixture.after(100))).await.unwrap();
    assert!(!fits(&fixture, "acme", 5_000).await, "a retried message counts again");
    fixture.attempt(first, State::Sent).await;
    assert!(fits(&fixture, "acme", 13_000).await);
    assert!(!fits(&fixture, "acme", 1_000).await);
}

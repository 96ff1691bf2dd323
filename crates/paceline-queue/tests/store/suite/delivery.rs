//! A message's way through its states: order, waits, parking, expiry and crashes.

use futures_util::future::join_all;
use paceline_core::claim::QuotaId;
use paceline_core::time::{Span, Wall};
use paceline_queue::message::*;
use paceline_queue::store::Filter;

use crate::Backend;
use crate::fixture::{Fixture, lane};

pub async fn a_message_goes_once_and_then_loses_its_headers(fixture: Fixture<impl Backend>) {
    let seq = fixture.add_to("a").await;
    let store = &fixture.store;
    assert_eq!(store.notifier().notified().await.into_values().collect::<Vec<_>>(), [(lane("acme"), 5)]);
    assert_eq!(store.begin(seq).await.unwrap().unwrap().payload, fixture.message("a").payload);
    assert!(!fixture.begin(seq).await);
    assert!(fixture.front().await.is_empty());
    fixture.settle(seq, State::Sent).await;
    fixture.settle(seq, State::Waiting).await;
    let message = store.get(vec![seq]).await.unwrap().remove(0);
    assert_eq!(message.state, State::Sent);
    assert_eq!(message.attempts, 1);
    assert_eq!(message.receipt.provider_id, Some(format!("up{seq}")));
    assert_eq!(store.sealed_headers(vec![seq]).await.unwrap(), vec![]);
    assert_eq!(store.backlogs().await.unwrap(), vec![]);
}

pub async fn a_crash_makes_the_sending_unknown_and_keeps_the_rest(fixture: Fixture<impl Backend>) {
    let first = fixture.add_to("a").await;
    let second = fixture.add_to("a").await;
    assert!(fixture.begin(first).await);

    let last = fixture.add_to("b").await;
    let fixture = fixture.restart().await;
    assert_eq!(fixture.store.notifier().notified().await.len(), 1);
    assert_eq!(fixture.state(first).await, Some(State::Unknown));
    assert_eq!(fixture.front().await, vec![second, last]);
    assert_eq!(fixture.store.counts().await.unwrap().by_state, [2, 0, 0, 0, 0, 0, 1]);
    assert!(fixture.add_to("c").await > last);
}

pub async fn a_withdrawal_takes_only_what_waits(fixture: Fixture<impl Backend>) {
    let failed = fixture.attempt(fixture.add_to("a").await, State::Failed).await;
    let sending = fixture.add_to("a").await;
    let behind = fixture.add_to("a").await;
    let last = fixture.add_to("a").await;
    let kept = fixture.add_to("b").await;
    assert!(fixture.begin(sending).await);
    let seqs = vec![last, 7, sending, behind, failed, last];
    let previous_states = fixture.store.change_all(seqs, Change::Withdraw).await.unwrap();
    let waiting = Some(State::Waiting);
    let cancelled = Some(State::Cancelled);
    assert_eq!(previous_states, [waiting, None, Some(State::Sending), waiting, Some(State::Failed), cancelled]);
    fixture.settle(sending, State::Sent).await;
    assert_eq!(fixture.state(failed).await, Some(State::Failed));
    assert_eq!(fixture.state(behind).await, cancelled);
    assert_eq!(fixture.front().await, [kept]);
}

pub async fn one_recipient_goes_in_order_and_an_urgent_message_hurries_those_before_it(fixture: Fixture<impl Backend>) {
    let b = fixture.add_to("b").await;
    let a1 = fixture.add_to("a").await;
    let a2 = fixture.add_to("a").await;
    let a3 = fixture.add_to("a").await;
    assert_eq!(fixture.front().await, [b, a1]);
    let urgent = fixture.add(NewMessage { urgency: 0, ..fixture.message("a") }).await;
    assert_eq!(fixture.front().await, [a1, b]);
    fixture.attempt(a1, State::Waiting).await;
    fixture.store.change(a2, Change::Cancel).await.unwrap();
    assert!(fixture.begin(a1).await);
    assert_eq!(fixture.front().await, [b]);
    fixture.settle(a1, State::Unknown).await;
    assert!(fixture.begin(a3).await);
    fixture.store.change(a1, Change::Retry(fixture.after(100))).await.unwrap();
    assert_eq!(fixture.front().await, [b], "a retried message waits for the one on its way");
    fixture.settle(a3, State::Failed).await;
    fixture.store.change(a3, Change::Retry(fixture.after(100))).await.unwrap();
    fixture.attempt(a1, State::Sent).await;
    fixture.attempt(a3, State::Failed).await;
    fixture.store.change(a3, Change::Retry(fixture.after(100))).await.unwrap();
    assert!(!fixture.begin(urgent).await, "a retried message goes before a later one that still waits");
    fixture.attempt(a3, State::Sent).await;
    assert_eq!(fixture.front().await, [urgent, b]);
}

pub async fn a_wait_is_a_time_that_outlasts_a_restart(fixture: Fixture<impl Backend>) {
    let seq = fixture.add_to("a").await;
    let until = fixture.after(50);
    let throttles = vec![StoredThrottle { quota: QuotaId(u32::MAX), key: "key".into(), until }];
    assert!(fixture.begin(seq).await);
    let settlement = Settlement {
        state: State::Waiting,
        not_before: until,
        receipt: Receipt::default(),
        throttles: throttles.clone(),
    };
    fixture.store.settle(seq, settlement).await.unwrap();
    fixture.advance(49);
    let fixture = fixture.restart().await;
    let front = fixture.store.front(lane("acme").id(), 9).await.unwrap();
    assert_eq!(front.ready.len(), 0);
    assert_eq!(front.next_due, Some(until));
    assert_eq!(fixture.store.throttles().await.unwrap(), throttles);
    fixture.advance(1);
    assert_eq!(fixture.front().await, vec![seq]);
    assert_eq!(fixture.store.throttles().await.unwrap(), vec![]);
}

pub async fn messages_expire_and_only_the_unknown_are_kept_for_ever(fixture: Fixture<impl Backend>) {
    let sent = fixture.attempt(fixture.add_to("a").await, State::Sent).await;
    let unknown = fixture.attempt(fixture.add_to("b").await, State::Unknown).await;
    let late = fixture.add_to("c").await;
    let forgotten = fixture.add_to("d").await;
    let sending = fixture.add_to("e").await;
    assert!(fixture.begin(sending).await);
    fixture.advance(100);
    assert!(!fixture.begin(late).await);
    let states = async || {
        while fixture.store.sweep(Span::secs(150)).await.unwrap() {}
        let mut states = Vec::new();
        for seq in [sent, unknown, late, forgotten, sending] {
            states.push(fixture.state(seq).await.map_or("gone", State::name));
        }
        states
    };
    assert_eq!(states().await, ["sent", "unknown", "expired", "expired", "sending"]);
    fixture.advance(51);
    assert_eq!(states().await, ["gone", "unknown", "expired", "expired", "sending"]);
    fixture.advance(1_000_000);
    assert_eq!(states().await, ["gone", "unknown", "gone", "gone", "sending"]);
    assert_eq!(fixture.store.counts().await.unwrap().by_state, [0, 1, 0, 0, 0, 0, 1]);
}

pub async fn any_text_is_kept_as_it_is(fixture: Fixture<impl Backend>) {
    let text = "a\0'b\"; --\u{1f600}";
    let names = Lane { sender: text.into(), ..lane("acme") };
    let seq =
        fixture.add(NewMessage { lane: names.clone(), external_id: Some(text.into()), ..fixture.message("a") }).await;
    let receipt = Receipt { provider_id: Some(text.into()), note: Some(text.into()), reply: Some((200, text.into())) };
    assert!(fixture.begin(seq).await);
    let settlement =
        Settlement { state: State::Sent, not_before: Wall(0), receipt: receipt.clone(), throttles: Vec::new() };
    fixture.store.settle(seq, settlement).await.unwrap();
    let lanes = Selection { account: None, sender: Some(text.into()) };
    let found =
        fixture.store.list(Filter { lanes, external_id: Some(text.into()), limit: 9, ..Filter::default() }).await;
    let found = found.unwrap().remove(0);
    assert_eq!(found.lane, names);
    assert_eq!(found.receipt, receipt);
}

pub async fn parked_messages_stay_out_of_the_front_until_they_are_put_back(fixture: Fixture<impl Backend>) {
    let recipients: Vec<String> = (0..700).map(|number| number.to_string()).collect();
    let mut parked = join_all(recipients.iter().map(|to| fixture.add_to(to))).await;
    parked.sort_unstable();
    let behind = fixture.add_to("0").await;
    let free = fixture.add_to("free").await;
    fixture.store.park(parked.clone()).await.unwrap();
    let fixture = fixture.restart().await;
    assert_eq!(fixture.front().await, [free]);
    assert!(fixture.store.front(lane("acme").id(), 9).await.unwrap().has_parked);
    let shown = fixture.store.get(vec![parked[0], free]).await.unwrap();
    assert!(shown[0].is_parked);
    assert!(!shown[1].is_parked);

    fixture.store.defer(parked[5], Wall(0)).await.unwrap();
    fixture.store.change(parked.remove(0), Change::Cancel).await.unwrap();
    assert_eq!(fixture.front().await, [parked[4], behind, free]);
    while fixture.store.unpark(lane("acme").id()).await.unwrap() {}
    assert_eq!(fixture.front().await, [parked, vec![behind, free]].concat());
    assert!(!fixture.store.front(lane("acme").id(), 9_999).await.unwrap().has_parked);
}

pub async fn a_wait_and_a_pause_can_be_shortened(fixture: Fixture<impl Backend>) {
    let seq = fixture.add_to("a").await;
    let throttle = |until| StoredThrottle { quota: QuotaId(1), key: "key".into(), until };
    let far = fixture.after(90);
    let near = fixture.after(10);
    assert!(fixture.begin(seq).await);
    let settlement = Settlement {
        state: State::Waiting,
        not_before: far,
        receipt: Receipt::default(),
        throttles: vec![throttle(far)],
    };
    fixture.store.settle(seq, settlement).await.unwrap();
    for until in [near, far] {
        fixture.store.shorten_waits(vec![lane("acme").id()], until).await.unwrap();
        fixture.store.shorten_throttles(vec![throttle(until)]).await.unwrap();
    }
    let fixture = fixture.restart().await;
    assert_eq!(fixture.store.front(lane("acme").id(), 9).await.unwrap().next_due, Some(near));
    assert_eq!(fixture.store.throttles().await.unwrap(), [throttle(near)]);
}

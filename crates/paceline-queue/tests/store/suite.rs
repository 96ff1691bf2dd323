use std::collections::BTreeMap;
use std::mem::replace;
use std::sync::Arc;

use futures_util::future::join_all;
use paceline_core::claim::QuotaId;
use paceline_core::time::{Span, Wall};
use paceline_queue::message::*;
use paceline_queue::reconcile::Event;
use paceline_queue::store::{Accepted, Capacity, Filter, IdempotencyState, Rekey};

use crate::Backend;
use crate::fixture::{Fixture, at_most, lane};

pub async fn a_message_goes_once_and_then_loses_its_headers(fixture: Fixture<impl Backend>) {
    let (seq, store) = (fixture.add_to("a").await, &fixture.store);
    assert_eq!(store.notifier().notified().await.into_values().collect::<Vec<_>>(), [(lane("acme"), 5)]);
    assert_eq!(store.begin(seq).await.unwrap().unwrap().payload, fixture.message("a").payload);
    assert_eq!((fixture.begin(seq).await, fixture.front().await), (false, vec![]));
    fixture.settle(seq, State::Sent).await;
    fixture.settle(seq, State::Waiting).await;
    let message = store.get(vec![seq]).await.unwrap().remove(0);
    assert_eq!(
        (message.state, message.attempts, message.receipt.provider_id),
        (State::Sent, 1, Some(format!("up{seq}")))
    );
    assert_eq!((store.sealed_headers(vec![seq]).await.unwrap(), store.backlogs().await.unwrap()), (vec![], vec![]));
}

pub async fn a_crash_makes_the_sending_unknown_and_keeps_the_rest(fixture: Fixture<impl Backend>) {
    let (first, second) = (fixture.add_to("a").await, fixture.add_to("a").await);
    assert!(fixture.begin(first).await);
    assert!(fixture.store.swap_setting("paused", None, Some("all".into())).await.unwrap());
    assert!(
        !fixture.store.swap_setting("paused", None, Some("none".into())).await.unwrap(),
        "another operator came first"
    );
    let last = fixture.add_to("b").await;
    let fixture = fixture.restart().await;
    assert_eq!(fixture.store.notifier().notified().await.len(), 1);
    assert_eq!((fixture.state(first).await, fixture.front().await), (Some(State::Unknown), vec![second, last]));
    assert_eq!(fixture.store.counts().await.unwrap().by_state, [2, 0, 0, 0, 0, 0, 1]);
    assert_eq!(fixture.store.settings(&["paused", "absent"]).await.unwrap(), [("paused".into(), "all".into())].into());
    assert!(fixture.add_to("c").await > last);
}

pub async fn a_withdrawal_takes_only_what_waits(fixture: Fixture<impl Backend>) {
    let failed = fixture.attempt(fixture.add_to("a").await, State::Failed).await;
    let (sending, behind, last, kept) =
        (fixture.add_to("a").await, fixture.add_to("a").await, fixture.add_to("a").await, fixture.add_to("b").await);
    assert!(fixture.begin(sending).await);
    let were = fixture.store.change_all(vec![last, 7, sending, behind, failed, last], Change::Withdraw).await.unwrap();
    let [waiting, cancelled] = [State::Waiting, State::Cancelled].map(Some);
    assert_eq!(were, [waiting, None, Some(State::Sending), waiting, Some(State::Failed), cancelled]);
    fixture.settle(sending, State::Sent).await;
    assert_eq!((fixture.state(failed).await, fixture.state(behind).await), (Some(State::Failed), cancelled));
    assert_eq!(fixture.front().await, [kept]);
}

pub async fn one_recipient_goes_in_order_and_an_urgent_message_hurries_those_before_it(fixture: Fixture<impl Backend>) {
    let (b, a1, a2, a3) =
        (fixture.add_to("b").await, fixture.add_to("a").await, fixture.add_to("a").await, fixture.add_to("a").await);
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
    assert!(!fixture.begin(urgent).await, "and goes before one that still waits");
    fixture.attempt(a3, State::Sent).await;
    assert_eq!(fixture.front().await, [urgent, b]);
}

pub async fn a_wait_is_a_time_that_outlasts_a_restart(fixture: Fixture<impl Backend>) {
    let (seq, until) = (fixture.add_to("a").await, fixture.after(50));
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
    assert_eq!(
        (front.ready.len(), front.next_due, fixture.store.throttles().await.unwrap()),
        (0, Some(until), throttles)
    );
    fixture.advance(1);
    assert_eq!((fixture.front().await, fixture.store.throttles().await.unwrap()), (vec![seq], vec![]));
}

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
        assert_eq!(
            [
                fixture.store.begin_idempotent(key, false).await.unwrap(),
                fixture.store.begin_idempotent(key, true).await.unwrap()
            ],
            [None, None]
        );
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
        assert_eq!(fixture.store.begin_idempotent(key, false).await.unwrap(), expected);
    }
}

pub async fn an_account_has_a_cap_of_its_own(fixture: Fixture<impl Backend>) {
    let (first, _) = (fixture.add_to("a").await, fixture.add_to("b").await);
    let fixture = fixture.restart().await;
    let is_full = async |account| {
        fixture.store.accept(NewMessage { lane: lane(account), ..fixture.message("c") }, at_most(2)).await.unwrap()
            == Accepted::Full
    };
    assert_eq!([is_full("acme").await, is_full("globex").await], [true, false]);
    fixture.attempt(first, State::Sent).await;
    assert_eq!([is_full("acme").await, is_full("acme").await], [false, true]);
}

pub async fn messages_expire_and_only_the_unknown_are_kept_for_ever(fixture: Fixture<impl Backend>) {
    let (sent, unknown) = (
        fixture.attempt(fixture.add_to("a").await, State::Sent).await,
        fixture.attempt(fixture.add_to("b").await, State::Unknown).await,
    );
    let (late, forgotten, sending) = (fixture.add_to("c").await, fixture.add_to("d").await, fixture.add_to("e").await);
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

pub async fn a_webhook_settles_only_what_it_proves(fixture: Fixture<impl Backend>) {
    let event = |to: &str, id: &str| Event {
        endpoint: "/whatsapp/messages".into(),
        provider_id: id.into(),
        external_id: "order-1".into(),
        sender: Some("+15550100001".into()),
        recipients: vec![to.into()],
    };
    let unknown = async |to| fixture.attempt(fixture.add_to(to).await, State::Unknown).await;
    let (lone, twin, _, after_sent) = (unknown("a").await, unknown("b").await, unknown("b").await, unknown("c").await);
    let sent = fixture.attempt(fixture.add_to("c").await, State::Sent).await;
    let renamed = NewMessage { external_id: Some("order-3".into()), ..fixture.message("e") };
    let renamed = fixture.attempt(fixture.add(renamed).await, State::Sent).await;
    for proves_nothing in [
        event("a", &format!("up{renamed}")),
        event("b", "x"),
        event("c", &format!("up{sent}")),
        Event { sender: Some("+15550100002".into()), ..event("a", "x") },
        Event { external_id: "order-2".into(), ..event("a", "x") },
        Event { endpoint: "/sms".into(), sender: None, ..event("a", "x") },
    ] {
        fixture.store.apply_webhook(proves_nothing).await.unwrap();
    }
    assert_eq!(
        [fixture.state(lone).await, fixture.state(twin).await, fixture.state(after_sent).await],
        [Some(State::Unknown); 3]
    );

    fixture.store.apply_webhook(event("a", "x")).await.unwrap();
    let next = unknown("a").await;
    fixture.store.apply_webhook(event("a", "x")).await.unwrap();
    assert_eq!([fixture.state(lone).await, fixture.state(next).await], [Some(State::Sent), Some(State::Unknown)]);

    let early = fixture.add_to("d").await;
    assert!(fixture.begin(early).await);
    fixture.store.apply_webhook(event("d", "y")).await.unwrap();
    assert_eq!(
        fixture.restart().await.state(early).await,
        Some(State::Sent),
        "an event may come before the answer is given up on"
    );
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
    assert_eq!((found.lane, found.receipt), (names, receipt));
}

pub async fn whatever_happens_the_states_add_up_and_can_be_listed(mut fixture: Fixture<impl Backend>) {
    let (mut random, mut model) = (fastrand::Rng::with_seed(1), BTreeMap::<Seq, (State, u8)>::new());
    while model.len() < 1_000 {
        let some = random.choice(model.keys().rev().take(40).copied().collect::<Vec<_>>());
        match (random.u8(..100), some) {
            (0, _) => {
                fixture = fixture.restart().await;
                model
                    .values_mut()
                    .filter(|(state, _)| *state == State::Sending)
                    .for_each(|(state, _)| *state = State::Unknown);
            }
            (1..25, _) if let Some(&seq) = fixture.front().await.last() => {
                let (_, to) = model[&seq];
                assert!(fixture.begin(seq).await && !model.values().any(|other| *other == (State::Sending, to)));
                model.insert(seq, (State::Sending, to));
            }
            (25..55, _)
                if let Some((&seq, (state, _))) = model.iter_mut().find(|(_, (state, _))| *state == State::Sending) =>
            {
                *state = random.choice([State::Sent, State::Failed, State::Unknown, State::Waiting]).unwrap();
                fixture.settle(seq, *state).await;
            }
            (55..65, Some(seq)) => {
                let change = random
                    .choice([Change::Cancel, Change::Retry(fixture.after(100)), Change::Resolve(State::Sent, None)])
                    .unwrap();
                let (state, _) = model.get_mut(&seq).unwrap();
                assert_eq!(fixture.store.change(seq, change.clone()).await.unwrap(), Some(*state));
                *state = change.target_state(*state).unwrap_or(*state);
            }
            _ => {
                let to = random.u8(..30);
                model.insert(fixture.add_to(&to.to_string()).await, (State::Waiting, to));
            }
        }
    }

    let counts = fixture.store.counts().await.unwrap().by_state;
    for state in State::ALL.map(Some).into_iter().chain([None]) {
        let mut listed: Vec<Seq> = Vec::new();
        let lanes = Selection { account: Some("acme".into()), sender: None };
        let page = async |before| {
            fixture
                .store
                .list(Filter { state, lanes: lanes.clone(), before, limit: 97, ..Filter::default() })
                .await
                .unwrap()
        };
        while let messages @ [_, ..] = &page(listed.last().copied()).await[..] {
            listed.extend(messages.iter().map(|message| message.seq));
        }
        let expected = model.iter().rev().filter(|(_, (own, _))| state.is_none_or(|state| state == *own));
        assert!(listed.iter().eq(expected.map(|(seq, _)| seq)), "{state:?}");
        assert_eq!(listed.len() as u64, state.map_or(1_000, |state| counts[state as usize]));
    }
    let lanes = Selection { account: None, sender: Some("+15550100002".into()) };
    assert!(fixture.store.list(Filter { lanes, limit: 9, ..Filter::default() }).await.unwrap().is_empty());
}

/// A store may take short cuts under load that single calls never see.
pub async fn a_flood_keeps_its_order_through_crashes(mut fixture: Fixture<impl Backend>) {
    let (mut random, accounts) = (fastrand::Rng::with_seed(2), ["a", "b", "c", "d", "e"]);
    let (mut waiting, mut sent) = (BTreeMap::<Seq, (&str, u8)>::new(), Vec::new());
    for round in 0..120 {
        let new: Vec<_> =
            (0..if round % 6 == 0 { 300 } else { 0 }).map(|_| (accounts[random.usize(..5)], random.u8(..))).collect();
        let message = |&(account, to): &(&str, u8)| {
            let external_id = Some(format!("{round}/{account}"));
            fixture.add(NewMessage { lane: lane(account), external_id, ..fixture.message(&to.to_string()) })
        };
        let seqs = join_all(new.iter().map(message)).await;
        waiting.extend(seqs.iter().copied().zip(new.iter().copied()));
        if random.u8(..8) == 0 {
            fixture = fixture.restart().await;
        }

        let (account, limit) = (accounts[random.usize(..5)], random.usize(1..60));
        let external_id = Some(format!("{round}/{account}"));
        let found = fixture.store.list(Filter { external_id, limit: 999, ..Filter::default() }).await.unwrap();
        assert_eq!(found.len(), new.iter().filter(|(own, _)| *own == account).count());
        if let Some(seq) = random.choice(waiting.keys().copied().collect::<Vec<_>>()) {
            assert_eq!(fixture.store.change(seq, Change::Cancel).await.unwrap(), Some(State::Waiting));
            waiting.remove(&seq);
        }
        for _ in 0..2 {
            let mut seen = [false; 256];
            let firsts =
                waiting.iter().filter(|(_, (own, to))| *own == account && !replace(&mut seen[*to as usize], true));
            let expected: Vec<Seq> = firsts.map(|(seq, _)| *seq).take(limit).collect();
            let front = fixture.store.front(lane(account).id(), limit).await.unwrap().ready;
            assert_eq!(front.iter().map(|ready| ready.seq).collect::<Vec<_>>(), expected, "round {round}");
            let begun = join_all(expected.iter().map(|&seq| fixture.store.begin(seq))).await;
            assert!(begun.into_iter().all(|begun| begun.unwrap().is_some()));
            join_all(expected.iter().map(|&seq| fixture.settle(seq, State::Sent))).await;
            expected.iter().for_each(|seq| sent.extend(waiting.remove_entry(seq)));
        }
    }
    let fixture = fixture.restart().await;
    let in_line: u64 = fixture.store.backlogs().await.unwrap().iter().map(|backlog| backlog.messages).sum();
    assert_eq!(fixture.store.counts().await.unwrap().by_state[..3], [waiting.len() as u64, 0, sent.len() as u64]);
    assert_eq!(in_line, waiting.len() as u64);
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

pub async fn parked_messages_stay_out_of_the_front_until_they_are_put_back(fixture: Fixture<impl Backend>) {
    let recipients: Vec<String> = (0..700).map(|number| number.to_string()).collect();
    let mut parked = join_all(recipients.iter().map(|to| fixture.add_to(to))).await;
    parked.sort_unstable();
    let (behind, free) = (fixture.add_to("0").await, fixture.add_to("free").await);
    fixture.store.park(parked.clone()).await.unwrap();
    let fixture = fixture.restart().await;
    assert_eq!(fixture.front().await, [free]);
    assert!(fixture.store.front(lane("acme").id(), 9).await.unwrap().has_parked);
    let shown = fixture.store.get(vec![parked[0], free]).await.unwrap();
    assert_eq!([shown[0].is_parked, shown[1].is_parked], [true, false]);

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
    let (far, near) = (fixture.after(90), fixture.after(10));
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

/// Returns how many messages one pass has moved, and how many it has left.
async fn rekey(fixture: &Fixture<impl Backend>, from: &str, to: &str) -> (u64, u64) {
    let reseal = Arc::new(|sealed: &[u8]| (sealed == b"sealed").then(|| b"sealed anew".to_vec()));
    let rekey = Rekey { from: from.into(), to: to.into(), reseal };
    let (mut moved, mut left) = (0, 0);
    for state in [State::Waiting, State::Failed, State::Expired, State::Unknown] {
        let mut next = Some(0);
        while let Some(after) = next {
            let batch = fixture.store.rekey(rekey.clone(), state, after).await.unwrap();
            (moved, left, next) = (moved + batch.moved, left + batch.left, batch.next);
        }
    }
    (moved, left)
}

pub async fn a_rekey_moves_what_can_still_be_sent_and_keeps_its_order(fixture: Fixture<impl Backend>) {
    async fn front_of_successor(fixture: &Fixture<impl Backend>) -> Vec<Seq> {
        fixture.store.front(lane("heir").id(), 9_999).await.unwrap().ready.iter().map(|ready| ready.seq).collect()
    }
    let failed = fixture.attempt(fixture.add_to("f").await, State::Failed).await;
    fixture.attempt(fixture.add_to("s").await, State::Sent).await;
    let (sending, behind) = (fixture.add_to("b").await, fixture.add_to("b").await);
    let mut in_order = join_all((0..600).map(|_| fixture.add_to("a"))).await;
    in_order.sort_unstable();
    in_order.push(fixture.add(NewMessage { lane: lane("heir"), ..fixture.message("a") }).await);
    let bystander = fixture.add(NewMessage { lane: lane("globex"), ..fixture.message("a") }).await;
    assert!(fixture.begin(sending).await);

    assert_eq!(rekey(&fixture, "acme", "heir").await, (601, 2));
    fixture.settle(sending, State::Waiting).await;
    assert_eq!(rekey(&fixture, "acme", "heir").await, (2, 0));
    let fixture = fixture.restart().await;
    let mut backlogs = Vec::from_iter(
        fixture.store.backlogs().await.unwrap().into_iter().map(|each| (each.lane.account, each.messages)),
    );
    backlogs.sort();
    assert_eq!(backlogs, [("globex".into(), 1), ("heir".into(), 603)]);
    assert_eq!(fixture.store.counts().await.unwrap().by_state, [604, 0, 1, 1, 0, 0, 0]);
    let mut sealed = fixture.store.sealed_headers(vec![failed, behind, bystander]).await.unwrap();
    sealed.sort();
    assert_eq!(
        sealed,
        [(failed, b"sealed anew".into()), (behind, b"sealed anew".into()), (bystander, b"sealed".into())]
    );
    for seq in in_order {
        assert_eq!(front_of_successor(&fixture).await, [sending, seq]);
        assert_eq!(fixture.store.begin(seq).await.unwrap().unwrap().lane, lane("heir").id());
        fixture.settle(seq, State::Sent).await;
    }
    fixture.store.change(failed, Change::Retry(fixture.after(100))).await.unwrap();
    assert_eq!(front_of_successor(&fixture).await, [failed, sending]);
}

pub async fn a_rekey_within_an_account_changes_only_the_headers(fixture: Fixture<impl Backend>) {
    let (first, second, third) = (fixture.add_to("a").await, fixture.add_to("a").await, fixture.add_to("a").await);
    fixture.store.park(vec![first]).await.unwrap();
    assert_eq!([rekey(&fixture, "acme", "acme").await, rekey(&fixture, "acme", "acme").await], [(3, 0), (0, 0)]);
    for seq in [first, second, third] {
        assert_eq!(fixture.front().await, [seq]);
        assert_eq!(fixture.store.begin(seq).await.unwrap().unwrap().payload.sealed, b"sealed anew");
        fixture.settle(seq, State::Sent).await;
    }
}

pub async fn a_senders_business_outlasts_a_restart(fixture: Fixture<impl Backend>) {
    fixture.store.set_business(1, "old".into()).await.unwrap();
    fixture.store.set_business(2, "other".into()).await.unwrap();
    fixture.advance(10);
    fixture.store.set_business(1, "new".into()).await.unwrap();
    let fixture = fixture.restart().await;
    assert_eq!(fixture.store.businesses(fixture.after(0)).await.unwrap(), [(1, "new".into())]);
    assert_eq!(fixture.store.businesses(Wall(0)).await.unwrap().len(), 2);
}

//! Long runs of random operations and crashes, checked against a model in memory.

use std::collections::BTreeMap;
use std::mem::replace;

use futures_util::future::join_all;
use paceline_queue::message::*;
use paceline_queue::store::Filter;

use crate::Backend;
use crate::fixture::{Fixture, lane};

pub async fn whatever_happens_the_states_add_up_and_can_be_listed(mut fixture: Fixture<impl Backend>) {
    let mut random = fastrand::Rng::with_seed(1);
    // The model holds each message's expected state and its recipient.
    let mut model = BTreeMap::<Seq, (State, u8)>::new();
    while model.len() < 1_000 {
        let recent = random.choice(model.keys().rev().take(40).copied().collect::<Vec<_>>());
        match (random.u8(..100), recent) {
            (0, _) => {
                fixture = fixture.restart().await;
                for (state, _) in model.values_mut() {
                    if *state == State::Sending {
                        *state = State::Unknown;
                    }
                }
            }
            (1..25, _) if let Some(&seq) = fixture.front().await.last() => {
                let (_, to) = model[&seq];
                assert!(fixture.begin(seq).await);
                assert!(!model.values().any(|other| *other == (State::Sending, to)));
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
        assert_eq!(listed.len() as u64, state.map_or(1_000, |state| counts[state as usize]), "{state:?}");
    }
    let lanes = Selection { account: None, sender: Some("+15550100002".into()) };
    assert!(fixture.store.list(Filter { lanes, limit: 9, ..Filter::default() }).await.unwrap().is_empty());
}

/// A store may take short cuts under load that single calls never see.
pub async fn a_flood_keeps_its_order_through_crashes(mut fixture: Fixture<impl Backend>) {
    let mut random = fastrand::Rng::with_seed(2);
    let accounts = ["a", "b", "c", "d", "e"];
    // Each waiting message's account and recipient.
    let mut waiting = BTreeMap::<Seq, (&str, u8)>::new();
    let mut sent = Vec::new();
    for round in 0..120 {
        let new_count = if round % 6 == 0 { 300 } else { 0 };
        let new: Vec<_> = (0..new_count).map(|_| (accounts[random.usize(..5)], random.u8(..))).collect();
        let message = |&(account, to): &(&str, u8)| {
            let external_id = Some(format!("{round}/{account}"));
            fixture.add(NewMessage { lane: lane(account), external_id, ..fixture.message(&to.to_string()) })
        };
        let seqs = join_all(new.iter().map(message)).await;
        waiting.extend(seqs.iter().copied().zip(new.iter().copied()));
        if random.u8(..8) == 0 {
            fixture = fixture.restart().await;
        }

        let account = accounts[random.usize(..5)];
        let limit = random.usize(1..60);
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
            for seq in &expected {
                sent.extend(waiting.remove_entry(seq));
            }
        }
    }
    let fixture = fixture.restart().await;
    let backlog: u64 = fixture.store.backlogs().await.unwrap().iter().map(|backlog| backlog.messages).sum();
    assert_eq!(fixture.store.counts().await.unwrap().by_state[..3], [waiting.len() as u64, 0, sent.len() as u64]);
    assert_eq!(backlog, waiting.len() as u64);
}

//! Giving messages a new credential.

use std::sync::Arc;

use futures_util::future::join_all;
use paceline_queue::message::*;
use paceline_queue::store::Rekey;

use crate::Backend;
use crate::fixture::{Fixture, lane};

#[derive(Debug, Default, PartialEq)]
struct Totals {
    moved: u64,
    left: u64,
}

/// Makes one pass over every state in which a message may yet be sent.
async fn rekey(fixture: &Fixture<impl Backend>, from: &str, to: &str) -> Totals {
    let reseal = Arc::new(|sealed: &[u8]| (sealed == b"sealed").then(|| b"sealed anew".to_vec()));
    let rekey = Rekey { from: from.into(), to: to.into(), reseal };
    let mut totals = Totals::default();
    for state in [State::Waiting, State::Failed, State::Expired, State::Unknown] {
        let mut next = Some(0);
        while let Some(after) = next {
            let batch = fixture.store.rekey(rekey.clone(), state, after).await.unwrap();
            totals.moved += batch.moved;
            totals.left += batch.left;
            next = batch.next;
        }
    }
    totals
}

pub async fn a_rekey_moves_what_can_still_be_sent_and_keeps_its_order(fixture: Fixture<impl Backend>) {
    async fn front_of_successor(fixture: &Fixture<impl Backend>) -> Vec<Seq> {
        fixture.store.front(lane("successor").id(), 9_999).await.unwrap().ready.iter().map(|ready| ready.seq).collect()
    }
    let failed = fixture.attempt(fixture.add_to("f").await, State::Failed).await;
    fixture.attempt(fixture.add_to("s").await, State::Sent).await;
    let sending = fixture.add_to("b").await;
    let behind = fixture.add_to("b").await;
    let mut in_order = join_all((0..600).map(|_| fixture.add_to("a"))).await;
    in_order.sort_unstable();
    in_order.push(fixture.add(NewMessage { lane: lane("successor"), ..fixture.message("a") }).await);
    let bystander = fixture.add(NewMessage { lane: lane("globex"), ..fixture.message("a") }).await;
    assert!(fixture.begin(sending).await);

    assert_eq!(rekey(&fixture, "acme", "successor").await, Totals { moved: 601, left: 2 });
    fixture.settle(sending, State::Waiting).await;
    assert_eq!(rekey(&fixture, "acme", "successor").await, Totals { moved: 2, left: 0 });
    let fixture = fixture.restart().await;
    let mut backlogs = Vec::from_iter(
        fixture.store.backlogs().await.unwrap().into_iter().map(|each| (each.lane.account, each.messages)),
    );
    backlogs.sort();
    assert_eq!(backlogs, [("globex".into(), 1), ("successor".into(), 603)]);
    assert_eq!(fixture.store.counts().await.unwrap().by_state, [604, 0, 1, 1, 0, 0, 0]);
    let mut sealed = fixture.store.sealed_headers(vec![failed, behind, bystander]).await.unwrap();
    sealed.sort();
    assert_eq!(
        sealed,
        [(failed, b"sealed anew".into()), (behind, b"sealed anew".into()), (bystander, b"sealed".into())]
    );
    for seq in in_order {
        assert_eq!(front_of_successor(&fixture).await, [sending, seq]);
        assert_eq!(fixture.store.begin(seq).await.unwrap().unwrap().lane, lane("successor").id());
        fixture.settle(seq, State::Sent).await;
    }
    fixture.store.change(failed, Change::Retry(fixture.after(100))).await.unwrap();
    assert_eq!(front_of_successor(&fixture).await, [failed, sending]);
}

pub async fn a_rekey_within_an_account_changes_only_the_headers(fixture: Fixture<impl Backend>) {
    let first = fixture.add_to("a").await;
    let second = fixture.add_to("a").await;
    let third = fixture.add_to("a").await;
    fixture.store.park(vec![first]).await.unwrap();
    assert_eq!(rekey(&fixture, "acme", "acme").await, Totals { moved: 3, left: 0 });
    assert_eq!(rekey(&fixture, "acme", "acme").await, Totals { moved: 0, left: 0 });
    for seq in [first, second, third] {
        assert_eq!(fixture.front().await, [seq]);
        assert_eq!(fixture.store.begin(seq).await.unwrap().unwrap().payload.sealed, b"sealed anew");
        fixture.settle(seq, State::Sent).await;
    }
}

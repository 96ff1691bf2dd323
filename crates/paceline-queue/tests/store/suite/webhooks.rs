//! Settling unknown messages from the provider's webhooks.

use paceline_queue::message::*;
use paceline_queue::reconcile::Event;

use crate::Backend;
use crate::fixture::Fixture;

fn event(recipient: &str, provider_id: &str) -> Event {
    Event {
        endpoint: "/whatsapp/messages".into(),
        provider_id: provider_id.into(),
        external_id: "order-1".into(),
        sender: Some("+15550100001".into()),
        recipients: vec![recipient.into()],
    }
}

pub async fn a_webhook_settles_only_what_it_proves(fixture: Fixture<impl Backend>) {
    let unknown = async |to| fixture.attempt(fixture.add_to(to).await, State::Unknown).await;
    let lone = unknown("a").await;
    let twin = unknown("b").await;
    unknown("b").await;
    let after_sent = unknown("c").await;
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
    assert_eq!(fixture.state(lone).await, Some(State::Unknown));
    assert_eq!(fixture.state(twin).await, Some(State::Unknown));
    assert_eq!(fixture.state(after_sent).await, Some(State::Unknown));

    fixture.store.apply_webhook(event("a", "x")).await.unwrap();
    let next = unknown("a").await;
    fixture.store.apply_webhook(event("a", "x")).await.unwrap();
    assert_eq!(fixture.state(lone).await, Some(State::Sent));
    assert_eq!(fixture.state(next).await, Some(State::Unknown));
}

pub async fn a_webhook_that_comes_during_an_attempt_settles_it_after_a_crash(fixture: Fixture<impl Backend>) {
    let early = fixture.add_to("d").await;
    assert!(fixture.begin(early).await);
    fixture.store.apply_webhook(event("d", "y")).await.unwrap();
    assert_eq!(
        fixture.restart().await.state(early).await,
        Some(State::Sent),
        "an event may come before the answer is given up on"
    );
}

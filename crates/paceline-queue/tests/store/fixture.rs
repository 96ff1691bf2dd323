//! A store on a manual clock, with shorthands for what the tests do to it.

use std::time::{Duration, UNIX_EPOCH};

use paceline_core::time::{Span, Wall};
use paceline_engine::Clock;
use paceline_queue::message::*;
use paceline_queue::store::{Accepted, Capacity, QueueStore};

use crate::Backend;

pub struct Fixture<P> {
    pub store: Box<dyn QueueStore>,
    pub backend: P,
    pub clock: Clock,
}

/// The lane of the tests' one sender in `account`.
pub fn lane(account: &str) -> Lane {
    Lane { account: account.into(), route: "POST /v2/whatsapp/messages".into(), sender: "+15550100001".into() }
}

pub fn at_most(messages: u64) -> Capacity {
    Capacity { messages, ..Capacity::UNLIMITED }
}

impl<P: Backend> Fixture<P> {
    pub async fn new() -> Self {
        let backend = P::new();
        let clock = Clock::manual(UNIX_EPOCH + Duration::from_secs(1_800_000_000));
        Self { store: backend.open(&clock).await, backend, clock }
    }

    /// Drops the store without closing it, as a crash would, and opens it again.
    pub async fn restart(self) -> Self {
        drop(self.store);
        Self { store: self.backend.open(&self.clock).await, ..self }
    }

    /// The time `seconds` from now.
    pub fn after(&self, seconds: u64) -> Wall {
        self.clock.now().wall + Span::secs(seconds)
    }

    pub fn advance(&self, seconds: u64) {
        self.clock.advance(Duration::from_secs(seconds));
    }

    /// A message of the account `acme`, ordered by its recipient, that expires in 100 seconds.
    pub fn message(&self, to: &str) -> NewMessage {
        NewMessage {
            lane: lane("acme"),
            routing: Routing {
                method: "POST".into(),
                path: "/v2/whatsapp/messages".into(),
                keys: vec![("recipient".into(), to.into())],
                had_limits: Some(true),
                costs: Vec::new(),
            },
            urgency: 5,
            order: Some(to.into()),
            external_id: Some("order-1".into()),
            payload: Payload {
                sealed: b"sealed".into(),
                body: format!(r#"{{"from":"1 555 010 0001","to":"{to}"}}"#).into(),
            },
            expires: self.after(100),
            idempotency: None,
        }
    }

    pub async fn add(&self, message: NewMessage) -> Seq {
        let Accepted::Stored(seq) = self.store.accept(message, Capacity::UNLIMITED).await.unwrap() else {
            panic!("not stored")
        };
        seq
    }

    pub async fn add_to(&self, recipient: &str) -> Seq {
        self.add(self.message(recipient)).await
    }

    /// The numbers at the front of the lane of `acme`.
    pub async fn front(&self) -> Vec<Seq> {
        self.store.front(lane("acme").id(), 10_000).await.unwrap().ready.iter().map(|ready| ready.seq).collect()
    }

    /// Ends an attempt. A message that is sent gets the provider's id `up{seq}`.
    pub async fn settle(&self, seq: Seq, state: State) {
        let receipt = Receipt { provider_id: (state == State::Sent).then(|| format!("up{seq}")), ..Receipt::default() };
        self.store
            .settle(seq, Settlement { state, not_before: Wall(0), receipt, throttles: Vec::new() })
            .await
            .unwrap();
    }

    /// Reads the front, as the drain would, and begins an attempt. Returns whether the store allowed the attempt.
    pub async fn begin(&self, seq: Seq) -> bool {
        self.front().await;
        self.store.begin(seq).await.unwrap().is_some()
    }

    /// Makes a whole attempt that ends in `state`. Returns `seq`.
    pub async fn attempt(&self, seq: Seq, state: State) -> Seq {
        assert!(self.begin(seq).await);
        self.settle(seq, state).await;
        seq
    }

    pub async fn state(&self, seq: Seq) -> Option<State> {
        self.store.get(vec![seq]).await.unwrap().pop().map(|message| message.state)
    }
}

//! Compares the rate at which the PostgreSQL queue accepts messages with a baseline that commits one `INSERT` for each
//! message. Both have 64 callers and 500-byte messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use paceline_core::time::Span;
use paceline_engine::Clock;
use paceline_queue::message::{Lane, NewMessage, Payload, Routing};
use paceline_queue::store::postgres::Postgres;
use paceline_queue::store::{Accepted, Capacity, MessageStore};
use tokio::task::JoinSet;
use tokio_postgres::NoTls;

use crate::queue::{self, Throughput};
use crate::{median_of, table_head};

const RUN_TIME: Duration = Duration::from_secs(3);
const CALLERS: usize = 64;

/// The baseline's two table definitions: with all of the queue's indexes, and with only a primary key.
const TABLES: [&str; 2] =
    ["(LIKE paceline.messages INCLUDING ALL)", "(LIKE paceline.messages INCLUDING DEFAULTS, PRIMARY KEY (seq))"];
const INSERT: &str = "
    INSERT INTO baseline (seq, lane, updated, expires, ord, namesake, urgency, held, account, route, sender, external_id, routing, sealed, body)
    VALUES (nextval('numbers'), $1, 0, currval('numbers'), $2, $2, 5, false, 'acme', 'POST /v2/whatsapp/messages', $3, $4, $5, $6, $7)";

fn message(senders: u32) -> NewMessage {
    let sender = format!("+1555{:07}", fastrand::u32(..senders));
    let to = format!("+1556{:07}", fastrand::u32(..9_999_999));
    let keys = vec![("sender".into(), sender.as_str().into()), ("recipient".into(), to.as_str().into())];
    NewMessage {
        lane: Lane { account: "acme".into(), route: "POST /v2/whatsapp/messages".into(), sender: sender.into() },
        routing: Routing {
            method: "POST".into(),
            path: "/v2/whatsapp/messages".into(),
            keys,
            had_limits: Some(true),
            costs: Vec::new(),
        },
        urgency: 5,
        order: Some(to.as_str().into()),
        external_id: Some(to),
        payload: Payload { sealed: vec![7; 200], body: vec![b'x'; 500].into() },
        expires: Clock::default().now().wall + Span::secs(86_400),
        idempotency: None,
    }
}

pub fn run() -> Result<()> {
    table_head(&[
        "Senders",
        "Accepts a second",
        "`INSERT`s, same indexes",
        "Ratio",
        "`INSERT`s, primary key only",
        "Ratio",
    ]);
    for senders in [10, 1_000] {
        let rounds = (0..3).map(|_| round(senders)).collect::<Result<Vec<_>>>()?;
        let ours = median_of(&rounds, |rates| rates[0]);
        let same = median_of(&rounds, |rates| rates[1]);
        let bare = median_of(&rounds, |rates| rates[2]);
        println!("| {senders} | {ours:.0} | {same:.0} | {:.1} | {bare:.0} | {:.1} |", ours / same, ours / bare);
    }
    let Throughput { accepts, deliveries } = queue::on_shared_stores()?;
    println!(
        "\nThrough one gateway, with 1,000 senders: {accepts:.0} accepts and {deliveries:.0} deliveries a second."
    );
    Ok(())
}

/// Returns the queue's rate, followed by the baseline's rate for each of [`TABLES`].
#[tokio::main(flavor = "current_thread")]
async fn round(senders: u32) -> Result<Vec<f64>> {
    let server = paceline_test_support::Postgres::start(&[], &[]);
    let url = server.url.parse().map_err(anyhow::Error::msg)?;
    let folder = tempfile::tempdir()?;
    let store =
        Arc::new(Postgres::open(url, None, ("bench", b""), folder.path().join("mark"), Clock::default()).await?);
    let accept = move |store: Arc<Postgres>| async move {
        ensure!(matches!(store.accept(message(senders), Capacity::UNLIMITED).await?, Accepted::Stored(..)));
        Ok(())
    };
    let mut rates = vec![rate(vec![store; CALLERS], accept).await?];

    for table in TABLES {
        server.sql(&format!("DROP TABLE IF EXISTS baseline; CREATE TABLE baseline {table}; CREATE SEQUENCE IF NOT EXISTS numbers; CHECKPOINT"));
        let mut clients = Vec::new();
        for _ in 0..CALLERS {
            let (client, connection) = tokio_postgres::connect(&server.url, NoTls).await?;
            tokio::spawn(connection);
            clients.push(Arc::new((client.prepare(INSERT).await?, client)));
        }
        let insert = move |caller: Arc<(tokio_postgres::Statement, tokio_postgres::Client)>| async move {
            let NewMessage { lane, routing, external_id, payload, .. } = message(senders);
            let id = lane.id();
            let sender = lane.sender.as_bytes();
            let external_id = external_id.map(String::into_bytes);
            let ord = fastrand::i64(..);
            let path = routing.path.as_bytes();
            let body = &payload.body[..];
            let (statement, client) = &*caller;
            client.execute(statement, &[&id, &ord, &sender, &external_id, &path, &payload.sealed, &body]).await?;
            Ok(())
        };
        rates.push(rate(clients, insert).await?);
    }
    Ok(rates)
}

/// Returns the total calls a second, with each caller making one call after another.
async fn rate<C, F>(callers: Vec<C>, call: impl Fn(C) -> F + Copy + Send + 'static) -> Result<f64>
where
    C: Clone + Send + 'static,
    F: Future<Output = Result<()>> + Send,
{
    let began = Instant::now();
    let repeat = |caller: C| async move {
        let mut calls = 0.0;
        while began.elapsed() < RUN_TIME {
            call(caller.clone()).await?;
            calls += 1.0;
        }
        anyhow::Ok(calls)
    };
    let calls = callers.into_iter().map(repeat).collect::<JoinSet<_>>().join_all().await;
    Ok(calls.into_iter().sum::<Result<f64>>()? / began.elapsed().as_secs_f64())
}

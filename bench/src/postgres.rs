//! The shared queue's accepts beside one committed `INSERT` for each message: 64 callers and 500-byte messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use paceline::Clock;
use paceline_core::time::Span;
use paceline_queue::message::{Lane, NewMessage, Payload, Routing};
use paceline_queue::store::postgres::Postgres;
use paceline_queue::store::{Accepted, Capacity, MessageStore};
use tokio::task::JoinSet;
use tokio_postgres::NoTls;

use crate::{median, queue, table_head};

const RUN_TIME: Duration = Duration::from_secs(3);
const CALLERS: usize = 64;

/// Each baseline's table.
const TABLES: [&str; 2] =
    ["(LIKE paceline.messages INCLUDING ALL)", "(LIKE paceline.messages INCLUDING DEFAULTS, PRIMARY KEY (seq))"];
const INSERT: &str = "
    INSERT INTO baseline (seq, lane, updated, expires, ord, namesake, urgency, held, account, route, sender, external_id, routing, sealed, body)
    VALUES (nextval('numbers'), $1, 0, currval('numbers'), $2, $2, 5, false, 'acme', 'POST /v2/whatsapp/messages', $3, $4, $5, $6, $7)";

fn message(senders: u32) -> NewMessage {
    let (sender, to) =
        (format!("+1555{:07}", fastrand::u32(..senders)), format!("+1556{:07}", fastrand::u32(..9_999_999)));
    let keys = vec![("sender".into(), sender.as_str().into()), ("recipient".into(), to.as_str().into())];
    NewMessage {
        lane: Lane { account: "acme".into(), route: "POST /v2/whatsapp/messages".into(), sender: sender.into() },
        routing: Routing { method: "POST".into(), path: "/v2/whatsapp/messages".into(), keys, had_limits: Some(true) },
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
        let [ours, same, bare] = [0, 1, 2].map(|who| median(rounds.iter().map(|round| round[who]).collect()));
        println!("| {senders} | {ours:.0} | {same:.0} | {:.1} | {bare:.0} | {:.1} |", ours / same, ours / bare);
    }
    let [accepts, deliveries] = queue::on_shared_stores()?;
    println!(
        "\nThrough one gateway, with 1,000 senders: {accepts:.0} accepts and {deliveries:.0} deliveries a second."
    );
    Ok(())
}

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
            let (id, sender, name) = (lane.id(), lane.sender.as_bytes(), external_id.map(String::into_bytes));
            let (ord, path, body) = (fastrand::i64(..), routing.path.as_bytes(), &payload.body[..]);
            caller.1.execute(&caller.0, &[&id, &ord, &sender, &name, &path, &payload.sealed, &body]).await?;
            Ok(())
        };
        rates.push(rate(clients, insert).await?);
    }
    Ok(rates)
}

/// Calls a second, with each caller making one after another.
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

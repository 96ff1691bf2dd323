//! One suite of scenarios, through every adapter of the engine.

mod fronts;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use fronts::{Adapter, Front};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use crate::harness::*;

/// A hundred units in a window that no test outlasts.
const HUNDRED: &str = "upstream = { max_wait = '2s', max_attempts = 2 }\ncounters.timeout = '30s'\n\
                       routes.'/*'.enforce = ['units']\n\
                       [quotas.units]\nper = []\nlimits = [{ rate = '100/366 days', algorithm = 'fixed_window' }]\n\
                       cost = { json = '/units' }\n";
const SETTLED: &str = "settle = { json = '/usage/total' }\n";

struct Scene {
    upstream: Upstream,
    front: Front,
}

impl Scene {
    async fn new(adapter: Adapter, quota_fields: &str) -> Self {
        let upstream = Upstream::start().await;
        let front = Front::start(adapter, &format!("{HUNDRED}{quota_fields}"), &upstream.url).await;
        Self { upstream, front }
    }

    /// Makes a call, and returns how often it reached the upstream.
    async fn attempts(&self, units: u32, answers: impl IntoIterator<Item = Answer>) -> usize {
        let before = self.upstream.posts().len();
        self.upstream.answers(answers);
        self.front.call(units).await;
        self.upstream.posts().len() - before
    }

    async fn assert_left(&self, units: u32) {
        assert_eq!(self.attempts(units + 1, []).await, 0, "more than {units} units are left");
        assert_eq!(self.attempts(units, []).await, 1, "fewer than {units} units are left");
    }
}

fn usage(total: u32) -> Answer {
    Answer::json(200, &json!({ "usage": { "total": total } }))
}

async fn a_reservation_stands_if_the_answer_has_no_usage(adapter: Adapter) {
    let scene = Scene::new(adapter, SETTLED).await;
    scene.attempts(60, []).await;
    scene.assert_left(40).await;
}

async fn a_reservation_is_settled_at_the_true_cost(adapter: Adapter) {
    let scene = Scene::new(adapter, SETTLED).await;
    scene.attempts(60, [usage(7)]).await;
    scene.attempts(1, [usage(30)]).await;
    scene.assert_left(63).await;
}

async fn an_unknown_outcome_is_charged_and_not_sent_again(adapter: Adapter) {
    let scene = Scene::new(adapter, SETTLED).await;
    assert_eq!(scene.attempts(60, [Answer::hang_up()]).await, 1);
    scene.assert_left(40).await;
}

async fn a_request_that_never_left_costs_nothing(adapter: Adapter) {
    let address = format!("127.0.0.1:{}", free_port());
    let front = Front::start(adapter, HUNDRED, &format!("http://{address}")).await;
    front.call(60).await;
    let upstream = Upstream::on(TcpListener::bind(&address).await.unwrap(), None);
    assert_eq!(Scene { upstream, front }.attempts(100, []).await, 1);
}

async fn a_throttle_is_retried(adapter: Adapter) {
    assert_eq!(Scene::new(adapter, "").await.attempts(0, [Answer::status(429)]).await, 2);
}

async fn a_throttle_under_200_is_retried(adapter: Adapter) {
    let scene = Scene::new(adapter, "throttled_by = { status = 200, json = '/ok', values = [false] }").await;
    assert_eq!(scene.attempts(0, [Answer::json(200, &json!({ "ok": false }))]).await, 2);
}

async fn usage_is_read_from_a_stream_and_from_a_long_or_compressed_answer(adapter: Adapter) {
    let scene = Scene::new(adapter, SETTLED).await;
    let stream = "data: {\"usage\":{\"total\":50}}\n\ndata: {\"usage\":{\"total\":1}}\n\ndata: [DONE]\n\n";
    scene.attempts(60, [Answer::bytes("text/event-stream", stream)]).await;

    let long = |total| format!(r#"{{"data":[{}0],"usage":{{"total":{total}}}}}"#, "0.25,".repeat(500_000));
    scene.attempts(60, [Answer::bytes("application/json", long(2))]).await;

    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(long(4).as_bytes()).unwrap();
    scene
        .attempts(60, [Answer::bytes("application/json", gzip.finish().unwrap()).header("content-encoding", "gzip")])
        .await;
    scene.assert_left(100 - 1 - 2 - 4).await;
}

async fn only_the_answers_that_match_are_counted(adapter: Adapter) {
    let scene = Scene::new(adapter, "count = [{ status = 422 }, { json = '/failed' }]").await;
    scene.attempts(1, [Answer::status(422)]).await;
    scene.attempts(2, [Answer::json(200, &json!({ "failed": true }))]).await;
    scene.attempts(4, [Answer::ok()]).await;
    scene.attempts(8, [Answer::status(400)]).await;
    scene.assert_left(100 - 1 - 2).await;
}

async fn a_request_is_in_flight_until_the_last_byte_of_its_answer(adapter: Adapter) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let policy = "upstream.max_wait = '500ms'\nroutes.'/*'.enforce = ['units']\nquotas.units = { per = [], limits = [{ in_flight = 1 }] }";
    let front = Front::start(adapter, policy, &format!("http://{}", listener.local_addr().unwrap())).await;
    let begin_answer = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        read_until(&mut stream, "}").await;
        stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{").await.unwrap();
        stream
    };
    let (first, mut stream) = tokio::join!(front.open(KEY, 1), begin_answer);
    assert_eq!(front.open(KEY, 1).await.unwrap().status(), 429);

    stream.write_all(b"}").await.unwrap();
    first.unwrap().bytes().await.unwrap();
    Upstream::on(listener, None);
    assert_eq!(front.open(KEY, 1).await.unwrap().status(), 200);
}

async fn a_cost_that_can_never_fit_gets_413_and_no_time_to_come_back(adapter: Adapter) {
    let response = Scene::new(adapter, "").await.front.open(KEY, 101).await.unwrap();
    assert_eq!(response.status(), 413);
    assert_eq!(response.headers().get("retry-after"), None);
}

async fn an_estimate_above_the_limit_is_left_to_the_provider(adapter: Adapter) {
    let scene = Scene::new(adapter, SETTLED).await;
    assert_eq!(scene.attempts(5_000, [usage(10)]).await, 1);
    scene.assert_left(90).await;
}

async fn the_owners_service_says_whose_a_key_is(adapter: Adapter) {
    let service = Upstream::start().await;
    service.script(|seen| match seen.header("x-api-key") {
        "one" | "two" => Answer::json(200, &json!({ "account": "acme" })),
        "broken" => Answer::status(500),
        _ => Answer::status(401),
    });
    let policy = HUNDRED.replace("per = []", "per = ['account']");
    let policy = format!("auth = {{ header = 'X-API-Key', lookup = '{}/who' }}\n{policy}", service.url);
    let front = Front::start(adapter, &policy, &Upstream::start().await.url).await;
    for (key, status) in [("one", 200), ("two", 429), ("junk", 401), ("broken", 503)] {
        assert_eq!(front.open(key, 60).await.unwrap().status(), status, "{key}");
    }
}

/// Makes a test of each scenario for each adapter that it concerns, such as `a_throttle_is_retried::Drain`.
macro_rules! suite {
    ($($scenario:ident: $($adapter:ident)*;)*) => {$(
        #[allow(non_snake_case, reason = "a test is named after its adapter")]
        mod $scenario {
            $(#[tokio::test]
            async fn $adapter() {
                super::$scenario(super::Adapter::$adapter).await;
            })*
        }
    )*};
}

// A tower service is always reached, an owner does not retry, and a `Pacer` reads no answer.
suite! {
    a_reservation_stands_if_the_answer_has_no_usage: Serve ServeOnRedis Tower Pace PaceOnRedis Reqwest Drain Pacer;
    a_reservation_is_settled_at_the_true_cost: Serve ServeOnRedis Tower Pace PaceOnRedis Reqwest Drain Pacer;
    an_unknown_outcome_is_charged_and_not_sent_again: Serve ServeOnRedis Tower Pace PaceOnRedis Reqwest Drain Pacer;
    a_request_that_never_left_costs_nothing: Serve ServeOnRedis Pace PaceOnRedis Reqwest Drain Pacer;
    a_throttle_is_retried: Pace PaceOnRedis Reqwest Drain Pacer;
    a_throttle_under_200_is_retried: Pace PaceOnRedis Reqwest Drain;
    usage_is_read_from_a_stream_and_from_a_long_or_compressed_answer: Serve ServeOnRedis Tower Pace PaceOnRedis Reqwest Drain;
    only_the_answers_that_match_are_counted: Serve ServeOnRedis Tower Pace PaceOnRedis Reqwest Drain;
    a_request_is_in_flight_until_the_last_byte_of_its_answer: Serve ServeOnRedis Tower Pace PaceOnRedis Reqwest;
    a_cost_that_can_never_fit_gets_413_and_no_time_to_come_back: Serve ServeOnRedis Tower;
    an_estimate_above_the_limit_is_left_to_the_provider: Pace PaceOnRedis Reqwest Drain;
    the_owners_service_says_whose_a_key_is: Serve ServeOnRedis Tower;
}

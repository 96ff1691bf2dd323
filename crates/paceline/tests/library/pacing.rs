//! These tests run the pacer and the reqwest middleware on real timers, so they assert order and counts, never
//! durations.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use http::StatusCode;
use paceline::reqwest::Pace;
use paceline::{Call, Limit, Outcome, Pacer, Tried};
use reqwest_middleware::ClientWithMiddleware;
use tokio::net::TcpListener;

#[tokio::test]
async fn clones_share_one_queue_in_order_of_urgency_and_a_dropped_waiter_leaves_it() {
    let pacer = Pacer::builder().limit(Limit::in_flight(1)).build().unwrap();
    let first = pacer.turn("key").await.unwrap();
    let order = Mutex::new(String::new());
    assert!(tokio::time::timeout(Duration::from_millis(10), pacer.turn("key")).await.is_err());
    let wait = async |name, urgency| {
        let _turn = pacer.clone().turn(Call::new("key").urgency(urgency)).await.unwrap();
        order.lock().unwrap().push(name);
    };
    tokio::join!(biased; wait('b', 3), wait('c', 3), wait('a', 0), async { drop(first) });
    assert_eq!(*order.lock().unwrap(), "abc");
}

#[tokio::test]
async fn only_an_idempotent_call_is_retried_after_an_unknown_outcome() {
    let pacer = Pacer::builder().max_attempts(2).build().unwrap();
    for (call, expected) in [(Call::new("key"), 1), (Call::new("key").idempotent(), 2)] {
        let attempts = AtomicUsize::new(0);
        let attempt = || async { Tried::Unknown(attempts.fetch_add(1, SeqCst) + 1) };
        assert_eq!(pacer.run(call, attempt).await.unwrap(), expected, "{call:?}");
    }
}

fn client() -> ClientWithMiddleware {
    let pace = Pace::new(Pacer::builder().max_attempts(2).build().unwrap(), |request| request.url().path().into());
    pace.client(reqwest::Client::builder().no_proxy()).unwrap()
}

#[tokio::test]
async fn the_middleware_retries_only_what_is_safe_and_keeps_the_response_whole() {
    struct Case {
        method: &'static str,
        status: u16,
        attempts: usize,
        outcome: Option<&'static str>,
    }

    let calls = Arc::new(AtomicUsize::new(0));
    // The upstream answers with the status that the path names.
    let app = Router::new().fallback({
        let calls = calls.clone();
        async move |uri: http::Uri| {
            calls.fetch_add(1, SeqCst);
            (uri.path()[1..].parse::<StatusCode>().unwrap(), [("location", "/200")], "x".repeat(100_000))
        }
    });
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());

    let client = client();
    for Case { method, status, attempts, outcome } in [
        Case { method: "POST", status: 500, attempts: 1, outcome: Some("unknown") },
        Case { method: "GET", status: 500, attempts: 2, outcome: Some("unknown") },
        Case { method: "POST", status: 429, attempts: 2, outcome: Some("refused") },
        Case { method: "POST", status: 307, attempts: 1, outcome: None },
    ] {
        let url = format!("{base}/{status}");
        let response = client.request(method.parse().unwrap(), &url).body("body").send().await.unwrap();
        assert_eq!(response.status().as_u16(), status, "{method} {status}");
        assert_eq!(response.url().as_str(), url, "{method} {status}");
        assert_eq!(calls.swap(0, SeqCst), attempts, "{method} {status}");
        let outcome_header = response.headers().get("paceline-outcome").map(|value| value.to_str().unwrap());
        assert_eq!(outcome_header, outcome, "{method} {status}");
        assert_eq!(response.text().await.unwrap().len(), 100_000, "{method} {status}");
    }
}

#[tokio::test]
async fn after_an_error_the_extensions_say_what_became_of_the_request() {
    let closed = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    let client = client();
    let mut extensions = http::Extensions::new();
    let request = client.post(format!("http://{closed}/")).build().unwrap();
    assert!(client.execute_with_extensions(request, &mut extensions).await.is_err());
    assert_eq!(extensions.get(), Some(&Outcome::NotSent));
}

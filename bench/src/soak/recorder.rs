//! The soak's upstream, and what it and the callers saw.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpSocket;
use tokio::task::{JoinHandle, JoinSet};

pub const EMAILS_AN_HOUR: usize = 1_800;
/// Arrivals are timed in a busy process, so the ceiling of 80 a second is checked over this long.
const RATE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Recorder(Mutex<Observations>);

#[derive(Default)]
struct Observations {
    accepted: Vec<u64>,
    reported_not_sent: Vec<u64>,
    deliveries: HashMap<u64, u32>,
    first_sender: Vec<Instant>,
    /// The quota is an account's, so each key has its own.
    emails: HashMap<String, Vec<Instant>>,
    rotations: u32,
    is_unrouted: bool,
}

impl Recorder {
    fn observations(&self) -> MutexGuard<'_, Observations> {
        self.0.lock().expect("no panic")
    }

    /// The one key that the upstream accepts now.
    pub fn key(&self) -> String {
        format!("soak-{}", self.observations().rotations)
    }

    pub fn rotate_key(&self) {
        self.observations().rotations += 1;
    }

    /// While it is so, every request gets the 404 of an ingress that has lost its routes.
    pub fn set_unrouted(&self, is_unrouted: bool) {
        self.observations().is_unrouted = is_unrouted;
    }

    /// Aborting it closes the listener and every connection.
    pub fn serve(self: &Arc<Self>, port: u16) -> Result<JoinHandle<()>> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true).and_then(|()| socket.set_nodelay(true))?;
        socket.bind(([127, 0, 0, 1], port).into())?;
        let (listener, recorder) = (socket.listen(1_024)?, self.clone());
        Ok(tokio::spawn(async move {
            let (mut connections, service) =
                (JoinSet::new(), service_fn(move |request| recorder.clone().receive(request)));
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
                while connections.try_join_next().is_some() {}
            }
        }))
    }

    async fn receive(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<String>> {
        if self.observations().is_unrouted {
            return Ok(Response::builder().status(404).body("<h1>404 Not Found</h1>".into())?);
        }
        let key = self.key();
        if request.headers().get("x-api-key").is_none_or(|sent| *sent != key) {
            return Ok(Response::builder().status(401).body("{}".into())?);
        }
        let (head, body) = request.into_parts();
        let body: Value = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
        if let Some(id) = body["externalId"].as_str().and_then(|id| id.parse().ok()) {
            let mut observations = self.observations();
            *observations.deliveries.entry(id).or_default() += 1;
            match head.uri.path() {
                "/v2/emails" => observations.emails.entry(key).or_default().push(Instant::now()),
                path if path.contains("whatsapp") && body["from"] == "+15550000000" => {
                    observations.first_sender.push(Instant::now())
                }
                _ => {}
            }
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..20))).await;
        Ok(Response::new(r#"{"id":"theirs"}"#.into()))
    }

    pub fn record_response(&self, id: u64, response: &reqwest::Response) {
        if response.status().is_success() {
            self.observations().accepted.push(id);
        } else if response.headers().get("paceline-outcome").is_some_and(|outcome| outcome != "unknown") {
            self.observations().reported_not_sent.push(id);
        }
    }

    pub fn audit(&self, unknown: &[u64]) -> Result<()> {
        let (observations, unknown) = (self.observations(), unknown.iter().collect::<HashSet<_>>());
        let Observations { accepted, reported_not_sent, deliveries, first_sender, emails, .. } = &*observations;
        let lost = accepted.iter().filter(|id| !deliveries.contains_key(id) && !unknown.contains(id)).count();
        let repeated = deliveries.values().filter(|&&times| times > 1).count();
        let wrongly_reported = reported_not_sent.iter().filter(|id| deliveries.contains_key(id)).count();
        let most = |times: &[Instant], stretch| {
            let from = |(index, &at): (usize, &Instant)| times[index..].partition_point(|&later| later < at + stretch);
            times.iter().enumerate().map(from).max().unwrap_or(0)
        };
        let sends = most(first_sender, RATE_WINDOW);
        let emails = emails.values().map(|times| most(times, Duration::from_secs(3_600))).max().unwrap_or(0);
        println!(
            "{} accepted, {} unknown, {lost} lost, {repeated} repeated, {wrongly_reported} delivered though said not to be.\n\
             At most {sends} of 800 sends in ten seconds for one number, and {emails} of {EMAILS_AN_HOUR} emails in an hour.",
            accepted.len(),
            unknown.len(),
        );
        ensure!(lost + repeated + wrongly_reported == 0, "a promise was broken");
        ensure!(sends <= 800 && emails <= EMAILS_AN_HOUR, "a limit was overrun");
        Ok(())
    }
}

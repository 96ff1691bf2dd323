//! The soak test's mock upstream and its record of events. The record holds what the callers were told and what the
//! upstream received, so that the final audit can find lost messages, repeated messages and exceeded limits.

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
/// Arrival times jitter in a busy process, so the limit of 80 a second is checked over a window of this length.
const RATE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Recorder(Mutex<Observations>);

#[derive(Default)]
struct Observations {
    /// The ids of the messages for which the caller got a successful response.
    accepted: Vec<u64>,
    /// The ids of the messages that paceline reported as not sent.
    reported_not_sent: Vec<u64>,
    /// The number of times that the upstream received each id.
    deliveries: HashMap<u64, u32>,
    /// The arrival times of the WhatsApp messages from the busiest sender.
    first_sender: Vec<Instant>,
    /// The arrival times of emails by API key, because the email quota is for each account.
    emails: HashMap<String, Vec<Instant>>,
    rotations: u32,
    is_unrouted: bool,
}

impl Recorder {
    fn observations(&self) -> MutexGuard<'_, Observations> {
        self.0.lock().expect("no panic")
    }

    /// The only API key that the upstream currently accepts.
    pub fn key(&self) -> String {
        format!("soak-{}", self.observations().rotations)
    }

    pub fn rotate_key(&self) {
        self.observations().rotations += 1;
    }

    /// While this flag is set, every request gets a 404, as from an ingress that has lost its routes.
    pub fn set_unrouted(&self, is_unrouted: bool) {
        self.observations().is_unrouted = is_unrouted;
    }

    /// Starts the upstream. Aborting the returned task closes the listener and every connection.
    pub fn serve(self: &Arc<Self>, port: u16) -> Result<JoinHandle<()>> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.set_nodelay(true)?;
        socket.bind(([127, 0, 0, 1], port).into())?;
        let listener = socket.listen(1_024)?;
        let recorder = self.clone();
        Ok(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            let service = service_fn(move |request| recorder.clone().receive(request));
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

    /// Records what paceline told the caller about a message.
    pub fn record_response(&self, id: u64, response: &reqwest::Response) {
        if response.status().is_success() {
            self.observations().accepted.push(id);
        } else if response.headers().get("paceline-outcome").is_some_and(|outcome| outcome != "unknown") {
            self.observations().reported_not_sent.push(id);
        }
    }

    /// Fails if a message was lost, repeated or wrongly reported, or if a limit was exceeded. `unknown` lists the
    /// messages whose outcome paceline reports as unknown, which do not count as lost.
    pub fn audit(&self, unknown: &[u64]) -> Result<()> {
        let observations = self.observations();
        let unknown: HashSet<_> = unknown.iter().collect();
        let Observations { accepted, reported_not_sent, deliveries, first_sender, emails, .. } = &*observations;
        let lost = accepted.iter().filter(|id| !deliveries.contains_key(id) && !unknown.contains(id)).count();
        let repeated = deliveries.values().filter(|&&times| times > 1).count();
        let wrongly_reported = reported_not_sent.iter().filter(|id| deliveries.contains_key(id)).count();
        let sends = busiest_window(first_sender, RATE_WINDOW);
        let emails = emails.values().map(|times| busiest_window(times, Duration::from_secs(3_600))).max().unwrap_or(0);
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

/// The greatest number of the sorted `times` that fall within any window of the given length.
fn busiest_window(times: &[Instant], length: Duration) -> usize {
    let count_from = |(index, &start): (usize, &Instant)| times[index..].partition_point(|&time| time < start + length);
    times.iter().enumerate().map(count_from).max().unwrap_or(0)
}

//! Model upstreams that enforce a rate limit, and the responses that upstreams give.
//!
//! The models are the tests' oracle. They share no code with the limits under test, so a bug cannot hide by being in
//! both.

use http::HeaderMap;

/// One second, in the simulation's unit of microseconds.
pub const SECOND: u64 = 1_000_000;

/// A response from a model upstream or from a test's script.
#[derive(Clone)]
pub struct UpstreamResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: &'static str,
}

impl UpstreamResponse {
    pub fn new(status: u16, headers: &[(&'static str, &str)]) -> Self {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Self { status, headers, body: "" }
    }

    pub fn with_body(self, body: &'static str) -> Self {
        Self { body, ..self }
    }
}

/// How a model upstream counts requests.
#[derive(Clone, Copy, Debug)]
pub enum UpstreamAlgorithm {
    Bucket,
    /// A fixed window whose boundary is this many microseconds after the UTC boundary.
    Fixed(u64),
    Sliding,
    InFlight,
}

/// An upstream that admits `quantity` requests in each `period`, and answers the others with a 429.
#[derive(Clone, Debug)]
pub struct ModelUpstream {
    pub algorithm: UpstreamAlgorithm,
    pub quantity: u64,
    pub period: u64,
    /// Whether responses carry rate-limit headers.
    pub sends_headers: bool,
    /// When each admitted request arrived, in order.
    admitted: Vec<u64>,
    /// The bucket's usage, in requests multiplied by the period, so that refilling needs no rounding.
    bucket_used: u64,
    bucket_refilled_at: u64,
}

impl ModelUpstream {
    pub fn new(algorithm: UpstreamAlgorithm, quantity: u64, seconds: u64) -> Self {
        Self {
            algorithm,
            quantity,
            period: seconds * SECOND,
            sends_headers: false,
            admitted: Vec::new(),
            bucket_used: 0,
            bucket_refilled_at: 0,
        }
    }

    pub fn with_headers(self) -> Self {
        Self { sends_headers: true, ..self }
    }

    /// Answers a request that arrives at `now`. An admitted request counts as in flight for `latency`.
    pub fn respond(&mut self, now: u64, latency: u64) -> UpstreamResponse {
        let admitted_since =
            |start: u64| (self.admitted.len() - self.admitted.partition_point(|&at| at < start)) as u64;
        let (used, reset) = match self.algorithm {
            UpstreamAlgorithm::Bucket => {
                let refill = (now - self.bucket_refilled_at) * self.quantity;
                self.bucket_used = self.bucket_used.saturating_sub(refill);
                self.bucket_refilled_at = now;
                (self.bucket_used.div_ceil(self.period), (self.bucket_used + self.period) / self.quantity)
            }
            UpstreamAlgorithm::Fixed(offset) => {
                let elapsed = (now - offset) % self.period;
                (admitted_since(now - elapsed), self.period - elapsed)
            }
            UpstreamAlgorithm::Sliding => (admitted_since(now - self.period + 1), self.period),
            UpstreamAlgorithm::InFlight => (admitted_since(now - latency + 1), 0),
        };
        let admits = used < self.quantity;
        if admits {
            self.admitted.push(now);
            self.bucket_used += self.period;
        }
        let mut headers = HeaderMap::new();
        if self.sends_headers {
            headers.insert("ratelimit-limit", self.quantity.into());
            headers.insert("ratelimit-remaining", self.quantity.saturating_sub(used + 1).into());
            headers.insert("ratelimit-reset", reset.div_ceil(SECOND).into());
        }
        UpstreamResponse { status: if admits { 200 } else { 429 }, headers, body: "" }
    }
}

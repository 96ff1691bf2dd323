//! Model upstreams. They share no code with the limits under test.

use http::HeaderMap;

pub const SECOND: u64 = 1_000_000;

#[derive(Clone, Copy, Debug)]
pub enum UpstreamAlgorithm {
    Bucket,
    /// With its boundary this far past UTC's.
    Fixed(u64),
    Sliding,
    InFlight,
}

#[derive(Clone, Debug)]
pub struct ModelUpstream {
    pub algorithm: UpstreamAlgorithm,
    pub quantity: u64,
    pub period: u64,
    pub sends_headers: bool,
    admitted: Vec<u64>,
    /// In units times the period.
    bucket: (u64, u64),
}

impl ModelUpstream {
    pub fn new(algorithm: UpstreamAlgorithm, quantity: u64, seconds: u64) -> Self {
        Self {
            algorithm,
            quantity,
            period: seconds * SECOND,
            sends_headers: false,
            admitted: Vec::new(),
            bucket: (0, 0),
        }
    }

    pub fn with_headers(self) -> Self {
        Self { sends_headers: true, ..self }
    }

    pub fn take(&mut self, now: u64, latency: u64) -> (bool, HeaderMap) {
        let since = |start: u64| (self.admitted.len() - self.admitted.partition_point(|&at| at < start)) as u64;
        let (used, reset) = match self.algorithm {
            UpstreamAlgorithm::Bucket => {
                self.bucket = (self.bucket.0.saturating_sub((now - self.bucket.1) * self.quantity), now);
                (self.bucket.0.div_ceil(self.period), (self.bucket.0 + self.period) / self.quantity)
            }
            UpstreamAlgorithm::Fixed(offset) => {
                let into = (now - offset) % self.period;
                (since(now - into), self.period - into)
            }
            UpstreamAlgorithm::Sliding => (since(now - self.period + 1), self.period),
            UpstreamAlgorithm::InFlight => (since(now - latency + 1), 0),
        };
        let admits = used < self.quantity;
        if admits {
            self.admitted.push(now);
            self.bucket.0 += self.period;
        }
        let mut headers = HeaderMap::new();
        if self.sends_headers {
            headers.insert("ratelimit-limit", self.quantity.into());
            headers.insert("ratelimit-remaining", self.quantity.saturating_sub(used + 1).into());
            headers.insert("ratelimit-reset", reset.div_ceil(SECOND).into());
        }
        (admits, headers)
    }
}

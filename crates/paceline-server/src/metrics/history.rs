//! Keeps the last three minutes of traffic in a ring buffer, so that the dashboard's chart is full when it opens.

use std::collections::VecDeque;

use serde::Serialize;

use super::{RequestCounts, RequestOutcome, Totals};

/// How many samples are kept.
const SECONDS: usize = 180;

/// Requests in one second.
#[derive(Clone, Copy, Default, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sample {
    admitted: u64,
    refused: u64,
    paced: u64,
    throttled: u64,
    would_refuse: u64,
}

/// The recent traffic, with one sample for each second.
#[derive(Default)]
pub(crate) struct History {
    /// The samples, oldest first.
    pub samples: VecDeque<Sample>,
    /// The requests since the process started.
    pub total: Sample,
}

impl History {
    /// Appends a sample of the requests since the last call. Call this once a second.
    pub fn sample(&mut self, totals: &Totals) {
        let sum = |count: fn(&RequestCounts) -> u64| totals.routes.values().map(count).sum();
        let total = Sample {
            admitted: sum(|counts| {
                counts.outcomes[RequestOutcome::Admitted as usize] + counts.outcomes[RequestOutcome::Queued as usize]
            }),
            refused: sum(|counts| counts.outcomes[RequestOutcome::Refused as usize]),
            paced: sum(|counts| counts.paced),
            throttled: sum(|counts| counts.throttles),
            would_refuse: sum(|counts| counts.would_refuse),
        };
        let before = std::mem::replace(&mut self.total, total);
        if self.samples.len() >= SECONDS {
            self.samples.pop_front();
        }
        self.samples.push_back(Sample {
            admitted: total.admitted - before.admitted,
            refused: total.refused - before.refused,
            paced: total.paced - before.paced,
            throttled: total.throttled - before.throttled,
            would_refuse: total.would_refuse - before.would_refuse,
        });
    }
}

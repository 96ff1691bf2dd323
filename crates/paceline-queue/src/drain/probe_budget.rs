//! Rations probes, to bound how many messages one outage may make `unknown`.
//!
//! When the upstream answers harmless calls but fails every send, only a message can show that the upstream has
//! recovered, and each such probe may become `unknown`. The congestion window spends up to [`STEP`] of the [`BUDGET`]
//! before the outage is recognised. The rest pays for probes, at gaps that grow quickly so that the budget outlasts a
//! long outage.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::window::STEP;

/// How many messages an outage may make `unknown`, besides those that were in flight when the outage began.
pub(super) const BUDGET: usize = 25;
/// The least time since the last loss before each of the last probes from the shared part of the budget.
const LAST_GAPS: [Duration; 5] = [
    Duration::from_secs(10),
    Duration::from_secs(30),
    Duration::from_secs(60),
    Duration::from_secs(600),
    Duration::from_secs(7_200),
];
/// How many probes are reserved: one for an account that has not failed, and one for a sender that has not failed. The
/// fault may concern only the lanes that spent the rest of the budget.
const RESERVES: usize = 2;
/// The least gap before a probe from the reserves.
const RESERVE_GAP: Duration = Duration::from_secs(3);
/// The least gap while the path fails a `HEAD`. The gap is finite because some servers fail every `HEAD`.
const GAP_WHILE_HEAD_FAILS: Duration = Duration::from_secs(60);

/// How much a lane has in common with the lanes that have failed. The lowest rank makes the best probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ProbeRank {
    /// The last attempts of both the lane and its account were answered.
    HealthyAccount = 0,
    /// The lane's last attempt was answered, but its account's last attempt was not.
    HealthySender = 1,
    /// The lane's last attempt was not answered.
    FailingSender = 2,
}

/// The part of the budget that pays for a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ProbeSource {
    /// The part that any lane may use.
    Shared,
    /// The reserve with this index, which only lanes of that rank or a lower one may use.
    Reserve(usize),
    /// An operator has asked for the probe, whatever it costs.
    Operator,
}

/// What has been spent of the budget since the upstream last answered a message. The counts are stored as JSON.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ProbeBudget {
    /// How many sends, other than probes, have become `unknown`.
    lost_sends: usize,
    shared_probes: usize,
    is_reserve_spent: [bool; RESERVES],
    #[serde(skip)]
    last_loss: Option<Instant>,
    /// Whether an operator has asked for a probe that has not been made yet.
    #[serde(skip)]
    is_overridden: bool,
}

impl ProbeBudget {
    /// Records an attempt that got no answer, and that may have reached the upstream.
    pub fn note_loss(&mut self, is_probe: bool, now: Instant) {
        // A probe was already paid for in `take`.
        if !is_probe {
            self.lost_sends += 1;
        }
        self.last_loss = Some(now);
    }

    /// How many messages have become `unknown`, or are at risk as probes.
    pub fn spent(&self) -> usize {
        self.lost_sends + self.shared_probes
    }

    /// Carries on with a budget that was stored before a restart. The restart counts as an operator's request for a
    /// probe, since restarting is what an operator may do after mending the fault.
    pub fn resumed(self, now: Instant) -> Self {
        Self { last_loss: Some(now), is_overridden: true, ..self }
    }

    pub fn has_lost_nothing(&self) -> bool {
        self.last_loss.is_none()
    }

    /// Whether only the last few probes are left.
    pub fn is_scarce(&self) -> bool {
        self.shared_left() <= LAST_GAPS.len()
    }

    /// Whether a lane that has been failing may make no further probe.
    pub fn is_exhausted(&self) -> bool {
        self.shared_left() == 0
    }

    /// Allows the next probe at once, even past the budget.
    pub fn override_once(&mut self) {
        self.is_overridden = !self.has_lost_nothing();
    }

    fn shared_left(&self) -> usize {
        // Losses beyond one step of the window were already in flight when the outage began.
        (BUDGET - RESERVES).saturating_sub(self.lost_sends.min(STEP) + self.shared_probes)
    }

    /// Pays for a probe, if one is due for a lane of this rank.
    pub fn take(&mut self, rank: ProbeRank, head_fails: bool, now: Instant) -> Option<ProbeSource> {
        if std::mem::take(&mut self.is_overridden) {
            return Some(ProbeSource::Operator);
        }
        let since_loss = self.last_loss.map_or(Duration::MAX, |at| now - at);
        let left = self.shared_left();
        let is_scarce = self.is_scarce();
        if head_fails && since_loss < GAP_WHILE_HEAD_FAILS {
            return None;
        }
        let is_shared_probe_due = !is_scarce || (left > 0 && since_loss >= LAST_GAPS[LAST_GAPS.len() - left]);
        if is_shared_probe_due {
            self.shared_probes += 1;
            return Some(ProbeSource::Shared);
        }
        if since_loss < RESERVE_GAP {
            return None;
        }
        let reserve = (rank as usize..RESERVES).rev().find(|&reserve| !self.is_reserve_spent[reserve])?;
        self.is_reserve_spent[reserve] = true;
        Some(ProbeSource::Reserve(reserve))
    }

    /// Returns a probe to the budget, because the probe did not become `unknown`.
    pub fn refund(&mut self, source: ProbeSource) {
        match source {
            ProbeSource::Shared => self.shared_probes = self.shared_probes.saturating_sub(1),
            ProbeSource::Reserve(reserve) => self.is_reserve_spent[reserve] = false,
            ProbeSource::Operator => self.override_once(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds at which a lane of `rank` probes during a day's outage that began by losing `lost_sends`.
    fn probes(budget: &mut ProbeBudget, began: Instant, lost_sends: usize, rank: ProbeRank) -> Vec<u64> {
        for _ in 0..lost_sends {
            budget.note_loss(false, began);
        }
        let mut seconds = Vec::new();
        for second in 0..86_400 {
            let now = began + Duration::from_secs(second);
            if budget.take(rank, false, now).is_some() {
                budget.note_loss(true, now);
                seconds.push(second);
            }
        }
        seconds
    }

    #[test]
    fn an_outage_of_any_length_keeps_to_the_budget() {
        for lost_sends in 1..=STEP {
            let probes = probes(&mut ProbeBudget::default(), Instant::now(), lost_sends, ProbeRank::HealthyAccount);
            assert_eq!(lost_sends + probes.len(), BUDGET, "after {lost_sends} lost sends");
        }
    }

    #[test]
    fn what_was_on_its_way_does_not_use_up_the_probes() {
        let probes = probes(&mut ProbeBudget::default(), Instant::now(), 500, ProbeRank::FailingSender);
        assert_eq!(probes, [10, 40, 100, 700, 7_900]);
    }

    #[test]
    fn failing_senders_leave_a_probe_for_a_healthy_one() {
        let mut budget = ProbeBudget::default();
        let began = Instant::now();
        probes(&mut budget, began, STEP, ProbeRank::FailingSender);
        let later = began + Duration::from_secs(86_400);
        assert_eq!(budget.take(ProbeRank::HealthySender, false, later), Some(ProbeSource::Reserve(1)));
        assert_eq!(budget.take(ProbeRank::HealthySender, false, later), None);
        assert_eq!(budget.take(ProbeRank::HealthyAccount, false, later), Some(ProbeSource::Reserve(0)));
    }

    #[test]
    fn an_operator_gets_one_probe_past_the_budget() {
        let mut budget = ProbeBudget::default();
        let began = Instant::now();
        probes(&mut budget, began, STEP, ProbeRank::FailingSender);
        budget.override_once();
        let later = began + Duration::from_secs(86_400);
        assert_eq!(budget.take(ProbeRank::FailingSender, false, later), Some(ProbeSource::Operator));
        assert_eq!(budget.take(ProbeRank::FailingSender, false, later), None);
    }
}

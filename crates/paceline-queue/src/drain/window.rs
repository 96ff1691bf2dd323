//! How many messages may be at risk at the upstream, over all senders: a congestion window with additive increase.
//!
//! A message that gets no proper answer becomes `unknown`, and an upstream that hangs takes a whole time-out to show
//! it. So the drain never has more than [`STEP`] messages out beyond the number that it had out when the latest
//! answered message left. If an outage begins just after that one, it costs those and at most `STEP` more.

use std::collections::BTreeMap;

/// Under the 25 that an outage may cost, to leave some for probes.
pub(super) const STEP: usize = 18;
/// The most that the failures of a lone lane count for. Its own breaker stops it, and the other lanes need some room.
const MAX_SINGLE_LANE_FAILURES: usize = STEP - 2;

/// One message's place in the window.
#[derive(Clone, Copy, Debug)]
pub(super) struct WindowEntry {
    serial: u64,
    /// The messages in flight when it left, with itself.
    in_flight_at_entry: usize,
}

pub(super) struct CongestionWindow {
    limit: usize,
    in_flight: usize,
    last_serial: u64,
    /// The serial number of the latest message that has been answered.
    last_answered_serial: u64,
    /// The lanes of the messages that left after that one and have failed, by serial number.
    failures: BTreeMap<u64, i64>,
}

impl Default for CongestionWindow {
    fn default() -> Self {
        Self { limit: STEP, in_flight: 0, last_serial: 0, last_answered_serial: 0, failures: BTreeMap::new() }
    }
}

impl CongestionWindow {
    pub fn has_room(&self) -> bool {
        let failures =
            if self.spans_lanes() { self.failures.len() } else { self.failures.len().min(MAX_SINGLE_LANE_FAILURES) };
        self.in_flight + failures < self.limit
    }

    /// Whether it is the upstream that fails, and not one lane.
    pub fn shows_an_outage(&self) -> bool {
        self.failures.len() >= STEP && self.spans_lanes()
    }

    /// Gives up the room that is not in use. It says nothing about an upstream that has not been tried for a while.
    pub fn shrink_to_use(&mut self) {
        self.limit = self.limit.min(self.in_flight + STEP);
    }

    pub fn enter(&mut self) -> WindowEntry {
        self.in_flight += 1;
        self.last_serial += 1;
        WindowEntry { serial: self.last_serial, in_flight_at_entry: self.in_flight }
    }

    /// The message is no longer in flight, whether it was sent or not.
    pub fn leave(&mut self) {
        self.in_flight -= 1;
    }

    pub fn note_answer(&mut self, entry: WindowEntry) {
        if entry.serial > self.last_answered_serial {
            self.last_answered_serial = entry.serial;
            self.limit = entry.in_flight_at_entry + STEP;
            self.failures.retain(|&serial, _| serial > entry.serial);
        }
    }

    pub fn note_failure(&mut self, entry: WindowEntry, lane: i64) {
        // Beyond a full window, further failures tell nothing new.
        if entry.serial > self.last_answered_serial && (self.failures.len() < self.limit || !self.spans_lanes()) {
            if self.failures.len() >= self.limit {
                self.failures.pop_first();
            }
            self.failures.insert(entry.serial, lane);
        }
    }

    fn spans_lanes(&self) -> bool {
        let mut lanes = self.failures.values();
        lanes.next().is_some_and(|first| lanes.any(|lane| lane != first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Many lanes with endless messages, and an upstream whose latency is from 1 to 2 times `latency`. From `outage` on,
    /// it answers nothing that it is sent. Returns what was in flight then, and what was sent from then on.
    fn simulate(seed: u64, latency: u64, outage: u64, hangs: bool) -> (usize, usize) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut window = CongestionWindow::default();
        let mut flights: Vec<(u64, WindowEntry, bool)> = Vec::new();
        let (mut most_before, mut lost) = (0, 0);
        for now in 0..outage + 10 * latency {
            for (_, entry, is_answered) in flights.extract_if(.., |(ends, ..)| *ends <= now) {
                window.leave();
                if is_answered { window.note_answer(entry) } else { window.note_failure(entry, random.i64(..)) }
            }
            while window.has_room() && !window.shows_an_outage() {
                let is_answered = now < outage;
                let takes = if hangs && !is_answered { u64::MAX / 2 } else { random.u64(latency..=2 * latency) };
                flights.push((now + takes, window.enter(), is_answered));
                lost += usize::from(!is_answered);
            }
            if now < outage {
                most_before = most_before.max(flights.len());
            }
        }
        (most_before, lost)
    }

    #[test]
    fn an_outage_costs_what_was_in_flight_and_one_step_more() {
        for seed in 0..200 {
            let (in_flight, lost) = simulate(seed, 1 + seed % 20, seed * 3, seed % 2 == 0);
            assert!(lost <= in_flight + STEP, "seed {seed}: {lost} lost, with {in_flight} in flight");
        }
    }

    #[test]
    fn it_grows_by_about_a_step_in_each_round_trip_though_answers_overtake_each_other() {
        let (in_flight, _) = simulate(1, 100, 50 * 200, true);
        assert!(in_flight >= 50 * STEP, "{in_flight}");
    }
}

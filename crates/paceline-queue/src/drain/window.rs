//! A congestion window with additive increase, which bounds the messages that are at risk at the upstream over all
//! lanes.
//!
//! A message that gets no proper answer becomes `unknown`, and an upstream that hangs takes a whole timeout to show the
//! fault. So the limit is [`STEP`] more than the number of messages that were in flight when the latest answered
//! message was sent. An outage that begins just after that message costs the messages in flight, and at most `STEP`
//! more.

use std::collections::BTreeMap;

/// The additive increase. It is less than [`BUDGET`](super::probe_budget::BUDGET), to leave some of that for probes.
pub(super) const STEP: usize = 18;
/// The most room that failures take up while they all belong to one lane. That lane's own breaker stops the lane, and
/// the other lanes still need some room.
const MAX_SINGLE_LANE_FAILURES: usize = STEP - 2;

/// What the window knew when a message entered it.
#[derive(Clone, Copy, Debug)]
pub(super) struct WindowEntry {
    /// The message's position in the order of sending.
    serial: u64,
    /// How many messages were then in flight, including this message.
    in_flight_at_entry: usize,
}

pub(super) struct CongestionWindow {
    /// The most messages that may be in flight or in `failures`.
    limit: usize,
    in_flight: usize,
    last_serial: u64,
    /// The highest serial number that has been answered.
    last_answered_serial: u64,
    /// The lane of each failed message that was sent after `last_answered_serial`, by serial number.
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

    /// Whether the failures are numerous and widespread enough to blame the upstream rather than one lane.
    pub fn shows_an_outage(&self) -> bool {
        self.failures.len() >= STEP && self.spans_lanes()
    }

    /// Gives up the room that is not in use, because an old limit says nothing about the upstream's present state.
    pub fn shrink_to_use(&mut self) {
        self.limit = self.limit.min(self.in_flight + STEP);
    }

    pub fn enter(&mut self) -> WindowEntry {
        self.in_flight += 1;
        self.last_serial += 1;
        WindowEntry { serial: self.last_serial, in_flight_at_entry: self.in_flight }
    }

    /// Records that a message is no longer in flight, whether it was sent or not.
    pub fn leave(&mut self) {
        self.in_flight -= 1;
    }

    /// Records an answer, which sets a new limit and clears earlier failures. An overtaken answer changes nothing.
    pub fn note_answer(&mut self, entry: WindowEntry) {
        if entry.serial > self.last_answered_serial {
            self.last_answered_serial = entry.serial;
            self.limit = entry.in_flight_at_entry + STEP;
            self.failures.retain(|&serial, _| serial > entry.serial);
        }
    }

    /// Records that a message of `lane` got no answer. A failure that is older than the latest answer is ignored.
    pub fn note_failure(&mut self, entry: WindowEntry, lane: i64) {
        // Once failures of several lanes fill the window, further failures add no information.
        if entry.serial > self.last_answered_serial && (self.failures.len() < self.limit || !self.spans_lanes()) {
            if self.failures.len() >= self.limit {
                self.failures.pop_first();
            }
            self.failures.insert(entry.serial, lane);
        }
    }

    /// Whether the failures belong to more than one lane.
    fn spans_lanes(&self) -> bool {
        let mut lanes = self.failures.values();
        lanes.next().is_some_and(|first| lanes.any(|lane| lane != first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct InFlight {
        ends_at: u64,
        entry: WindowEntry,
        is_answered: bool,
    }

    struct Simulation {
        /// The most messages that were in flight before the outage.
        peak_in_flight: usize,
        /// How many messages were sent during the outage.
        lost: usize,
    }

    /// Simulates many lanes with endless messages, and an upstream whose latency is from 1 to 2 times `latency`. From
    /// the time `outage` on, the upstream fails every new message or, with `hangs`, never responds.
    fn simulate(seed: u64, latency: u64, outage: u64, hangs: bool) -> Simulation {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut window = CongestionWindow::default();
        let mut in_flight: Vec<InFlight> = Vec::new();
        let mut peak_in_flight = 0;
        let mut lost = 0;
        for now in 0..outage + 10 * latency {
            for ended in in_flight.extract_if(.., |message| message.ends_at <= now) {
                window.leave();
                if ended.is_answered {
                    window.note_answer(ended.entry);
                } else {
                    window.note_failure(ended.entry, random.i64(..));
                }
            }
            while window.has_room() && !window.shows_an_outage() {
                let is_answered = now < outage;
                let takes = if hangs && !is_answered { u64::MAX / 2 } else { random.u64(latency..=2 * latency) };
                in_flight.push(InFlight { ends_at: now + takes, entry: window.enter(), is_answered });
                lost += usize::from(!is_answered);
            }
            if now < outage {
                peak_in_flight = peak_in_flight.max(in_flight.len());
            }
        }
        Simulation { peak_in_flight, lost }
    }

    #[test]
    fn an_outage_costs_what_was_in_flight_and_one_step_more() {
        for seed in 0..200 {
            let Simulation { peak_in_flight, lost } = simulate(seed, 1 + seed % 20, seed * 3, seed % 2 == 0);
            assert!(lost <= peak_in_flight + STEP, "seed {seed}: {lost} lost, with {peak_in_flight} in flight");
        }
    }

    #[test]
    fn it_grows_by_about_a_step_in_each_round_trip_though_answers_overtake_each_other() {
        let peak_in_flight = simulate(1, 100, 50 * 200, true).peak_in_flight;
        assert!(peak_in_flight >= 50 * STEP, "{peak_in_flight}");
    }
}

//! A discrete-event simulation of callers, one scheduler and an upstream.
//!
//! The virtual clock jumps from one event to the next. Network jitter, late timers and lost responses all come from one
//! seeded generator, so a run depends only on its settings and its seed.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use http::{Request, StatusCode};
use paceline_core::answer::AnswerHead;
use paceline_core::claim::Claim;
use paceline_core::classify::{Account, RequestParts};
use paceline_core::judge::{Attempt, Judge};
use paceline_core::plans::Plans;
use paceline_core::policy::Policy;
use paceline_core::schedule::{Attempts, Bounds, Grant, Scheduler, Step, Ticket, TurnRefusal};
use paceline_core::time::Now;

use crate::call::Call;
use crate::upstream::{ModelUpstream, SECOND, UpstreamResponse};

/// The time at which every simulation starts, which is the top of an hour.
pub const START: u64 = 500_000 * 3_600 * SECOND;

/// Something that happens to one call.
enum Event {
    Start,
    HangUp,
    ReachUpstream,
    /// The response reaches the caller, or the caller times out if the response was lost.
    Respond(Option<UpstreamResponse>),
}

/// Chooses a response, given the number of requests that reached the upstream earlier and the call. `None` leaves the
/// response to the model.
type Script = Box<dyn FnMut(usize, &Call) -> Option<UpstreamResponse>>;

/// What the caller of one call holds while the call runs.
struct CallState {
    claim: Claim<'static>,
    attempts: Attempts,
    grant: Option<Grant>,
    ticket: Option<Ticket>,
}

/// A simulation's settings, and its results once it has [run](World::run). Calls are identified by their index in
/// `calls`.
pub struct World {
    pub policy: &'static Policy,
    /// The upstream's limit, of which each URI gets its own copy. Without a model, the upstream admits everything.
    pub model: Option<ModelUpstream>,
    pub script: Script,
    /// The round-trip time, without jitter.
    pub latency: u64,
    /// The most extra delay in each direction.
    pub jitter: u64,
    /// The most by which the scheduler's timer fires late.
    pub timer_lateness: u64,
    /// The percentage of responses that are lost.
    pub loss_percent: u8,
    /// The times during which the process is frozen.
    pub stall: Range<u64>,
    /// If set, only this many calls run at once, and the next call starts when one ends.
    pub workers: Option<usize>,
    pub random: fastrand::Rng,
    pub calls: Vec<Call>,
    /// How many 429s the upstream gave.
    pub throttles: usize,
    pub peak_in_flight: u64,
    pub scheduler: Scheduler<usize>,
    pub now: u64,
    /// The pending events and their calls, ordered by time and then by sequence number.
    events: BTreeMap<(u64, usize), (usize, Event)>,
    sequence: usize,
    states: Vec<CallState>,
    models_by_uri: HashMap<String, ModelUpstream>,
    calls_started: usize,
    requests_arrived: usize,
}

impl World {
    /// Creates a world under `policy`, to which the keys `a` and `b` are added. Both keys come from the query.
    pub fn new(policy: &str) -> Self {
        let text =
            format!("auth.header = 'key'\nkeys.a.query = 'a'\nkeys.b = {{ query = 'b', optional = true }}\n{policy}");
        let policy = Policy::parse("policy", &text, &|_| None).unwrap_or_else(|error| panic!("{error}"));
        let policy = Box::leak(Box::new(policy));
        Self {
            scheduler: Scheduler::new(Bounds::of(policy)),
            policy,
            model: None,
            script: Box::new(|_, _| None),
            latency: 5_000,
            jitter: 1_000,
            timer_lateness: 1_500,
            loss_percent: 0,
            stall: 0..0,
            workers: None,
            random: fastrand::Rng::with_seed(1),
            calls: Vec::new(),
            throttles: 0,
            peak_in_flight: 0,
            now: 0,
            events: BTreeMap::new(),
            sequence: 0,
            states: Vec::new(),
            models_by_uri: HashMap::new(),
            calls_started: 0,
            requests_arrived: 0,
        }
    }

    /// Creates a world with one quota, which applies `limits` to each value of the key `a`.
    pub fn with_limits(limits: &str) -> Self {
        Self::new(&format!("quotas.api = {{ per = ['a'], limits = [{limits}] }}\nroutes.'/*'.pace = ['api']"))
    }

    /// Makes the upstream give `responses` to the first requests that reach it.
    pub fn answering(self, responses: impl IntoIterator<Item = UpstreamResponse>) -> Self {
        let responses = Vec::from_iter(responses);
        Self { script: Box::new(move |count, _| responses.get(count).cloned()), ..self }
    }

    /// Runs `calls` until no event and no timer is left.
    pub fn run(mut self, calls: impl IntoIterator<Item = Call>) -> Self {
        self.calls = calls.into_iter().collect();
        self.states = self.calls.iter().enumerate().map(|(index, call)| self.initial_state(index, call)).collect();
        for _ in 0..self.workers.unwrap_or(self.calls.len()) {
            self.start_next();
        }

        let mut timer_deadline = None;
        let mut timer_fires_at = None;
        loop {
            // A deadline that is decades away belongs to a call that waits for ever, and is ignored.
            let deadline = self.scheduler.next_deadline().filter(|at| at.0 < 2 * START);
            if deadline != timer_deadline {
                timer_deadline = deadline;
                timer_fires_at = deadline.map(|at| at.0 - START + self.random.u64(..=self.timer_lateness));
            }
            let next_event_at = self.events.first_key_value().map(|((at, _), _)| *at);
            let Some(at) = [next_event_at, timer_fires_at].into_iter().flatten().min() else { return self };
            let handled_at = if self.stall.contains(&at) { self.stall.end } else { at };
            self.now = self.now.max(handled_at);
            if Some(at) == next_event_at {
                let (_, (call, event)) = self.events.pop_first().unwrap();
                self.handle(call, event, at);
            } else {
                self.scheduler.advance(self.clocks());
            }
            for (call, turn) in self.scheduler.answers() {
                self.on_turn(call, turn);
            }
        }
    }

    /// Classifies a call as the proxy would.
    fn initial_state(&self, index: usize, call: &Call) -> CallState {
        let (head, ()) = Request::post(&call.uri).body(()).unwrap().into_parts();
        let account = Account::new(call.account, true);
        let route = self.policy.route(&head.method, head.uri.path(), &head.headers).unwrap();
        let request_parts = RequestParts { head: &head, body: None, account: &account, peer: None };
        let request = self.policy.classify(route, request_parts).unwrap();
        CallState {
            claim: request.claim(&route.pace, &Plans::default()),
            attempts: Attempts::new(call.retry_policy, index as u64),
            grant: None,
            ticket: None,
        }
    }

    fn clocks(&self) -> Now {
        Now::at(START + self.now)
    }

    fn schedule(&mut self, at: u64, call: usize, event: Event) {
        self.sequence += 1;
        self.events.insert((at, self.sequence), (call, event));
    }

    fn one_way_delay(&mut self) -> u64 {
        self.latency / 2 + self.random.u64(..=self.jitter)
    }

    fn start_next(&mut self) {
        if let Some(call) = self.calls.get(self.calls_started) {
            self.schedule(call.at.max(self.now), self.calls_started, Event::Start);
            self.calls_started += 1;
        }
    }

    /// Handles an event that was scheduled for `due`. A stall does not freeze the upstream, so the upstream goes by
    /// `due`.
    fn handle(&mut self, call: usize, event: Event, due: u64) {
        match event {
            Event::Start => {
                if let Some(after) = self.calls[call].hangs_up_after {
                    self.schedule(self.now + after, call, Event::HangUp);
                }
                self.request_turn(call);
            }
            Event::ReachUpstream => {
                let response = self.upstream_response(call, due);
                let delay = self.one_way_delay();
                self.schedule(due + delay, call, Event::Respond(response));
            }
            Event::HangUp | Event::Respond(_) if self.calls[call].ended_at.is_some() => {}
            Event::HangUp => self.hang_up(call),
            Event::Respond(response) => self.finish_attempt(call, response),
        }
    }

    fn hang_up(&mut self, call: usize) {
        let now = self.clocks();
        let state = &mut self.states[call];
        if let Some(ticket) = state.ticket {
            self.scheduler.cancel(ticket, now);
        }
        if let Some(grant) = state.grant.take() {
            self.scheduler.release(grant, now);
        }
        self.end(call);
    }

    /// Judges an attempt, lets the scheduler learn from it, and then retries or ends the call.
    fn finish_attempt(&mut self, call: usize, response: Option<UpstreamResponse>) {
        let now = self.clocks();
        let state = &mut self.states[call];
        let attempt = match &response {
            Some(UpstreamResponse { status, headers, body }) => Attempt::Answered {
                head: AnswerHead { status: StatusCode::from_u16(*status).unwrap(), headers },
                body: body.as_bytes(),
            },
            None => Attempt::MaybeSent,
        };
        let judgement = Judge { claim: &state.claim, policy: Some(self.policy) }.judge(attempt, now.wall);
        let grant = state.grant.take().unwrap();
        self.scheduler.learn(&grant, &judgement, now);
        self.scheduler.release(grant, now);
        match state.attempts.settle(&judgement, self.random.u64(..), now.mono) {
            Step::Retry(_) => self.request_turn(call),
            Step::Done | Step::GiveUp(_) => self.end(call),
        }
    }

    /// Returns the response to a request that reaches the upstream at `at`, or `None` if the response is lost.
    fn upstream_response(&mut self, call: usize, at: u64) -> Option<UpstreamResponse> {
        let scripted = (self.script)(self.requests_arrived, &self.calls[call]);
        self.requests_arrived += 1;
        let response = match (scripted, &self.model) {
            (Some(response), _) => response,
            (None, Some(model)) => {
                let model = self.models_by_uri.entry(self.calls[call].uri.clone()).or_insert_with(|| model.clone());
                model.respond(START + at, self.latency)
            }
            (None, None) => UpstreamResponse::new(200, &[]),
        };
        match response.status {
            200 => self.calls[call].accepted += 1,
            429 => self.throttles += 1,
            _ => {}
        }
        let is_lost = self.random.u8(..100) < self.loss_percent;
        if is_lost { None } else { Some(response) }
    }

    fn request_turn(&mut self, call: usize) {
        let now = self.clocks();
        let state = &mut self.states[call];
        let arrival = state.attempts.ask(now.mono);
        state.ticket = Some(arrival.ticket);
        if let Some(turn) = self.scheduler.arrive(&state.claim, arrival, || call, now) {
            self.on_turn(call, turn);
        }
    }

    /// Sends a call that has been granted its turn, or ends a call that has been refused.
    fn on_turn(&mut self, call: usize, turn: Result<Grant, TurnRefusal>) {
        assert_eq!(self.calls[call].ended_at, None, "a caller that hung up was answered");
        let now = self.clocks();
        match turn {
            Ok(mut grant) => {
                self.scheduler.depart(&mut grant, now);
                let in_flight = self.scheduler.load().in_flight;
                self.peak_in_flight = self.peak_in_flight.max(in_flight);
                self.states[call].attempts.granted(now.mono);
                self.states[call].grant = Some(grant);
                self.calls[call].sent.push(self.now);
                let delay = self.one_way_delay();
                self.schedule(self.now + delay, call, Event::ReachUpstream);
            }
            Err(refusal) => {
                self.calls[call].refusal = Some(refusal);
                self.end(call);
            }
        }
    }

    fn end(&mut self, call: usize) {
        self.calls[call].ended_at = Some(self.now);
        self.calls[call].outcome = Some(self.states[call].attempts.outcome);
        self.start_next();
    }

    /// Returns when each attempt was sent, in order.
    pub fn sends(&self) -> Vec<u64> {
        self.sends_to("")
    }

    /// Returns when each attempt at a URI that begins with `prefix` was sent, in order.
    pub fn sends_to(&self, prefix: &str) -> Vec<u64> {
        let calls = self.calls.iter().filter(|call| call.uri.starts_with(prefix));
        let mut sends: Vec<u64> = calls.flat_map(|call| &call.sent).copied().collect();
        sends.sort_unstable();
        sends
    }

    /// Returns the successes a second, from the first send to the last.
    pub fn rate(&self) -> f64 {
        let sends = self.sends();
        let successes = self.calls.iter().filter(|call| call.succeeded()).count();
        let elapsed = sends[sends.len() - 1] - sends[0];
        (successes - 1) as f64 * 1e6 / elapsed as f64
    }

    pub fn failures(&self) -> usize {
        self.calls.iter().filter(|call| !call.succeeded()).count()
    }
}

/// Returns the most of the sorted `times` that fall within any window of `length`.
pub fn peak_count(times: &[u64], length: u64) -> usize {
    let count_from = |first: usize| times.partition_point(|&at| at < times[first] + length) - first;
    (0..times.len()).map(count_from).max().unwrap_or(0)
}

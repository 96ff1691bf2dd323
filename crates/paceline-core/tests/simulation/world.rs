//! Callers, a scheduler and an upstream on a virtual clock that jumps from event to event.

use std::collections::{BTreeMap, HashMap};

use http::{HeaderMap, Request, StatusCode};
use paceline_core::answer::AnswerHead;
use paceline_core::claim::Claim;
use paceline_core::classify::{Account, Facts};
use paceline_core::judge::{Attempt, Judge, Outcome, Retries};
use paceline_core::plans::Plans;
use paceline_core::policy::Policy;
use paceline_core::schedule::{Attempts, Bounds, Class, Grant, RetryPolicy, Scheduler, Step, Ticket, TurnRefusal};
use paceline_core::time::{Now, Span};

use crate::upstream::{ModelUpstream, SECOND};

/// The top of an hour.
pub const START: u64 = 500_000 * 3_600 * SECOND;

/// A request, and what became of it. Times are microseconds from [`START`].
#[derive(Clone, Debug)]
pub struct Call {
    pub at: u64,
    pub uri: String,
    pub account: &'static str,
    pub retry_policy: RetryPolicy,
    pub hangs_up_after: Option<u64>,
    /// When each attempt left.
    pub sent: Vec<u64>,
    pub accepted: usize,
    pub ended: Option<(u64, Outcome)>,
    pub refusal: Option<TurnRefusal>,
}

impl Call {
    /// A POST.
    pub fn at(at: u64, uri: &str) -> Self {
        let retries = Retries { throttled: true, unknown: false };
        let retry_policy = RetryPolicy {
            class: Class::Direct,
            urgency: 3,
            retries,
            max_attempts: 5,
            max_wait: Span::secs(30),
            bytes: Some(100),
        };
        let (hangs_up_after, sent, accepted, ended, refusal) = Default::default();
        Self { at, uri: uri.into(), account: "acme", retry_policy, hangs_up_after, sent, accepted, ended, refusal }
    }

    pub fn waiting(mut self, seconds: u64) -> Self {
        self.retry_policy.max_wait = Span::secs(seconds);
        self
    }

    pub fn succeeded(&self) -> bool {
        self.ended.is_some_and(|(_, outcome)| outcome == Outcome::Succeeded)
    }
}

#[derive(Clone, Default)]
pub struct UpstreamResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: &'static str,
}

impl UpstreamResponse {
    pub fn new(status: u16, headers: &[(&'static str, &str)]) -> Self {
        Self {
            status,
            headers: headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap())).collect(),
            body: "",
        }
    }
}

enum Event {
    Start,
    HangUp,
    ReachUpstream,
    Respond(Option<UpstreamResponse>),
}

/// Takes the count of requests that have arrived, and this one.
type Script = Box<dyn FnMut(usize, &Call) -> Option<UpstreamResponse>>;

pub struct World {
    pub policy: &'static Policy,
    /// Each value of the query has an upstream limit of its own.
    pub model: Option<ModelUpstream>,
    pub script: Script,
    pub latency: u64,
    pub jitter: u64,
    pub timer_lateness: u64,
    /// The share of answers that are lost, in hundredths.
    pub loss_percent: u8,
    /// The process does nothing between these times.
    pub stall: (u64, u64),
    /// With a number, that many calls run at once, and each starts when another ends.
    pub workers: Option<usize>,
    pub random: fastrand::Rng,
    pub calls: Vec<Call>,
    pub throttles: usize,
    pub peak_in_flight: u64,
    pub scheduler: Scheduler<usize>,
    pub now: u64,
    events: BTreeMap<(u64, usize), (usize, Event)>,
    sequence: usize,
    states: Vec<(Claim<'static>, Attempts, Option<Grant>, Option<Ticket>)>,
    models: HashMap<String, ModelUpstream>,
    started: usize,
    arrived: usize,
}

impl World {
    pub fn new(policy: &str) -> Self {
        let text =
            format!("auth.header = 'key'\nkeys.a.query = 'a'\nkeys.b = {{ query = 'b', optional = true }}\n{policy}");
        let policy = Box::leak(Box::new(Policy::parse("policy", &text, &|_| None).unwrap_or_else(|e| panic!("{e}"))));
        Self {
            scheduler: Scheduler::new(Bounds::of(policy)),
            policy,
            model: None,
            script: Box::new(|_, _| None),
            latency: 5_000,
            jitter: 1_000,
            timer_lateness: 1_500,
            loss_percent: 0,
            stall: (0, 0),
            workers: None,
            random: fastrand::Rng::with_seed(1),
            calls: Vec::new(),
            throttles: 0,
            peak_in_flight: 0,
            now: 0,
            events: BTreeMap::new(),
            sequence: 0,
            states: Vec::new(),
            models: HashMap::new(),
            started: 0,
            arrived: 0,
        }
    }

    /// One quota with `limits`, for each value of the query `a`.
    pub fn with_limits(limits: &str) -> Self {
        Self::new(&format!("quotas.api = {{ per = ['a'], limits = [{limits}] }}\nroutes.'/*'.pace = ['api']"))
    }

    /// The upstream gives these answers first.
    pub fn answering(self, answers: impl IntoIterator<Item = UpstreamResponse>) -> Self {
        let answers = Vec::from_iter(answers);
        Self { script: Box::new(move |count, _| answers.get(count).cloned()), ..self }
    }

    pub fn run(mut self, calls: impl IntoIterator<Item = Call>) -> Self {
        self.calls = calls.into_iter().collect();
        for (index, call) in self.calls.iter().enumerate() {
            let (head, account) =
                (&Request::post(&call.uri).body(()).unwrap().into_parts().0, &Account::new(call.account, true));
            let route = self.policy.route(&head.method, head.uri.path(), &head.headers).unwrap();
            let request = self.policy.classify(route, Facts { head, body: None, account, peer: None }).unwrap();
            self.states.push((
                request.claim(&route.pace, &Plans::default()),
                Attempts::new(call.retry_policy, index as u64),
                None,
                None,
            ));
        }
        (0..self.workers.unwrap_or(self.calls.len())).for_each(|_| self.start_next());

        let mut timer = (None, 0);
        loop {
            let deadline = self.scheduler.next_deadline().filter(|at| at.0 < 2 * START);
            if deadline != timer.0 {
                timer = (deadline, deadline.map_or(0, |at| at.0 - START + self.random.u64(..=self.timer_lateness)));
            }
            let next_event = self.events.first_key_value().map(|((at, _), _)| *at);
            let Some(at) = [next_event, timer.0.map(|_| timer.1)].into_iter().flatten().min() else { return self };
            self.now = self.now.max(if (self.stall.0..self.stall.1).contains(&at) { self.stall.1 } else { at });
            if Some(at) == next_event {
                let (_, (call, event)) = self.events.pop_first().unwrap();
                self.handle(call, event, at);
            } else {
                self.scheduler.advance(self.clocks());
            }
            self.scheduler.answers().into_iter().for_each(|(call, answer)| self.on_turn(call, answer));
        }
    }

    fn clocks(&self) -> Now {
        Now::at(START + self.now)
    }

    fn schedule(&mut self, at: u64, call: usize, event: Event) {
        self.sequence += 1;
        self.events.insert((at, self.sequence), (call, event));
    }

    fn start_next(&mut self) {
        if let Some(call) = self.calls.get(self.started) {
            self.schedule(call.at.max(self.now), self.started, Event::Start);
            self.started += 1;
        }
    }

    fn handle(&mut self, call: usize, event: Event, due: u64) {
        let now = self.clocks();
        match event {
            Event::Start => {
                self.calls[call].hangs_up_after.inspect(|after| self.schedule(self.now + after, call, Event::HangUp));
                self.request_turn(call);
            }
            Event::ReachUpstream => {
                let answer = self.upstream_response(call, due);
                let delay = self.latency / 2 + self.random.u64(..=self.jitter);
                self.schedule(due + delay, call, Event::Respond(answer));
            }
            _ if self.calls[call].ended.is_some() => {}
            Event::HangUp => {
                let (_, _, grant, ticket) = &mut self.states[call];
                ticket.inspect(|&ticket| self.scheduler.cancel(ticket, now));
                grant.take().into_iter().for_each(|grant| self.scheduler.release(grant, now));
                self.end(call);
            }
            Event::Respond(answer) => {
                let (claim, attempts, grant, _) = &mut self.states[call];
                let attempt =
                    answer.as_ref().map_or(Attempt::MaybeSent, |UpstreamResponse { status, headers, body }| {
                        Attempt::Answered {
                            head: AnswerHead { status: StatusCode::from_u16(*status).unwrap(), headers },
                            body: body.as_bytes(),
                        }
                    });
                let judgement = Judge { claim, policy: Some(self.policy) }.judge(attempt, now.wall);
                let grant = grant.take().unwrap();
                self.scheduler.learn(&grant, &judgement, now);
                self.scheduler.release(grant, now);
                match attempts.settle(&judgement, self.random.u64(..), now.mono) {
                    Step::Retry(_) => self.request_turn(call),
                    Step::Done | Step::GiveUp(_) => self.end(call),
                }
            }
        }
    }

    fn upstream_response(&mut self, call: usize, at: u64) -> Option<UpstreamResponse> {
        let scripted = (self.script)(self.arrived, &self.calls[call]);
        self.arrived += 1;
        let answer = scripted.unwrap_or_else(|| {
            let Some(model) = &self.model else { return UpstreamResponse::new(200, &[]) };
            let model = self.models.entry(self.calls[call].uri.clone()).or_insert_with(|| model.clone());
            let (admits, headers) = model.take(START + at, self.latency);
            UpstreamResponse { status: if admits { 200 } else { 429 }, headers, body: "" }
        });
        self.throttles += usize::from(answer.status == 429);
        self.calls[call].accepted += usize::from(answer.status == 200);
        (self.random.u8(..100) >= self.loss_percent).then_some(answer)
    }

    fn request_turn(&mut self, call: usize) {
        let now = self.clocks();
        let (claim, attempts, _, ticket) = &mut self.states[call];
        let arrival = attempts.ask(now.mono);
        *ticket = Some(arrival.ticket);
        if let Some(answer) = self.scheduler.arrive(claim, arrival, || call, now) {
            self.on_turn(call, answer);
        }
    }

    fn on_turn(&mut self, call: usize, answer: Result<Grant, TurnRefusal>) {
        assert!(self.calls[call].ended.is_none(), "a caller that hung up was answered");
        let now = self.clocks();
        match answer {
            Ok(mut grant) => {
                self.scheduler.depart(&mut grant, now);
                self.peak_in_flight = self.peak_in_flight.max(self.scheduler.load().1);
                self.states[call].1.granted(now.mono);
                self.states[call].2 = Some(grant);
                self.calls[call].sent.push(self.now);
                let delay = self.latency / 2 + self.random.u64(..=self.jitter);
                self.schedule(self.now + delay, call, Event::ReachUpstream);
            }
            Err(refusal) => {
                self.calls[call].refusal = Some(refusal);
                self.end(call);
            }
        }
    }

    fn end(&mut self, call: usize) {
        self.calls[call].ended = Some((self.now, self.states[call].1.outcome));
        self.start_next();
    }

    /// When each attempt at a URI that begins with `prefix` left, in order.
    pub fn sends(&self, prefix: &str) -> Vec<u64> {
        let mut sends: Vec<u64> =
            self.calls.iter().filter(|c| c.uri.starts_with(prefix)).flat_map(|c| c.sent.clone()).collect();
        sends.sort_unstable();
        sends
    }

    /// Successes a second, from the first send to the last.
    pub fn rate(&self) -> f64 {
        let sends = self.sends("");
        (self.calls.iter().filter(|call| call.succeeded()).count() - 1) as f64 * 1e6
            / (sends[sends.len() - 1] - sends[0]) as f64
    }

    pub fn failures(&self) -> usize {
        self.calls.iter().filter(|call| !call.succeeded()).count()
    }
}

/// The most of `times` in any stretch of `length`.
pub fn peak_count(times: &[u64], length: u64) -> usize {
    (0..times.len()).map(|first| times.partition_point(|&at| at < times[first] + length) - first).max().unwrap_or(0)
}

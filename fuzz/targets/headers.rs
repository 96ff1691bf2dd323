//! Whatever an upstream's headers say, the pacer neither panics nor spins. A blank line ends each response.
#![no_main]

use std::sync::LazyLock;

use http::{HeaderMap, Method, StatusCode};
use paceline_core::answer::AnswerHead;
use paceline_core::headers::RequestPreferences;
use paceline_core::judge::{Attempt, Judge};
use paceline_core::policy::Policy;
use paceline_core::schedule::{Arrival, Bounds, Scheduler, Ticket};
use paceline_core::time::{Mono, Now, Span};

static POLICY: LazyLock<Policy> =
    LazyLock::new(|| paceline_engine::parse_policy("preset = 'ycloud'").unwrap().for_caller());

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (mut scheduler, mut now) = (Scheduler::new(Bounds::of(&POLICY)), Now::at(1_800_000_000_000_000));
    let request = POLICY.reclassify(&Method::GET, "/v2/balance", "acme", &[], &[]);
    let claim = request.claim(&request.route.pace, &Default::default());
    for (number, response) in (0..).zip(text.split("\n\n")) {
        let lines = response.lines().filter_map(|line| line.split_once(": "));
        let headers: HeaderMap = lines.filter_map(|(name, value)| name.parse().ok().zip(value.parse().ok())).collect();
        let ticket = Ticket::new(request.route.urgency(RequestPreferences::read(&headers)), number);
        let arrival = Arrival {
            ticket,
            not_before: Mono(0),
            deadline: now.mono + Span::secs(7_200),
            bytes: None,
            was_denied: false,
        };
        let mut answer = scheduler.arrive(&claim, arrival, || (), now);
        while answer.is_none() {
            now = now.not_before(scheduler.next_deadline().expect("a waiter has a deadline"));
            scheduler.advance(now);
            answer = scheduler.answers().pop().map(|((), answer)| answer);
        }
        let Some(Ok(mut grant)) = answer else { return };
        scheduler.depart(&mut grant, now);
        let status = if response.starts_with("429") { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK };
        let attempt = Attempt::Answered { head: AnswerHead { status, headers: &headers }, body: b"" };
        let judgement = Judge { claim: &claim, policy: Some(&POLICY) }.judge(attempt, now.wall);
        scheduler.learn(&grant, &judgement, now);
        scheduler.shared_gates(&grant, now);
        scheduler.release(grant, now);
    }
});

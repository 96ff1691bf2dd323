//! Tests that paced usage survives restarts, policy edits and changes of plan, so that none of them grants a fresh
//! quota.

use paceline_core::claim::{Claim, Owner, Part};
use paceline_core::plans::{PlanSource, Plans};
use paceline_core::policy::Policy;
use paceline_core::schedule::{Arrival, Bounds, SavedScope, Scheduler, Ticket};
use paceline_core::time::{Now, Span};

use crate::upstream::SECOND;
use crate::world::START;

/// A scheduler that paces one key, and the journal record that survives its restarts.
struct Node {
    policy: Policy,
    plans: Plans,
    scheduler: Scheduler<()>,
    journal: Option<SavedScope>,
    now: Now,
}

/// Returns a policy with one quota, whose limits are `base` by default and `gold` under the plan of that name.
fn policy(base: &str, gold: &str) -> Policy {
    let text =
        format!("keys.a.query = 'a'\nquotas.api = {{ per = ['a'], limits = [{base}] }}\nplans.gold.api = [{gold}]");
    Policy::parse("policy", &text, &|_| None).unwrap_or_else(|error| panic!("{error}"))
}

impl Node {
    fn new(base: &str, gold: &str) -> Self {
        let policy = policy(base, gold);
        let scheduler = Scheduler::new(Bounds::of(&policy));
        let now = Now::at(START + 60 * SECOND);
        let mut node = Self { policy, plans: Plans::default(), scheduler, journal: None, now };
        node.restart();
        node
    }

    /// Reloads the policy with new default limits.
    fn edit(&mut self, base: &str) {
        self.policy = policy(base, "");
        self.scheduler.set_policy(&self.policy, self.now);
    }

    fn set_plan(&mut self, plan: Option<&str>) {
        self.plans.set(PlanSource::Operator, "a", "key", plan);
    }

    /// Sends one request under the gold plan, stays on that plan for `time`, and then returns to the default limits.
    fn visit_gold(&mut self, time: Span, restarts: bool) {
        self.set_plan(Some("gold"));
        assert_eq!(self.try_send(1), 1);
        if restarts {
            self.restart();
        }
        self.advance(time);
        self.set_plan(None);
    }

    fn advance(&mut self, time: Span) {
        self.now = self.now + time;
        self.scheduler.advance(self.now);
    }

    /// Tries to send `requests` requests that cannot wait, and returns how many were granted.
    fn try_send(&mut self, requests: usize) -> usize {
        let limit_set = self.policy.limit_set_of_counter(&self.policy.quotas[0], "key", &self.plans);
        let claim = Claim::single(Owner::named("acme", true), Part::new(limit_set, "key".into(), 1));
        let at = self.now.mono;
        let arrival =
            Arrival { ticket: Ticket::new(3, 0), not_before: at, deadline: at, bytes: None, was_denied: false };
        let mut granted = 0;
        for _ in 0..requests {
            if let Some(Ok(mut grant)) = self.scheduler.arrive(&claim, arrival, || (), self.now) {
                self.scheduler.depart(&mut grant, self.now);
                self.scheduler.release(grant, self.now);
                granted += 1;
            }
        }
        granted
    }

    /// Resets every scope, as an operator can.
    fn reset(&mut self) {
        self.scheduler.reset_scopes(0, |_, _| true, self.now);
    }

    /// Saves what has changed, and returns the size in bytes of the new record.
    fn save(&mut self) -> usize {
        let Some(mut change) = self.scheduler.save(0, false, self.now).and_then(|mut all| all.pop()) else { return 0 };
        let size = serde_json::to_vec(&change).unwrap().len();
        if let Some(earlier) = self.journal.take() {
            change = change.after(earlier);
        }
        self.journal = Some(change);
        size
    }

    /// Saves, and restores the journal into a new scheduler one second later.
    fn restart(&mut self) {
        self.save();
        let then = self.now;
        self.scheduler = Scheduler::new(Bounds::of(&self.policy));
        self.now = then + Span::SECOND;
        self.scheduler.set_policy(&self.policy, self.now);
        if let Some(saved) = self.journal.take() {
            self.scheduler.restore(saved, &self.policy, &self.plans, then, self.now);
        }
    }
}

#[test]
fn a_restart_grants_nothing_under_any_limit_or_plan() {
    for (limit, at_first) in [
        ("{ rate = '1/day' }", 1),
        ("{ rate = '24/day', burst = 1 }", 1),
        ("{ rate = '10/day' }", 5),
        ("{ rate = '4/min' }", 2),
        ("{ rate = '5/day', algorithm = 'fixed_window' }", 5),
        ("{ rate = '5/day', algorithm = 'sliding_window' }", 1),
    ] {
        for (base, plan) in
            [(limit, None), ("{ rate = '100/s' }", Some("gold")), ("{ rate = '6000/min' }", Some("gold"))]
        {
            let mut node = Node::new(base, limit);
            node.set_plan(plan);
            assert_eq!(node.try_send(9), at_first, "{limit} over {base}");
            for _ in 0..2 {
                node.restart();
                assert_eq!(node.try_send(9), 0, "{limit} over {base}");
            }
            node.advance(Span::secs(2 * 86_400));
            let scopes = node.scheduler.load().scopes;
            assert_eq!(scopes, 0, "{limit} over {base}");
            assert_eq!(node.try_send(9), at_first, "{limit} over {base}");
        }
    }
}

#[test]
fn usage_waits_for_its_plan_to_come_back_even_through_a_restart() {
    let mut node = Node::new("{ rate = '10/day' }", "{ rate = '100/min' }");
    assert_eq!(node.try_send(9), 5);
    for restarts in [false, true] {
        node.visit_gold(Span::secs(600), restarts);
        assert_eq!(node.try_send(9), 0, "restarts: {restarts}");
    }
}

#[test]
fn a_bucket_that_takes_many_periods_to_refill_waits_for_its_plan_too() {
    let mut node = Node::new("{ rate = '1/min', burst = 40 }", "{ rate = '100/s' }");
    assert_eq!(node.try_send(30), 20);
    node.visit_gold(Span::secs(300), true);
    assert_eq!(node.try_send(30), 5);
}

#[test]
fn a_request_that_the_store_sent_back_does_not_bring_back_old_limits() {
    let mut node = Node::new("{ rate = '100/day' }", "");
    let limit_set = node.policy.quotas[0].base.clone();
    node.edit("{ rate = '10/day' }");
    assert_eq!(node.try_send(9), 5);
    let claim = Claim::single(Owner::named("acme", true), Part::new(&limit_set, "key".into(), 1));
    let at = node.now.mono;
    let arrival = Arrival { ticket: Ticket::new(3, 0), not_before: at, deadline: at, bytes: None, was_denied: true };
    assert!(node.scheduler.arrive(&claim, arrival, || (), node.now).unwrap().is_err());
}

#[test]
fn an_edit_grants_nothing_whether_or_not_the_key_is_used_meanwhile() {
    for (before, after) in [
        ("{ rate = '10/day' }", "{ rate = '1/day' }"),
        ("{ rate = '1/day' }", "{ rate = '2/day' }"),
        ("{ rate = '600/min', burst = 10 }", "{ rate = '2/min', burst = 10 }"),
    ] {
        for meanwhile in [0, 1] {
            let mut node = Node::new(before, "");
            node.try_send(9);
            node.edit(after);
            node.try_send(meanwhile);
            node.advance(Span::secs(5));
            assert_eq!(node.try_send(9), 0, "from {before} to {after}, with {meanwhile} sent meanwhile");
        }
    }
}

#[test]
fn a_sliding_window_is_saved_by_its_newest_charges_and_is_restored_in_full() {
    let mut node = Node::new("{ rate = '86400/day', algorithm = 'sliding_window' }", "");
    for _ in 0..2 {
        node.reset();
        for _ in 0..300 {
            assert_eq!(node.try_send(1), 1);
            assert!(node.save() < 300);
            node.advance(Span::secs(2));
        }
    }
    node.restart();
    for (quantity, room) in [(300, 0), (301, 1)] {
        node.edit(&format!("{{ rate = '{quantity}/day', algorithm = 'sliding_window' }}"));
        node.advance(Span::secs(600));
        assert_eq!(node.try_send(1), room, "at {quantity} a day, only the 300 sends since the last reset count");
    }
}

#[test]
fn a_reset_forgets_what_was_used() {
    let mut node = Node::new("{ rate = '10/day' }", "");
    assert_eq!(node.try_send(9), 5);
    node.save();
    node.reset();
    node.restart();
    assert_eq!(node.try_send(9), 5);
}

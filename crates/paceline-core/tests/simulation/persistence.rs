//! Paced usage through restarts, edits and changes of plan.

use paceline_core::claim::{Claim, Owner, Part};
use paceline_core::plans::{Plans, Source};
use paceline_core::policy::Policy;
use paceline_core::schedule::{Arrival, Bounds, SavedScope, Scheduler, Ticket};
use paceline_core::time::{Now, Span};

use crate::world::START;

/// A pacer with one key, and its journal.
struct Node {
    policy: Policy,
    plans: Plans,
    scheduler: Scheduler<()>,
    journal: Option<SavedScope>,
    now: Now,
}

fn policy(base: &str, gold: &str) -> Policy {
    let text =
        format!("keys.a.query = 'a'\nquotas.api = {{ per = ['a'], limits = [{base}] }}\nplans.gold.api = [{gold}]");
    Policy::parse("policy", &text, &|_| None).unwrap_or_else(|error| panic!("{error}"))
}

impl Node {
    fn new(base: &str, gold: &str) -> Self {
        let policy = policy(base, gold);
        let (scheduler, now) = (Scheduler::new(Bounds::of(&policy)), Now::at(START + 60_000_000));
        let mut node = Self { policy, plans: Plans::default(), scheduler, journal: None, now };
        node.restart();
        node
    }

    fn edit(&mut self, base: &str) {
        self.policy = policy(base, "");
        self.scheduler.set_policy(&self.policy, self.now);
    }

    fn set_plan(&mut self, plan: Option<&str>) {
        self.plans.set(Source::Operator, "a", "key", plan);
    }

    /// Sends one request under the other plan, and stays on it for `time`.
    fn visit_gold(&mut self, time: Span, restarts: bool) {
        self.set_plan(Some("gold"));
        assert_eq!(self.sends(1), 1);
        restarts.then(|| self.restart());
        self.pass(time);
        self.set_plan(None);
    }

    fn pass(&mut self, time: Span) {
        self.now = self.now + time;
        self.scheduler.advance(self.now);
    }

    /// How many of so many requests go at once.
    fn sends(&mut self, requests: usize) -> usize {
        let limit_set = self.policy.limit_set_of_counter(&self.policy.quotas[0], "key", &self.plans);
        let claim = Claim::single(Owner::named("acme", true), Part::new(limit_set, "key".into(), 1));
        let at = self.now.mono;
        let arrival = Arrival { ticket: Ticket::new(3, 0), not_before: at, deadline: at, bytes: None, is_back: false };
        let send = |_| {
            let mut grant = self.scheduler.arrive(&claim, arrival, || (), self.now)?.ok()?;
            self.scheduler.depart(&mut grant, self.now);
            self.scheduler.release(grant, self.now);
            Some(())
        };
        (0..requests).filter_map(send).count()
    }

    /// Returns the size of what it added to the journal.
    fn save(&mut self) -> usize {
        let Some(mut change) = self.scheduler.save(0, false, self.now).and_then(|mut all| all.pop()) else { return 0 };
        let size = serde_json::to_vec(&change).unwrap().len();
        if let Some(earlier) = self.journal.take() {
            change = change.after(earlier);
        }
        self.journal = Some(change);
        size
    }

    fn restart(&mut self) {
        self.save();
        let then = self.now;
        (self.scheduler, self.now) = (Scheduler::new(Bounds::of(&self.policy)), then + Span::SECOND);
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
            assert_eq!(node.sends(9), at_first, "{limit}");
            for _ in 0..2 {
                node.restart();
                assert_eq!(node.sends(9), 0, "{limit} over {base}");
            }
            node.pass(Span::secs(2 * 86_400));
            assert_eq!((node.scheduler.load().2, node.sends(9)), (0, at_first), "{limit} over {base}");
        }
    }
}

#[test]
fn usage_waits_for_its_plan_to_come_back_even_through_a_restart() {
    let mut node = Node::new("{ rate = '10/day' }", "{ rate = '100/min' }");
    assert_eq!(node.sends(9), 5);
    for restarts in [false, true] {
        node.visit_gold(Span::secs(600), restarts);
        assert_eq!(node.sends(9), 0);
    }
}

#[test]
fn a_bucket_that_takes_many_periods_to_refill_waits_for_its_plan_too() {
    let mut node = Node::new("{ rate = '1/min', burst = 40 }", "{ rate = '100/s' }");
    assert_eq!(node.sends(30), 20);
    node.visit_gold(Span::secs(300), true);
    assert_eq!(node.sends(30), 5);
}

#[test]
fn a_request_that_the_store_sent_back_does_not_bring_back_old_limits() {
    let mut node = Node::new("{ rate = '100/day' }", "");
    let limit_set = node.policy.quotas[0].base.clone();
    node.edit("{ rate = '10/day' }");
    assert_eq!(node.sends(9), 5);
    let claim = Claim::single(Owner::named("acme", true), Part::new(&limit_set, "key".into(), 1));
    let at = node.now.mono;
    let arrival = Arrival { ticket: Ticket::new(3, 0), not_before: at, deadline: at, bytes: None, is_back: true };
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
            node.sends(9);
            node.edit(after);
            node.sends(meanwhile);
            node.pass(Span::secs(5));
            assert_eq!(node.sends(9), 0, "from {before} to {after}");
        }
    }
}

#[test]
fn a_sliding_window_is_saved_by_its_newest_charges_and_comes_back_whole() {
    let mut node = Node::new("{ rate = '86400/day', algorithm = 'sliding_window' }", "");
    for _ in 0..2 {
        node.scheduler.paused(0, |_, _| true, node.now);
        for _ in 0..300 {
            assert_eq!(node.sends(1), 1);
            assert!(node.save() < 300);
            node.pass(Span::secs(2));
        }
    }
    node.restart();
    for (quantity, room) in [(300, 0), (301, 1)] {
        node.edit(&format!("{{ rate = '{quantity}/day', algorithm = 'sliding_window' }}"));
        node.pass(Span::secs(600));
        assert_eq!(node.sends(1), room, "the reset forgot the first 300, and nothing else is lost");
    }
}

#[test]
fn a_reset_forgets_what_was_used() {
    let mut node = Node::new("{ rate = '10/day' }", "");
    assert_eq!(node.sends(9), 5);
    node.save();
    node.scheduler.paused(0, |_, _| true, node.now);
    node.restart();
    assert_eq!(node.sends(9), 5);
}

//! Tests of priority and fairness: which request goes first, and which request is refused under overload.

use paceline_core::schedule::Class;

use crate::call::Call;
use crate::upstream::SECOND;
use crate::world::{World, peak_count};
use crate::{URI, burst};

/// Returns a world with two quotas, and with the routes `/drain`, `/number` and `/both` that use them.
fn world_with_two_quotas(drain_rate: &str, number_rate: &str) -> World {
    World::new(&format!(
        "quotas.drain = {{ per = [], limits = [{{ rate = '{drain_rate}', algorithm = 'sliding_window' }}] }}\n\
         quotas.number = {{ per = [], limits = [{{ rate = '{number_rate}', algorithm = 'sliding_window' }}] }}\n\
         routes = {{ '/both'.pace = ['drain', 'number'], '/drain'.pace = ['drain'], '/number'.pace = ['number'] }}"
    ))
}

fn with_urgency(mut call: Call, urgency: u8) -> Call {
    call.retry_policy.urgency = urgency;
    call
}

/// Returns a queued message that arrives just after a burst, and can wait a long time.
fn queued(class: Class, urgency: u8, uri: &str) -> Call {
    let mut call = with_urgency(Call::at(SECOND / 10, uri), urgency).waiting(3_000);
    call.retry_policy.class = class;
    call
}

#[test]
fn first_come_first_served_and_the_urgent_before_all() {
    let urgent = with_urgency(Call::at(SECOND, URI), 0);
    let world = World::with_limits("{ rate = '100/s' }").run(burst(500).chain([urgent]));
    assert!(world.calls[..500].is_sorted_by_key(|call| call.sent[0]));
    assert!(world.calls[500].sent[0] < SECOND + 20_000);
}

#[test]
fn direct_sends_keep_their_rate_and_queued_ones_take_what_is_left() {
    let backlog = std::iter::repeat_n(with_urgency(Call::at(0, "/both"), 5), 500);
    let direct = (0..600).map(|number| Call::at(number * SECOND / 60, "/number"));
    let world = world_with_two_quotas("60/s", "80/s").run(backlog.chain(direct));
    for call in &world.calls[500..] {
        assert!(call.sent[0] - call.at < 40_000, "the direct call at {} was sent at {}", call.at, call.sent[0]);
    }
    let sends = world.sends();
    assert_eq!(peak_count(&sends, SECOND), 80);
    let sent_in_ten_seconds = sends.partition_point(|&at| at < 10 * SECOND);
    assert!(sent_in_ten_seconds >= 785, "{sent_in_ten_seconds} were sent");
    assert_eq!(peak_count(&world.sends_to("/both"), SECOND), 60);
}

#[test]
fn a_request_that_needs_two_busy_quotas_does_not_starve() {
    for seed in 0..20 {
        let mut world = world_with_two_quotas("3/s", "7/2s");
        world.random.seed(seed);
        let start = seed * 10_000;
        let competitors = ["/drain", "/number"].map(|uri| Call::at(start, uri));
        let mut calls = competitors.to_vec();
        calls.push(Call::at(start, "/both"));
        calls.extend(competitors.iter().cycle().take(150).cloned());
        let world = world.run(calls);
        let needs_both = &world.calls[2];
        assert!(needs_both.sent[0] < 2 * SECOND, "seed {seed}: {:?}", needs_both.sent);
    }
}

#[test]
fn a_request_whose_caller_hangs_up_is_never_sent_and_frees_its_turn() {
    let abandoned = burst(5).map(|call| Call { hangs_up_after: Some(1_000), ..call });
    let sends = World::with_limits("{ rate = '1/s' }").run(burst(1).chain(abandoned).chain(burst(1))).sends();
    assert_eq!(sends.len(), 2);
    assert_eq!(sends[0], 0);
    assert!(sends[1] < SECOND + 30_000, "{sends:?}");
}

#[test]
fn a_request_that_cannot_go_in_time_is_refused_at_once() {
    let line = burst(4_000).map(|call| call.waiting(600));
    let world = World::with_limits("{ rate = '10/s' }").run(line.chain([Call::at(0, URI).waiting(2)]));
    let last = world.calls.last().unwrap();
    assert_eq!(last.ended_at, Some(0));
    assert_eq!(last.refusal.as_ref().unwrap().retry_after.ceil_secs(), 400);
    assert_eq!(world.failures(), 1);
}

#[test]
fn at_a_bound_the_account_that_holds_most_is_refused_first() {
    for bound in ["max_held = 10", "max_held_bytes = 1000"] {
        let world = World::new(&format!(
            "upstream.{bound}\nquotas.q = {{ per = [], limits = [{{ rate = '1/s' }}] }}\nroutes.'/*'.pace = ['q']"
        ));
        let other_account = burst(3).map(|call| Call { account: "globex", ..call });
        let world = world.run(burst(20).chain(other_account));
        let admitted: String = world.calls.iter().map(|call| if call.succeeded() { '+' } else { '-' }).collect();
        assert_eq!(admitted, "++++++++------------+++", "{bound}");
        for call in world.calls.iter().filter(|call| !call.succeeded()) {
            assert_eq!(call.ended_at, Some(0), "{bound}: a refusal comes at once");
        }
    }
}

#[test]
fn an_account_with_endless_keys_leaves_room_for_the_keys_of_another_account() {
    let world = World::new(
        "server.max_keys = 50\nkeys.k.query = 'k'\nquotas.q = { per = ['k'], limits = [{ rate = '9/h' }] }\n\
         routes.'/*'.pace = ['q']",
    );
    let many_keys = (0..200).map(|number| Call::at(0, &format!("/?k={number}")));
    let other_account = Call { account: "globex", ..Call::at(0, "/?k=theirs") };
    let world = world.run(many_keys.chain([other_account]));
    assert!(world.calls[200].succeeded());
    assert_eq!(world.failures(), 150);
}

#[test]
fn a_backlog_gets_one_turn_in_twenty_and_its_urgency_buys_no_more_behind_direct_sends() {
    for (class, urgency, direct_urgency) in [(Class::Queued, 5, 0), (Class::QueuedBehindDirect, 0, 7)] {
        for number_rate in ["80/s", "10/min"] {
            let direct = with_urgency(Call::at(0, "/number"), direct_urgency).waiting(3_000);
            let backlog = std::iter::repeat_n(queued(class, urgency, "/both"), 50);
            let world = world_with_two_quotas("60/s", number_rate).run(std::iter::repeat_n(direct, 400).chain(backlog));
            let last_direct = *world.sends_to("/number").last().unwrap();
            let beside_direct = world.sends_to("/both").partition_point(|&at| at < last_direct);
            assert!((20..=30).contains(&beside_direct), "{class:?} at {number_rate}: {beside_direct} beside 400");
        }
    }
}

#[test]
fn a_promoted_message_that_hangs_up_leaves_the_line() {
    // The message is promoted after 16 direct turns, and hangs up before the next turn.
    let message = Call { hangs_up_after: Some(16 * SECOND + SECOND / 2), ..queued(Class::Queued, 5, URI) };
    let world = World::with_limits("{ rate = '1/s' }").run(burst(25).chain([message]));
    assert!(world.calls[25].sent.is_empty());
    assert_eq!(world.sends().len(), 25);
}

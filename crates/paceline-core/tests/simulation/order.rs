//! Who goes first, and who is turned away.

use paceline_core::schedule::Class;

use crate::upstream::SECOND;
use crate::world::{Call, World, peak_count};
use crate::{URI, burst};

const OVERLAPPING_QUOTAS: &str = "
quotas.drain = { per = [], limits = [{ rate = '60/s', algorithm = 'sliding_window' }] }
quotas.number = { per = [], limits = [{ rate = '80/s', algorithm = 'sliding_window' }] }
routes = { '/both'.pace = ['drain', 'number'], '/drain'.pace = ['drain'], '/number'.pace = ['number'] }";

fn urgent(mut call: Call, urgency: u8) -> Call {
    call.retry_policy.urgency = urgency;
    call
}

#[test]
fn first_come_first_served_and_the_urgent_before_all() {
    let world = World::with_limits("{ rate = '100/s' }").run(burst(500).chain([urgent(Call::at(SECOND, URI), 0)]));
    assert!(world.calls[..500].is_sorted_by_key(|call| call.sent[0]));
    assert!(world.calls[500].sent[0] < SECOND + 20_000);
}

#[test]
fn direct_sends_keep_their_rate_and_queued_ones_take_what_is_left() {
    let queued = std::iter::repeat_n(urgent(Call::at(0, "/both"), 5), 500);
    let world =
        World::new(OVERLAPPING_QUOTAS).run(queued.chain((0..600).map(|n| Call::at(n * SECOND / 60, "/number"))));
    assert!(world.calls[500..].iter().all(|call| call.sent[0] - call.at < 40_000));
    let sends = world.sends("");
    assert!(peak_count(&sends, SECOND) == 80 && sends.partition_point(|&at| at < 10 * SECOND) >= 785);
    assert_eq!(peak_count(&world.sends("/both"), SECOND), 60);
}

#[test]
fn one_who_needs_two_busy_quotas_does_not_starve() {
    for seed in 0..20 {
        let mut world = World::new(&OVERLAPPING_QUOTAS.replace("60/s", "3/s").replace("80/s", "7/2s"));
        world.random.seed(seed);
        let others = ["/drain", "/number"].map(|uri| Call::at(seed * 10_000, uri));
        let calls = others
            .iter()
            .cloned()
            .chain([Call::at(seed * 10_000, "/both")])
            .chain(others.iter().cycle().take(150).cloned());
        let world = world.run(calls);
        assert!(world.calls[2].sent[0] < 2 * SECOND, "seed {seed}: {:?}", world.calls[2].sent);
    }
}

#[test]
fn one_who_hangs_up_is_never_sent_and_frees_its_turn() {
    let quitters = burst(5).map(|call| Call { hangs_up_after: Some(1_000), ..call });
    let world = World::with_limits("{ rate = '1/s' }").run(burst(1).chain(quitters).chain(burst(1)));
    assert!(matches!(world.sends("")[..], [0, second] if second < SECOND + 30_000));
}

#[test]
fn one_who_cannot_go_in_time_is_told_at_once() {
    let line = burst(4_000).map(|call| call.waiting(600));
    let world = World::with_limits("{ rate = '10/s' }").run(line.chain([Call::at(0, URI).waiting(2)]));
    let last = world.calls.last().unwrap();
    assert_eq!((last.ended.unwrap().0, last.refusal.as_ref().unwrap().retry_after.ceil_secs()), (0, 400));
    assert_eq!(world.failures(), 1);
}

#[test]
fn at_a_bound_the_account_that_holds_most_is_refused_first() {
    for bound in ["max_held = 10", "max_held_bytes = 1000"] {
        let world = World::new(&format!(
            "upstream.{bound}\nquotas.q = {{ per = [], limits = [{{ rate = '1/s' }}] }}\nroutes.'/*'.pace = ['q']"
        ));
        let world = world.run(burst(20).chain(burst(3).map(|call| Call { account: "globex", ..call })));
        let admitted: String = world.calls.iter().map(|call| if call.succeeded() { '+' } else { '-' }).collect();
        assert_eq!(admitted, "++++++++------------+++");
        assert!(world.calls.iter().all(|call| call.succeeded() || call.ended.unwrap().0 == 0));
    }
}

#[test]
fn an_account_with_endless_keys_leaves_room_for_another_accounts() {
    let world = World::new(
        "server.max_keys = 50\nkeys.k.query = 'k'\nquotas.q = { per = ['k'], limits = [{ rate = '9/h' }] }\n\
         routes.'/*'.pace = ['q']",
    );
    let other = Call { account: "globex", ..Call::at(0, "/?k=theirs") };
    let world = world.run((0..200).map(|n| Call::at(0, &format!("/?k={n}"))).chain([other]));
    assert!(world.calls[200].succeeded() && world.failures() == 150);
}

fn queued(class: Class, urgency: u8, uri: &str) -> Call {
    let mut call = urgent(Call::at(SECOND / 10, uri), urgency).waiting(3_000);
    call.retry_policy.class = class;
    call
}

#[test]
fn a_backlog_gets_one_turn_in_twenty_and_its_urgency_buys_no_more_behind_direct_sends() {
    for (class, urgency, direct_urgency) in [(Class::Queued, 5, 0), (Class::QueuedBehindDirect, 0, 7)] {
        for rates in [["60/s", "80/s"], ["60/s", "10/min"]] {
            let world = World::new(&OVERLAPPING_QUOTAS.replace("60/s", rates[0]).replace("80/s", rates[1]));
            let direct = std::iter::repeat_n(urgent(Call::at(0, "/number"), direct_urgency).waiting(3_000), 400);
            let world = world.run(direct.chain(std::iter::repeat_n(queued(class, urgency, "/both"), 50)));
            let last_direct = *world.sends("/number").last().unwrap();
            let beside_direct = world.sends("/both").partition_point(|&at| at < last_direct);
            assert!((20..=30).contains(&beside_direct), "{class:?} at {rates:?}: {beside_direct} beside 400");
        }
    }
}

#[test]
fn a_promoted_message_that_hangs_up_leaves_the_line() {
    let world = World::with_limits("{ rate = '1/s' }");
    let leaves = Call { hangs_up_after: Some(16 * SECOND + SECOND / 2), ..queued(Class::Queued, 5, URI) };
    let world = world.run(burst(25).chain([leaves]));
    assert!(world.calls[25].sent.is_empty());
    assert_eq!(world.sends("").len(), 25);
}

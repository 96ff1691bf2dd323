//! Deterministic simulation tests of the scheduler and the judge.
//!
//! Callers, the scheduler and model upstreams run on a virtual clock, with seeded jitter. Hours of traffic take
//! milliseconds, the tests can assert on exact times, and a failing seed fails the same way on every run.

mod call;
mod feedback;
mod invariants;
mod order;
mod persistence;
mod throughput;
mod upstream;
mod world;

use call::Call;

/// The URI of a call whose key does not matter to the test.
const URI: &str = "/?a=1";

/// Returns `count` calls that all start at time zero.
fn burst(count: usize) -> impl Iterator<Item = Call> {
    std::iter::repeat_n(Call::at(0, URI), count)
}

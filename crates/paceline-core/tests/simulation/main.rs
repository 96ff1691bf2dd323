//! The scheduler and the judge against model upstreams, on a virtual clock.

mod feedback;
mod invariants;
mod order;
mod persistence;
mod throughput;
mod upstream;
mod world;

use world::Call;

const URI: &str = "/?a=1";

/// So many calls at the start.
fn burst(count: usize) -> impl Iterator<Item = Call> {
    std::iter::repeat_n(Call::at(0, URI), count)
}

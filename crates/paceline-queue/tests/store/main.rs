//! What every store must do. A new store implements [`Place`], and gets the whole suite from `suite!`.

mod bench;
mod nodes;
mod suite;

use paceline::Clock;
use paceline_queue::store::Store;
use paceline_queue::store::sqlite::Sqlite;

/// Somewhere to keep a store, which outlives it.
trait Place {
    fn new() -> Self;
    /// As after a crash, if it has been open before.
    async fn open(&self, clock: &Clock) -> Box<dyn Store>;
}

impl Place for tempfile::TempDir {
    fn new() -> Self {
        tempfile::tempdir().unwrap()
    }

    async fn open(&self, clock: &Clock) -> Box<dyn Store> {
        Box::new(Sqlite::open(&self.path().join("queue.db"), b"check", clock.clone()).unwrap())
    }
}

impl Place for paceline_servers::Postgres {
    fn new() -> Self {
        Self::start(&["fsync=off"], &[])
    }

    async fn open(&self, clock: &Clock) -> Box<dyn Store> {
        nodes::end_all_leases(self);
        Box::new(nodes::join(self, b"check", clock).await.unwrap())
    }
}

macro_rules! suite {
    ($store:ident, $place:ty) => {
        suite!($store, $place:
            a_message_goes_once_and_then_loses_its_headers
            a_crash_makes_the_sending_unknown_and_keeps_the_rest
            a_withdrawal_takes_only_what_waits
            one_recipient_goes_in_order_and_an_urgent_message_hurries_those_before_it
            a_wait_is_a_time_that_outlasts_a_restart
            an_idempotency_key_makes_one_message
            a_live_key_keeps_its_first_outcome
            an_account_has_a_cap_of_its_own
            messages_expire_and_only_the_unknown_are_kept_for_ever
            a_webhook_settles_only_what_it_proves
            any_text_is_kept_as_it_is
            whatever_happens_the_states_add_up_and_can_be_listed
            a_flood_keeps_its_order_through_crashes
            an_account_has_a_bound_in_bytes
            parked_messages_stay_out_of_the_front_until_they_are_put_back
            a_wait_and_a_pause_can_be_shortened
            a_rekey_moves_what_can_still_be_sent_and_keeps_its_order
            a_rekey_within_an_account_changes_only_the_headers
            a_senders_business_outlasts_a_restart
        );
    };
    ($store:ident, $place:ty: $($test:ident)+) => {
        mod $store {
            $(#[tokio::test]
            async fn $test() {
                crate::suite::$test(crate::bench::Bench::<$place>::new().await).await;
            })+
        }
    };
}

suite!(sqlite, tempfile::TempDir);
suite!(postgres, paceline_servers::Postgres);

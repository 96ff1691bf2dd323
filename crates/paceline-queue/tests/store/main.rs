//! The contract that every store must keep, as one suite of tests that runs against each database.
//!
//! A new store implements [`Backend`], and gets the whole suite from `suite!`. `nodes` tests what only a store with
//! several nodes must do.

mod fixture;
mod nodes;
mod suite;

use paceline_engine::Clock;
use paceline_queue::store::QueueStore;
use paceline_queue::store::sqlite::Sqlite;

/// The folder or the server that holds a store's data. It outlives the store, so that a test can open the store again.
trait Backend {
    fn new() -> Self;
    /// Opens the store. If the store has been open before, it opens as after a crash.
    async fn open(&self, clock: &Clock) -> Box<dyn QueueStore>;
}

impl Backend for tempfile::TempDir {
    fn new() -> Self {
        tempfile::tempdir().unwrap()
    }

    async fn open(&self, clock: &Clock) -> Box<dyn QueueStore> {
        Box::new(Sqlite::open(&self.path().join("queue.db"), b"check", clock.clone()).unwrap())
    }
}

impl Backend for paceline_test_support::Postgres {
    fn new() -> Self {
        Self::start(&["fsync=off"], &[])
    }

    async fn open(&self, clock: &Clock) -> Box<dyn QueueStore> {
        nodes::end_all_leases(self);
        Box::new(nodes::join(self, b"check", clock).await.unwrap())
    }
}

macro_rules! suite {
    ($store:ident, $backend:ty) => {
        suite!($store, $backend:
            admission::a_live_key_keeps_its_first_outcome
            admission::an_account_has_a_bound_in_bytes
            admission::an_account_has_a_cap_of_its_own
            admission::an_idempotency_key_makes_one_message
            delivery::a_crash_makes_the_sending_unknown_and_keeps_the_rest
            delivery::a_message_goes_once_and_then_loses_its_headers
            delivery::a_wait_and_a_pause_can_be_shortened
            delivery::a_wait_is_a_time_that_outlasts_a_restart
            delivery::a_withdrawal_takes_only_what_waits
            delivery::any_text_is_kept_as_it_is
            delivery::messages_expire_and_only_the_unknown_are_kept_for_ever
            delivery::one_recipient_goes_in_order_and_an_urgent_message_hurries_those_before_it
            delivery::parked_messages_stay_out_of_the_front_until_they_are_put_back
            randomised::a_flood_keeps_its_order_through_crashes
            randomised::whatever_happens_the_states_add_up_and_can_be_listed
            rekey::a_rekey_moves_what_can_still_be_sent_and_keeps_its_order
            rekey::a_rekey_within_an_account_changes_only_the_headers
            settings::a_senders_business_outlasts_a_restart
            settings::a_setting_is_swapped_only_from_its_current_value_and_outlasts_a_restart
            webhooks::a_webhook_settles_only_what_it_proves
            webhooks::a_webhook_that_comes_during_an_attempt_settles_it_after_a_crash
        );
    };
    ($store:ident, $backend:ty: $($module:ident::$test:ident)+) => {
        mod $store {
            $(#[tokio::test]
            async fn $test() {
                crate::suite::$module::$test(crate::fixture::Fixture::<$backend>::new().await).await;
            })+
        }
    };
}

suite!(sqlite, tempfile::TempDir);
suite!(postgres, paceline_test_support::Postgres);

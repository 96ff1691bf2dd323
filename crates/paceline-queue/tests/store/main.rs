//! What every store must do. A new store implements [`Backend`], and gets the whole suite from `suite!`.

mod fixture;
mod nodes;
mod suite;

use paceline::Clock;
use paceline_queue::store::QueueStore;
use paceline_queue::store::sqlite::Sqlite;

/// Somewhere to keep a store, which outlives it.
trait Backend {
    fn new() -> Self;
    /// As after a crash, if it has been open before.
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

impl Backend for paceline_servers::Postgres {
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
    ($store:ident, $backend:ty: $($test:ident)+) => {
        mod $store {
            $(#[tokio::test]
            async fn $test() {
                crate::suite::$test(crate::fixture::Fixture::<$backend>::new().await).await;
            })+
        }
    };
}

suite!(sqlite, tempfile::TempDir);
suite!(postgres, paceline_servers::Postgres);

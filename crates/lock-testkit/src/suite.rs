/// Generates a module with one `#[test]` for each case of the suite.
///
/// ```text
/// suite! { mod local for Local }
/// suite! { #[ignore = "needs a server"] mod remote for Remote: loss, failure, leftovers }
/// ```
///
/// Attributes go on every test. After the colon come the [groups](crate#groups) that the fixture
/// opts into, besides the cases that every backend must pass.
#[macro_export]
macro_rules! suite {
    ($(#[$attr:meta])* mod $module:ident for $fixture:ty $(: $($group:ident),+ $(,)?)?) => {
        $crate::suite!(@module [$(#[$attr])*] $module $fixture: contract $($($group)+)?);
    };
    (@module $attrs:tt $module:ident $fixture:ty: $($group:ident)+) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;
            $($crate::suite!(@$group $attrs $fixture);)+
        }
    };
    (@cases $attrs:tt $fixture:ty, $ttl:expr, $file:ident: $($case:ident)+) => {
        $($crate::suite!(@case $attrs $fixture, $ttl, $file $case);)+
    };
    (@case [$($attr:tt)*] $fixture:ty, $ttl:expr, $file:ident $case:ident) => {
        #[test]
        $($attr)*
        fn $case() {
            $crate::run::<$fixture>($ttl, async |kit| $crate::cases::$file::$case(kit).await);
        }
    };

    (@contract $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, grants:
            a_held_name_is_refused_until_released
            acquire_waits_for_the_holder
            competing_tasks_never_overlap
            names_are_compared_byte_for_byte
            the_shortest_names_work
            empty_and_overlong_names_are_rejected
            fences_rise_with_every_grant
            fences_start_at_the_wall_clock
            waiters_are_served_in_order
            try_acquire_does_not_jump_the_queue
            a_busy_locker_does_not_starve_another
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, leases:
            a_released_lease_is_over
            a_released_lease_cannot_free_the_next
            extend_keeps_the_lock_and_the_fence
            the_deadline_is_as_declared
            release_wakes_every_watcher
            dropping_a_lease_frees_it
            a_panic_on_another_thread_frees_the_lease
            a_lease_can_be_dropped_after_its_runtime
            a_lease_outlives_its_locker
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, cancellation:
            acquire_can_be_dropped_at_every_poll
            try_acquire_can_be_dropped_at_every_poll
            a_waiter_can_be_dropped_at_every_poll
            extend_and_release_can_be_dropped_at_every_poll
            a_waiter_dropped_before_the_release_is_skipped
            a_waiter_dropped_after_the_release_passes_it_on
            aborted_waiters_leave_no_task
            ending_a_lease_races_its_renewal
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, helpers:
            acquire_timeout_gives_up_and_holds_nothing
            acquire_timeout_takes_any_duration
            acquire_all_finishes_in_any_order
            a_cancelled_acquire_all_holds_nothing
            with_lock_holds_the_name_while_it_works
            with_lock_frees_on_error_panic_and_abort
            run_holds_a_lease_or_a_set_and_then_frees_it
            run_does_not_start_on_a_released_lease
            keep_alive_hands_the_lease_back_held
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, permits:
            permits_that_are_tried_together_each_get_a_slot
            permits_never_overlap_and_each_slots_fence_rises
            whichever_slot_is_freed_goes_to_the_waiter
            permits_are_served_in_order
            slots_freed_together_serve_as_many_waiters
            a_wait_for_a_permit_can_be_dropped_at_every_poll
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, leadership:
            lead_waits_for_the_name_and_returns_with_the_work
        );
    };
    (@expiry $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, <$fixture as $crate::Expires>::TTL, expiry:
            a_lease_is_over_at_its_deadline
            extend_gives_a_full_lifetime_from_now
            a_waiter_takes_over_for_good
            a_long_wait_ends_with_a_full_lifetime
            an_unpolled_grant_lapses_and_queues_again
            with_lock_renews_while_it_works
            run_renews_a_set_while_it_works
            acquire_all_renews_while_it_waits
        );
        $crate::suite!(@cases $attrs $fixture, <$fixture as $crate::Expires>::TTL, permits:
            a_permit_expires_and_a_long_wait_keeps_its_place
        );
    };
    (@loss $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, loss:
            a_loss_is_signalled_and_final
            extend_and_release_notice_a_loss
            a_lost_lease_cannot_disturb_the_next
            the_locker_grants_a_lost_name_again
            with_lock_drops_the_work_on_a_loss
            run_ends_with_the_loss_of_any_name
            keep_alive_cancels_its_token_on_a_loss
            a_set_is_lost_with_any_of_its_names
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, permits:
            a_lost_permit_frees_its_slot
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, leadership:
            a_leader_that_loses_the_lock_leads_again
        );
    };
    (@failure $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, failure:
            a_failed_acquire_does_not_spoil_the_next
            a_failure_is_not_reported_as_contention
        );
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, leadership:
            lead_outlasts_a_failing_backend
        );
    };
    (@shared $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, shared:
            readers_exclude_writers_until_the_last_has_gone
            a_writer_excludes_readers_and_then_lets_all_in
            a_released_reader_frees_nothing_of_another
            a_readers_fence_lies_between_the_writers
            readers_and_writers_are_served_in_order
            a_reader_does_not_pass_a_waiting_writer
            a_cancelled_writer_lets_the_readers_behind_it_in
            busy_writers_do_not_starve_a_reader
            competing_readers_never_overlap_a_writer
            a_shared_acquire_can_be_dropped_at_every_poll
            a_reader_dropped_around_the_release_holds_nothing
            readers_keep_the_name_rule
        );
    };
    (@shared_expiry $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, <$fixture as $crate::Expires>::TTL, shared:
            each_reader_expires_on_its_own
            an_expired_writer_lets_the_readers_in
        );
    };
    (@shared_loss $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, shared:
            a_lost_reader_is_told_and_cannot_disturb_the_writer
        );
    };
    (@marks $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, marks:
            a_mark_outlives_its_locker_and_only_rises
            each_name_has_its_own_mark
            a_stale_holder_cannot_raise_the_mark
            once_per_runs_once_among_many_callers
            once_per_skips_a_job_that_is_running
            a_failed_or_cancelled_run_leaves_the_period_open
            once_per_runs_again_in_a_later_period
            a_mark_far_in_the_future_is_an_error
        );
    };
    (@marks_loss $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, marks:
            a_lost_run_leaves_the_period_open
        );
    };
    (@inspect $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, inspect:
            a_name_has_a_holder_only_while_it_is_held
            a_waiter_is_no_holder
            looking_never_makes_a_free_name_busy
            holders_keeps_the_name_rule
            holders_can_be_dropped_at_every_poll
            a_snapshot_follows_leases_and_waiters
            a_name_that_is_only_waited_for_has_no_fence
        );
    };
    (@shared_inspect $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, inspect:
            readers_are_seen_until_the_last_has_gone
        );
    };
    (@leftovers $attrs:tt $fixture:ty) => {
        $crate::suite!(@cases $attrs $fixture, $crate::LONG_TTL, leftovers:
            entries_follow_the_names_in_use
            cancelled_and_refused_calls_leave_no_entry
        );
    };
}

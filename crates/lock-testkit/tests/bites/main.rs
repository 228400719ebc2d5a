//! The suite passes a sound backend, and fails the same backend with any one flaw.

mod toy;

use std::{fs, path::Path};

use lock_testkit::{LONG_TTL, cases, run, suite};
use toy::*;

suite! { mod sound for Toy<SOUND>: loss, failure, leftovers, marks, marks_loss }

macro_rules! caught {
    ($($test:ident: $flaw:ident by $file:ident::$case:ident, $message:literal;)+) => {$(
        #[test]
        #[should_panic(expected = $message)]
        fn $test() {
            run::<Toy<$flaw>>(LONG_TTL, async |kit| cases::$file::$case(kit).await);
        }
    )+};
}

caught! {
    a_repeating_fence_is_caught: REPEATS_A_FENCE
        by grants::fences_rise_with_every_grant, "the fence did not rise";
    a_second_release_by_name_is_caught: RELEASES_BY_NAME
        by leases::a_released_lease_cannot_free_the_next, "a held name was granted";
    a_late_release_by_name_is_caught: RELEASES_BY_NAME
        by loss::a_lost_lease_cannot_disturb_the_next, "a held name was granted";
    a_leak_on_cancel_is_caught: LEAKS_ON_CANCEL
        by cancellation::acquire_can_be_dropped_at_every_poll, "freeing the name";
    a_leak_by_a_woken_waiter_is_caught: LEAKS_ON_CANCEL
        by cancellation::a_waiter_can_be_dropped_at_every_poll, "freeing the name";
    ignoring_case_is_caught: IGNORES_CASE
        by grants::names_are_compared_byte_for_byte, "another name excludes";
    an_unchecked_extend_is_caught: TRUSTS_ITS_MEMORY
        by loss::extend_and_release_notice_a_loss, "a lost lease reported success";
    a_failure_called_busy_is_caught: CALLS_FAILURE_BUSY
        by failure::a_failure_is_not_reported_as_contention, "got Ok(None)";
    a_row_for_every_name_ever_used_is_caught: KEEPS_ROWS
        by leftovers::entries_follow_the_names_in_use, "clearing the entries";
    a_mark_that_falls_is_caught: LOWERS_A_MARK
        by marks::a_mark_outlives_its_locker_and_only_rises, "the wrong mark";
    an_unfenced_mark_is_caught: MARKS_UNFENCED
        by marks::a_stale_holder_cannot_raise_the_mark, "a stale holder got Ok";
    a_reader_that_locks_nothing_is_caught: READS_UNLOCKED
        by shared::readers_exclude_writers_until_the_last_has_gone, "a held name was granted";
    a_reader_that_passes_writers_is_caught: READS_UNLOCKED
        by shared::a_writer_excludes_readers_and_then_lets_all_in, "a reader was let in";
}

#[test]
fn the_macro_lists_every_case() {
    let listed: Vec<_> = include_str!("../../src/suite.rs")
        .lines()
        .map(str::trim)
        .collect();
    let mut cases = 0;
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cases")).unwrap() {
        let source = fs::read_to_string(file.unwrap().path()).unwrap();
        for rest in source.split("pub async fn ").skip(1) {
            let case = rest.split(['(', '<']).next().unwrap();
            assert!(listed.contains(&case), "{case} is never run");
            cases += 1;
        }
    }
    assert!(cases > 0);
}

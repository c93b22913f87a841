//! No interleaving of the shipped ring races, loses a record or loses a wake-up.

use loom_tests::Scenario;
use loom_tests::Style::{Client, Daemon};

#[test]
fn consumer_asleep_on_an_empty_ring_is_woken_by_a_record() {
    assert_eq!(Scenario::ONE_RECORD.explore(), [[8]]);
}

#[test]
fn consumer_asleep_on_an_empty_ring_is_woken_by_a_close() {
    assert_eq!(Scenario::CLOSE_WHEN_EMPTY.explore(), [[]]);
}

#[test]
fn close_never_overtakes_the_last_record() {
    assert_eq!(Scenario::CLOSE_AFTER_RECORD.explore(), [[8]]);
}

#[test]
fn producer_asleep_on_a_full_ring_is_woken_by_a_release() {
    assert_eq!(Scenario::FULL.explore(), [[8, 24, 8]]);
}

#[test]
fn client_asleep_on_a_full_ring_is_woken_by_one_release_of_several_records() {
    assert_eq!(
        Scenario::FULL.between(Client, Daemon).explore(),
        [[8, 24, 8]]
    );
}

#[test]
fn daemon_that_publishes_several_records_at_once_is_woken_at_its_threshold() {
    assert_eq!(
        Scenario::FULL.between(Daemon, Client).explore(),
        [[8, 24, 8]]
    );
}

#[test]
fn daemon_follows_a_clients_skip_mark_to_the_start() {
    assert_eq!(
        Scenario::SKIP.between(Client, Daemon).explore(),
        [[8, 16, 8]]
    );
}

#[test]
fn client_follows_a_daemons_skip_mark_to_the_start() {
    assert_eq!(
        Scenario::SKIP.between(Daemon, Client).explore(),
        [[8, 16, 8]]
    );
}

#[test]
fn early_rewind_overwrites_only_what_was_released() {
    assert_eq!(Scenario::EARLY_REWIND.explore(), [[8, 8], [8, 72]]);
}

#[test]
fn producers_trim_spares_a_record_that_is_being_read() {
    assert_eq!(Scenario::PRODUCER_TRIM.explore(), [[8, 24]]);
}

#[test]
fn consumers_trim_spares_a_record_that_is_being_written_and_wakes_whom_it_held_up() {
    for producer in [Client, Daemon] {
        assert_eq!(
            Scenario::CONSUMER_TRIM.between(producer, Client).explore(),
            [[8]]
        );
    }
}

#[test]
fn consumers_trim_spares_room_that_was_claimed_with_an_earlier_record() {
    let scenario = Scenario {
        // The second record fits within the first one's claim, and the third needs a new one.
        bodies: &[0, 0, 8],
        consumer_trims_before: Some(1),
        preemptions: Some(2),
        ..Scenario::CONSUMER_TRIM
    };
    assert_eq!(scenario.between(Client, Daemon).explore(), [[8, 16, 24]]);
}

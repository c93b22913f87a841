//! The scenarios can fail: with any one ordering weakened or fence dropped, loom objects.
//!
//! The `Release` of a close has no test, because the fence of the publish before it does the same.

use loom_tests::Fault::{NoFenceAfter, NoFenceAfterValue, RelaxedLoad, RelaxedStore};
use loom_tests::{RING, Scenario};

#[test]
#[should_panic(expected = "Causality violation")]
fn relaxed_publish_races_on_the_record() {
    Scenario::ONE_RECORD.explore_with(RelaxedStore(RING.tail()));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn relaxed_look_at_the_tail_races_on_the_record() {
    Scenario::ONE_RECORD.explore_with(RelaxedLoad(RING.tail()));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn relaxed_release_races_with_the_next_lap() {
    Scenario::FULL.explore_with(RelaxedStore(RING.head()));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn relaxed_look_at_the_head_makes_the_producers_trim_race() {
    Scenario::PRODUCER_TRIM.explore_with(RelaxedLoad(RING.head()));
}

#[test]
#[should_panic(expected = "a record was lost: Closed")]
fn relaxed_look_at_the_close_loses_the_last_record() {
    Scenario::CLOSE_AFTER_RECORD.explore_with(RelaxedLoad(RING.closed()));
}

#[test]
#[should_panic(expected = "deadlock")]
fn unfenced_publish_leaves_the_consumer_asleep() {
    Scenario::ONE_RECORD.explore_with(NoFenceAfter(RING.tail()));
}

#[test]
#[should_panic(expected = "deadlock")]
fn unfenced_close_leaves_the_consumer_asleep() {
    Scenario::CLOSE_WHEN_EMPTY.explore_with(NoFenceAfter(RING.closed()));
}

#[test]
#[should_panic(expected = "deadlock")]
fn unfenced_release_leaves_the_producer_asleep() {
    Scenario::FULL.explore_with(NoFenceAfter(RING.head()));
}

#[test]
#[should_panic(expected = "deadlock")]
fn consumer_that_raises_its_flag_unfenced_sleeps_for_ever() {
    Scenario::ONE_RECORD.explore_with(NoFenceAfter(RING.consumer_sleep().0));
}

#[test]
#[should_panic(expected = "deadlock")]
fn producer_that_raises_its_flag_unfenced_sleeps_for_ever() {
    Scenario::FULL.explore_with(NoFenceAfter(RING.producer_sleep().0));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn unfenced_claim_races_with_the_consumers_trim() {
    Scenario::CONSUMER_TRIM.explore_with(NoFenceAfter(RING.claim()));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn unfenced_start_of_a_trim_races_with_the_producer() {
    Scenario::CONSUMER_TRIM.explore_with(NoFenceAfterValue(RING.trimming(), 1));
}

#[test]
#[should_panic(expected = "deadlock")]
fn unfenced_end_of_a_trim_leaves_the_producer_asleep() {
    Scenario::CONSUMER_TRIM.explore_with(NoFenceAfterValue(RING.trimming(), 2));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn relaxed_end_of_a_trim_races_with_the_producer() {
    Scenario::CONSUMER_TRIM.explore_with(RelaxedStore(RING.trimming()));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn relaxed_look_at_a_trim_races_with_it() {
    Scenario::CONSUMER_TRIM.explore_with(RelaxedLoad(RING.trimming()));
}

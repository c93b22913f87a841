//! The fixed set of seeds.

use sim_tests::{never_fired, run_seed, run_seeds};

#[test]
fn every_promise_holds_while_every_fault_and_recovery_fires() {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let (tally, failures) = run_seeds(0..2000, threads, 1);
    if let Some(failure) = failures.first() {
        panic!("{failure}");
    }
    assert_eq!(never_fired(&tally), [""; 0]);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..50 {
        assert_eq!(run_seed(seed), run_seed(seed), "seed {seed}");
    }
}

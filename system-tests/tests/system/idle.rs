//! With nothing to do, everything sleeps.

use std::thread;
use std::time::Duration;

use system_tests::{Family, Network, run};

/// Long enough for the limit to be several clock ticks.
const WINDOW: Duration = Duration::from_secs(10);

#[test]
#[ignore = "needs root"]
fn idle_daemons_and_blocked_readers_use_under_half_a_percent_of_a_core() {
    let mut network = Network::new(Family::V4);
    let [a, b, c] = network.start_nodes();
    // One reader sleeps in `poll`, and the other in `recv_from`. Both have just been busy.
    let mut polling = b.listen(&["recv", "4000"]);
    let blocked = c.listen(&["bench", "serve", "4000"]);
    run(&mut a.cli(&["send", &b.dest(4000), "hello"])).succeeds();
    polling.wait_for_stdout("hello");
    run(&mut a.cli(&["bench", "pingpong", &c.dest(4000), "--duration", "200ms"])).succeeds();

    let processes = [&a.daemon, &b.daemon, &c.daemon, &polling, &blocked];
    let before = processes.map(|process| process.usage());
    thread::sleep(WINDOW);
    for (process, before) in processes.into_iter().zip(before) {
        let after = process.usage();
        let (cpu, wake_ups) = (after.cpu - before.cpu, after.wake_ups - before.wake_ups);
        assert!(cpu < WINDOW / 200, "{cpu:?} used by {process:?}");
        // Ticks are too coarse to show a process that wakes often but briefly.
        assert!(
            wake_ups < 10 * WINDOW.as_secs(),
            "{wake_ups} wake-ups of {process:?}"
        );
    }

    let info = a.info();
    assert_eq!(info["sessions"][0]["state"], "up");
    assert_eq!(info["sessions"][1]["state"], "up");
}

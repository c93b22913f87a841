//! A fixed offered load. A datagram is timed from when it was due, not from when it left, so a
//! sender that is held up cannot hide the wait of those behind it.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::protocol::{Outcome, Schedule};
use super::roles::{consume, repeat, summarize};
use super::{Control, now_ns};
use crate::contender::Socket;
use crate::payload::{Checker, Generator};

/// Sleeps between datagrams, since spinning would take a processor from the contender.
pub fn send(
    socket: &mut impl Socket,
    size: usize,
    schedule: Schedule,
    control: &Control,
) -> Result<Outcome> {
    // By default a sleep may be 50 µs too long.
    rustix::thread::set_current_timer_slack(Some(NonZeroU64::MIN))?;
    let (mut generator, mut index) = (Generator::new(size, 0), 0);
    let outcome = repeat(control, || {
        if index == 1 {
            socket.flush()?;
            control.await_start();
        }
        let due_ns = schedule.due_ns(control.start_ns.load(Relaxed), index);
        if index > 0 && now_ns() < due_ns {
            socket.flush()?;
            sleep(Duration::from_nanos(due_ns.saturating_sub(now_ns())));
        }
        socket.send(generator.current())?;
        generator.advance();
        index += 1;
        Ok(())
    })?;
    socket.flush()?;
    Ok(outcome)
}

pub fn receive(
    socket: &mut impl Socket,
    size: usize,
    schedule: Schedule,
    control: &Control,
) -> Result<Outcome> {
    let (mut checker, mut index) = (Checker::new(size, 1), 0);
    // Written once beforehand, so that no page fault is timed.
    let mut times_ns = vec![u64::MAX; control.limit.load(Relaxed).try_into()?];
    times_ns.clear();
    let mut outcome = consume(socket, control, |datagram| {
        if index > schedule.untimed {
            times_ns.push(now_ns() - schedule.due_ns(control.start_ns.load(Relaxed), index));
        }
        index += 1;
        checker.check(datagram)
    })?;
    outcome.times = summarize(&mut times_ns);
    Ok(outcome)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::roles::tests::Loop;

    const MS: u64 = 1_000_000;
    const EACH_MS: Schedule = Schedule {
        per_s: 1000,
        untimed: 10,
    };

    fn starting_at(start_ns: u64, datagrams: u64) -> Control {
        let control = Control::new(Some(datagrams));
        control.start_ns.store(start_ns, Relaxed);
        control
    }

    #[test]
    fn no_datagram_leaves_before_it_is_due() {
        let start_ns = now_ns();
        let control = starting_at(start_ns, 21);
        send(&mut Loop::default(), 64, EACH_MS, &control).unwrap();
        assert!(now_ns() >= start_ns + 20 * MS);
    }

    #[test]
    fn a_sender_that_starts_late_is_charged_for_it_but_for_the_warm_up() {
        let (mut socket, start_ns) = (Loop::default(), now_ns() - 500 * MS);
        let control = starting_at(start_ns, 111);
        send(&mut socket, 64, EACH_MS, &control).unwrap();
        let times = receive(&mut socket, 64, EACH_MS, &control).unwrap().times;
        let (worst_ns, elapsed_ns) = (times.unwrap().p999_ns, now_ns() - start_ns);
        assert!((489 * MS..=elapsed_ns - 11 * MS).contains(&worst_ns));
    }
}

//! The first try at a send or a receive. It is written out in each caller, since a datagram costs so
//! little that entering one more future would show.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;

use tokio::task::coop::poll_proceed;

/// How many calls count as one unit of a task's budget, which is sized for system calls. A yield
/// makes one, and at a unit a call that would be a good part of a datagram's cost.
const CALLS_PER_UNIT: u8 = 8;

thread_local!(static UNCHARGED_CALLS: Cell<u8> = const { Cell::new(0) });

/// Yields to the runtime if the task's budget is spent.
#[inline]
pub(super) fn take_turn() -> impl Future<Output = ()> {
    poll_fn(|context| {
        let calls = UNCHARGED_CALLS.get() + 1;
        if calls < CALLS_PER_UNIT {
            UNCHARGED_CALLS.set(calls);
            return Poll::Ready(());
        }
        poll_proceed(context).map(|unit| {
            unit.made_progress();
            UNCHARGED_CALLS.set(0);
        })
    })
}

/// Returns the result of a call on the blocking socket, unless it would have waited.
macro_rules! return_unless_blocked {
    ($call:expr) => {
        match $call {
            Err($crate::Error::WouldBlock | $crate::Error::Congested(_)) => {}
            done => return done,
        }
    };
}

pub(super) use return_unless_blocked;

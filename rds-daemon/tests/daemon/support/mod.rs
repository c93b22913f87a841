//! Hosts, child processes, and ways to wait for a condition.

mod child;
mod host;
pub mod ib_kernel;
mod kernel;
pub mod plain;
mod poller;
mod raw_client;
mod sparse;

use std::sync::mpsc;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rds_sock::{DatagramId, Error, Event, Fate, RdsSocket, Received, SendOptions, ToDestination};

pub use self::child::{Child, in_own_process};
pub use self::host::Host;
pub use self::kernel::Kernel;
pub use self::poller::{Poller, Trigger, is_readable};
pub use self::raw_client::{RawClient, frame, send_frame};
pub use self::sparse::extents;

/// What only a fault takes.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// For a wait that is meant to run out.
pub const MOMENT: Duration = Duration::from_millis(30);

pub const SMALLEST_BUFFER: usize = 4096;

#[macro_export]
macro_rules! assert_fails {
    ($call:expr, $error:pat $(if $guard:expr)?) => {
        match $call {
            Err($error) $(if $guard)? => {}
            other => panic!("{} gave {other:?}", stringify!($call)),
        }
    };
}

/// Tries until there is a value.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    eventually(|| condition().then_some(()));
}

/// A call that missed its wake-up still succeeds when its timeout ends. This tells the two apart.
#[track_caller]
pub fn promptly<T>(call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = call();
    assert!(start.elapsed() < PATIENCE, "only the timeout woke the call");
    value
}

/// The state letter in a `stat` file of `/proc`.
fn run_state(stat: &str) -> Option<char> {
    let stat = std::fs::read_to_string(stat).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// Starts `call` on a thread, and returns once that sleeps in it.
#[track_caller]
pub fn blocked<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    call: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let (tell, told) = mpsc::channel();
    let thread = scope.spawn(move || {
        tell.send(rustix::thread::gettid().as_raw_pid()).unwrap();
        promptly(call)
    });
    let stat = format!("/proc/self/task/{}/stat", told.recv().unwrap());
    wait_until(|| thread.is_finished() || run_state(&stat) == Some('S'));
    assert!(!thread.is_finished(), "the call did not wait");
    thread
}

/// Bytes that differ for each `number`, and along their length.
pub fn payload(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn send(socket: &RdsSocket, payload: &[u8], to: impl ToDestination) -> DatagramId {
    promptly(|| socket.send_with(payload, to, SendOptions::new())).unwrap()
}

#[track_caller]
pub fn flush(socket: &RdsSocket) {
    promptly(|| socket.flush()).unwrap();
}

#[track_caller]
pub fn recv(socket: &RdsSocket) -> Vec<u8> {
    promptly(|| socket.recv_in_place(|payload, _| payload.to_vec())).unwrap()
}

#[track_caller]
pub fn next_event(socket: &RdsSocket) -> Event {
    match promptly(|| socket.receive(&mut [0; 64])).unwrap() {
        Received::Event(event) => event,
        datagram => panic!("{datagram:?} came before the event"),
    }
}

/// Shows that `from` reaches `to`, and that nothing else was queued there.
#[track_caller]
pub fn assert_reaches(from: &RdsSocket, to: &RdsSocket) {
    send(from, b"proof of life", to.local_addr());
    assert_eq!(recv(to), b"proof of life");
    promptly(|| from.flush_to(to.local_addr(), Some(PATIENCE))).unwrap();
}

/// Flushes, and lists the datagrams that were reported.
#[track_caller]
pub fn failures(socket: &RdsSocket) -> Vec<(DatagramId, Fate)> {
    match promptly(|| socket.flush()) {
        Err(Error::Undelivered(reports)) => (reports.iter())
            .flat_map(|report| report.ids().map(|id| (id, report.fate())))
            .collect(),
        other => panic!("the flush gave {other:?}"),
    }
}

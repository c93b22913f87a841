//! What the tokio socket does not do: allocate for a datagram, or run while it waits.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use test_daemon::TestDaemon;

use crate::{absent_host, bind, congest, soon};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's obligations are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: it came from `System`, through `alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[tokio::test]
async fn a_datagram_costs_no_allocation() {
    let daemon = TestDaemon::start();
    let socket = bind(&daemon).await;
    let (to, mut buf) = (socket.local_addr(), [0; 64]);
    let before = ALLOCATIONS.get();
    for _ in 0..20 {
        for _ in 0..1000 {
            socket.send_to(&buf, to).await.unwrap();
        }
        for _ in 0..1000 {
            socket.recv_from(&mut buf).await.unwrap();
        }
    }
    let allocations = ALLOCATIONS.get() - before;
    assert!(allocations < 10, "{allocations} allocations");
}

#[tokio::test]
async fn waiters_sleep_while_datagrams_and_reports_lie_unread() {
    let near = TestDaemon::start();
    let (socket, (_far, absent)) = (bind(&near).await, absent_host().await);
    socket.send_to(b"refused", (near.addr(), 9)).await.unwrap();
    socket
        .send_to(b"unread", socket.local_addr())
        .await
        .unwrap();
    soon(socket.peek_from(&mut [0; 8])).await.unwrap();
    let to = absent.local_addr();
    congest(&socket, to);

    let mut waiters = pin!(async { tokio::join!(socket.send_to(b"x", to), socket.flush()) });
    let mut polls = 0;
    let counted = poll_fn(|context| {
        polls += 1;
        waiters.as_mut().poll(context)
    });
    let watched = tokio::time::timeout(Duration::from_millis(300), counted).await;
    assert!(watched.is_err());
    assert!(polls < 20, "{polls} polls");
    assert!(socket.take_report().unwrap().is_some());
}

//! What is particular to the verbs adapter, and the hosts that its tests run on.
//!
//! They need root, `ucmatose`, and an RDMA device on the interface that `$RDS_TEST_RDMA_INTERFACE`
//! names. They add addresses of `BLOCK` to it, and leave them. `system-tests` runs them in a guest.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use rds_ib::*;

use crate::host::*;

const INTERFACE: &str = "RDS_TEST_RDMA_INTERFACE";
const BLOCK: &str = "203.0.113.0/24";
/// Of each kind.
const BUFFERS: u64 = 192;

/// An address that no test has had, if this run is for a device.
pub fn address_for_a_device() -> Option<IpAddr> {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    std::env::var_os(INTERFACE)?;
    Some([203, 0, 113, NEXT.fetch_add(1, Ordering::Relaxed)].into())
}

impl Driven for VerbsHca {
    fn descriptors(&mut self) -> Vec<RawFd> {
        vec![self.as_raw_fd()]
    }
}

/// Brings the address up too. Where a host is up and only its daemon is not, its kernel answers.
fn start_with(ip: IpAddr, rule: &str) -> Host {
    let interface = std::env::var(INTERFACE).expect(INTERFACE);
    let add = ["address", "replace", &format!("{ip}/24"), "dev", &interface];
    assert!(Command::new("ip").args(add).status().unwrap().success());
    let give_up = now() + PATIENCE;
    loop {
        match VerbsHca::open(ip, rules(ip, &[rule])) {
            // The device learns of the address a moment later.
            Err(VerbsError::NoDeviceForAddress { .. }) if now() < give_up => {
                std::thread::sleep(Duration::from_millis(5));
            }
            opened => return Host::new(ip, opened.unwrap()),
        }
    }
}

pub fn start(ip: IpAddr) -> Host {
    start_with(ip, &format!("{BLOCK}=verbs"))
}

/// Runs the first host alone until the peers' device has taken all that it was given to send.
fn run_until_sent(hosts: &mut [Host]) {
    run_until(&mut hosts[..1], |hosts| {
        let is_drained = hosts[0].channels.values().all(|it| it.unsent.is_empty());
        is_drained && hosts[0].counter("verbs_free_send_buffers") == BUFFERS
    });
}

/// Shows that the second host has every receive buffer posted: it takes that many messages without
/// a turn.
fn assert_has_all_receive_buffers(hosts: &mut [Host], [near, far]: [ChannelId; 2]) {
    hosts[0].channel(near).unsent = vec![vec![1]; BUFFERS as usize].into();
    run_until_sent(hosts);
    assert_eq!(hosts[0].seen, []);
    run_until(hosts, |hosts| {
        hosts[1].received(far).len() as u64 == BUFFERS
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_deferred_request_is_given_up_by_its_caller() {
    let hosts = &mut addresses::<2>().map(start);
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    let far = next_request(hosts, 1);
    hosts[1].hca.defer(now(), far, PATIENCE);
    let ignored = hosts[0].connect(hosts[1].ip, SERVICE);
    let forgotten = next_request(hosts, 1);
    // Both ends wait equally long, and a callee that gave up first would reject the call.
    run_until(&mut hosts[..1], |hosts| hosts[0].seen.len() == 2);
    assert_eq!(next(hosts, 0), Seen::Closed(near, CloseReason::NoAnswer));
    assert_eq!(next(hosts, 0), Seen::Closed(ignored, CloseReason::NoAnswer));
    assert_eq!(
        next(hosts, 1),
        Seen::Closed(forgotten, CloseReason::NoAnswer)
    );
    hosts[1].hca.accept(now(), far);
    assert_eq!(next(hosts, 1), Seen::Closed(far, CloseReason::Disconnected));
}

#[test]
#[ignore = "needs an RDMA device"]
fn messages_are_told_between_established_and_closed_when_all_are_found_at_once() {
    let hosts = &mut addresses::<2>().map(start);
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    let far = next_request(hosts, 1);
    hosts[1].hca.accept(now(), far);
    hosts[1].hca.flush(now());
    assert_eq!(next(&mut hosts[..1], 0), Seen::Established(near));
    hosts[0].channel(near).unsent = [b"one".into(), b"two".into()].into();
    run_until_sent(hosts);
    hosts[0].hca.disconnect(now(), near);
    run_for(&mut hosts[..1], MOMENT);

    hosts[1].hca.poll(now());
    let first = hosts[1].hca.next_event(now());
    assert!(
        matches!(first, Some(Event::Established(id)) if id == far),
        "{first:?}"
    );
    assert_eq!(next(hosts, 1), Seen::Closed(far, CloseReason::Disconnected));
    assert_eq!(hosts[1].received(far), [b"one", b"two"]);
    assert_eq!(hosts[1].counter("verbs_established_by_data"), 1);
}

#[test]
#[ignore = "needs an RDMA device"]
fn stalled_channels_leave_send_buffers_for_others_and_give_theirs_back() {
    let hosts = &mut addresses::<3>().map(start);
    let healthy = open(hosts, 0, 1);
    // Enough to take every buffer, if each could have its full depth.
    let stalled = [(); 7].map(|()| open(hosts, 0, 2)[0]);
    let hosts = &mut hosts[..2];
    for id in stalled {
        hosts[0].channel(id).unsent = vec![vec![1]; 300].into();
    }
    run_until(hosts, |hosts| {
        let waiting = BUFFERS - hosts[0].counter("verbs_free_send_buffers");
        hosts[0].counter("verbs_messages_sent") - waiting == BUFFERS
    });
    assert_carries(hosts, 1, healthy);
    assert_eq!(hosts[0].seen, []);
    for id in stalled {
        hosts[0].hca.disconnect(now(), id);
    }
    run_until(hosts, |hosts| {
        hosts[0].counter("verbs_free_send_buffers") == BUFFERS
    });
    run_until(hosts, |hosts| hosts[0].counter("verbs_queue_pairs") == 1);
    assert_eq!(hosts[0].counter("verbs_free_send_buffers"), BUFFERS);
    assert_carries(hosts, 1, healthy);
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_oversized_message_ends_its_channel_alone_and_no_receive_buffer_is_lost() {
    let hosts = &mut addresses::<2>().map(start);
    let (healthy, [near, far]) = (open(hosts, 0, 1), open(hosts, 0, 1));
    // Messages that are never told.
    hosts[0].channel(near).unsent = vec![vec![1]; 10].into();
    run_until_sent(hosts);
    hosts[1].hca.poll(now());
    hosts[1].hca.disconnect(now(), far);
    assert_eq!(
        next(hosts, 0),
        Seen::Closed(near, CloseReason::Disconnected)
    );
    assert!(hosts[1].received(far).is_empty());

    // It answers one message with one of its own.
    let (from, to) = (hosts[0].ip, hosts[1].ip);
    let (port, size) = (SERVICE.rdma_port(to), RDMA_MESSAGE_BYTES + 1);
    let args = format!("20 ucmatose -b {from} -s {to} -p {port} -C 1 -S {size}");
    let mut command = Command::new("timeout");
    let mut peer = (command.args(args.split(' ')).stdout(Stdio::null()).spawn()).unwrap();
    let id = next_request(hosts, 1);
    hosts[1].hca.accept(now(), id);
    assert_eq!(next(hosts, 1), Seen::Established(id));
    hosts[1].channel(id).unsent.push_back(b"go".into());
    let reason = CloseReason::Violation("a message is over the limit of 16 KiB");
    assert_eq!(next(hosts, 1), Seen::Closed(id, reason));
    assert_eq!(hosts[1].counter("verbs_oversized_messages"), 1);
    peer.wait().unwrap();
    assert_has_all_receive_buffers(hosts, healthy);
}

#[test]
#[ignore = "needs an RDMA device"]
fn only_named_peers_are_served_and_a_kernels_reply_is_told() {
    let [first, second, stranger] = addresses();
    let everyone = format!("{BLOCK}=linux-verbs");
    let hosts = &mut [
        start_with(first, &everyone),
        start_with(second, &format!("{first}=linux-verbs")),
        start_with(stranger, &everyone),
    ];
    let refused = hosts[2].connect(second, ServiceId::LINUX);
    assert_eq!(
        next(hosts, 2),
        Seen::Closed(refused, CloseReason::Rejected([0; _]))
    );
    assert_eq!(hosts[1].seen, []);
    assert_eq!(hosts[1].counter("verbs_refused_other_transport"), 1);
    for (to, service) in [(stranger, ServiceId::LINUX), (first, SERVICE)] {
        let called = hosts[1].try_connect(to, service);
        assert!(matches!(called, Err(OpenError::NoRoute { .. })));
    }

    let near = hosts[0].connect(second, ServiceId::LINUX);
    let far = next_request(hosts, 1);
    hosts[1].hca.accept_with(now(), far, &[3; _]);
    assert_eq!(next(hosts, 0), Seen::Replied(near, [3; _]));
    assert_eq!(next(hosts, 0), Seen::Established(near));
}

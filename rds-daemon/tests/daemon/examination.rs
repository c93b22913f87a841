//! What `doctor` rests on, against peers that a test plays.

use std::thread;

use rds_ib::{Endpoint, Event, Hca, ServiceId, SoftHca, Time, UdpLink};
use rds_proto::codec::Field;
use rds_proto::limits::daemon::MAX_ANSWERED_TRIALS;
use rds_proto::session::{SERVICE_ID, TrialRequest};
use rds_sock::DaemonClient;
use rds_sock::os::monotonic_nanos;

use crate::support::*;

#[test]
fn a_kernel_is_called_or_knocked_for_then_probed_and_its_congested_port_is_shown() {
    for kernel_is_lower in [true, false] {
        let (kernel, host) = Kernel::beside_a_host(kernel_is_lower);
        let mut client = DaemonClient::connect(Some(host.socket_path())).unwrap();
        let mut is_reached = || client.examine(kernel.ip).unwrap().outcome.is_ok();
        let _wire = thread::scope(|scope| {
            let examining = scope.spawn(&mut is_reached);
            let mut wire = kernel.answer();
            if kernel_is_lower {
                wire = kernel.call();
            }
            wire.send_map(&[5000]);
            assert!(examining.join().unwrap());
            wire
        });
        assert!(is_reached());
        assert_eq!(host.info().sessions[0].connections, 1);

        let socket = host.bind(7);
        send(&socket, b"held", kernel.at(5000));
        let held = eventually(|| host.info().sessions[0].held_ports.pop());
        assert_eq!(held.port, 5000);
    }
}

#[test]
fn a_peer_that_opens_trials_without_end_loses_its_oldest() {
    let (here, there) = (Host::up(), Host::down());
    let addr = there.at(there.config.port);
    let mut peer = SoftHca::new(UdpLink::bind(addr).unwrap(), addr, 1);
    let now = || Time::from_nanos(monotonic_nanos());
    let endpoint = Endpoint {
        service: ServiceId(SERVICE_ID),
        private_data: TrialRequest::new(Default::default()).to_bytes(),
    };
    let path = peer.resolve_path(now(), here.ip()).unwrap();
    let (mut opened, mut established, mut closed) = (Vec::new(), 0, None);
    while closed.is_none() {
        if opened.len() == established && established <= MAX_ANSWERED_TRIALS {
            opened.push(peer.connect(now(), &endpoint, &path).unwrap());
        }
        peer.link_mut().set_readable(0);
        peer.poll(now());
        while let Some(event) = peer.next_event(now()) {
            match event {
                Event::Established(_) => established += 1,
                Event::Closed(channel, _) => closed = closed.or(Some(channel)),
                _ => {}
            }
        }
        peer.flush(now());
        thread::yield_now();
    }
    assert_eq!(closed, Some(opened[0]));
    assert_eq!(here.counter("trials_displaced"), 1);
    assert_eq!(here.info().sessions, []);
}

//! Connection requests from a host that never proves itself cost nothing that lasts.

use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rds_proto::mad::{CmBody, CmMessage, CmPath, Greeting, NO_COOKIE, Request, TimeCode};
use rds_proto::roce::{Label, Psn, Qpn, TRANSPORT_VERSION, mad_packet};
use rds_proto::session::SERVICE_ID;
use system_tests::{Family, Host, KeyFile, Network, Node, Sizes, Stream, Tap};

use crate::keys::{new_key, start};

const REQUESTS: u64 = 1_000_000;
/// The packets in one system call.
const TRAIN: usize = 50;

/// A kind of stray request, and the counter that shows that the daemon has dealt with one.
type Kind<'a> = (&'static str, &'a dyn Fn(u32) -> Vec<u8>);

/// What a daemon's first REQ looks like. Each `serial` gives another caller's.
fn plain_request(from: IpAddr, to: IpAddr, serial: u32) -> Vec<u8> {
    let timeout = TimeCode::at_least(Duration::from_millis(250));
    let greeting = Greeting {
        version: TRANSPORT_VERSION,
        mtu: 1500,
        may_detour: false,
        cookie: NO_COOKIE,
    };
    let request = Request {
        service: SERVICE_ID,
        guid: serial.into(),
        qpn: Qpn::new(serial),
        starting_psn: Psn::new(serial),
        remote_response_timeout: timeout,
        local_response_timeout: timeout,
        retry_count: 7,
        rnr_retry_count: 7,
        max_cm_retries: 8,
        mtu_code: 3,
        path: CmPath {
            local: from,
            remote: to,
            traffic_class: 0,
            hop_limit: 64,
            ack_timeout: timeout,
        },
        private_data: greeting.to_private_data(),
    };
    let message = CmMessage {
        class_version: CmMessage::CLASS_VERSION,
        transaction: serial.into(),
        local_id: serial,
        remote_id: 0,
        body: CmBody::Request(request),
    };
    mad_packet(&message.to_bytes()).into()
}

/// A socket whose every send the kernel cuts into packets of `packet_bytes`.
#[allow(unsafe_code)]
fn train_socket(from: &Host, to: &Node, packet_bytes: usize) -> UdpSocket {
    let socket = from.within(|| UdpSocket::bind((from.addr, 0)).unwrap());
    socket.connect((to.addr(), 16385)).unwrap();
    let size = packet_bytes as libc::c_int;
    let (value, len) = (
        (&raw const size).cast(),
        size_of_val(&size) as libc::socklen_t,
    );
    // SAFETY: the descriptor is open, and `value` points to `len` bytes that outlive the call.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            value,
            len,
        )
    };
    assert_eq!(status, 0);
    socket
}

struct Strays<'a> {
    target: &'a Node,
    kinds: Vec<(Kind<'a>, UdpSocket, u64)>,
    sent: u32,
}

impl<'a> Strays<'a> {
    fn new(from: &Host, target: &'a Node, kinds: &[Kind<'a>]) -> Self {
        let prepare = |&(counter, make): &Kind<'a>| {
            let socket = train_socket(from, target, make(1).len());
            ((counter, make), socket, target.counter(counter))
        };
        Self {
            target,
            kinds: kinds.iter().map(prepare).collect(),
            sent: 0,
        }
    }

    /// How many of each kind the daemon has dealt with.
    fn counts(&self) -> Vec<(&'static str, u64)> {
        let counters = self.target.status().counters;
        let value = |name| counters.iter().find(|it| it.name == name).unwrap().value;
        let kinds = self.kinds.iter();
        kinds
            .map(|&((name, _), _, before)| (name, value(name) - before))
            .collect()
    }

    /// Sends until it has dealt with `total`. What its socket had no room for does not count.
    fn send_until(&mut self, total: u64) {
        while self.counts().iter().map(|(_, count)| count).sum::<u64>() < total {
            assert!(u64::from(self.sent) < 10 * REQUESTS, "{:?}", self.counts());
            for ((_, make), socket, _) in self.kinds.iter().cycle().take(20) {
                let train = (self.sent + 1..).take(TRAIN).map(make);
                socket.send(&train.collect::<Vec<_>>().concat()).unwrap();
                self.sent += TRAIN as u32;
            }
        }
    }
}

fn million_stray_requests(keys: Option<&KeyFile>) {
    let mut network = Network::new(Family::V4);
    let [target, peer, newcomer] = [(); 3].map(|()| start(&network.add_host(), keys, &[]));
    let stranger = network.add_host();
    let tap = Tap::start(peer.host(), target.host());
    let stream = Stream::start_paced(
        &peer,
        &target,
        Sizes::UpTo(2000),
        Duration::from_micros(200),
    );
    // The first packet may be a train of two.
    let mut recorded = tap.next_packet();
    recorded.truncate(rds_proto::roce::ENVELOPE_BYTES);
    assert_eq!(Label::of(&recorded).is_some(), keys.is_some());
    drop(tap);
    stream.advance(200);

    let plain = |serial| plain_request(stranger.addr, target.addr(), serial);
    let replayed = |_| recorded.clone();
    let changed_at = |place: usize, serial: u32| {
        let mut packet = recorded.clone();
        let changes = packet[place..].iter_mut().zip(serial.to_be_bytes());
        changes.for_each(|(byte, change)| *byte ^= change);
        packet
    };
    // An envelope's label has the key's fingerprint at 24, and its salt at 32.
    let (other_key, forged) = (
        |serial| changed_at(24, serial),
        |serial| changed_at(32, serial),
    );
    let kinds: &[Kind<'_>] = match keys {
        None => &[("challenges_sent", &plain)],
        Some(_) => &[
            ("dropped_not_encrypted", &plain),
            ("challenges_sent", &replayed),
            ("dropped_bad_tag", &forged),
            ("dropped_unknown_key", &other_key),
        ],
    };
    let mut strays = Strays::new(&stranger, &target, kinds);
    let memory = || target.daemon.private_memory();
    let (start, stored, before) = (Instant::now(), target.status().store_used_bytes, memory());
    strays.send_until(REQUESTS / 10);
    let (early, received) = (memory(), stream.sink.received());

    let (socket, dialled) = (newcomer.bind(), Instant::now());
    socket.send_to(&[], (target.addr(), 0)).unwrap();
    let mut total = REQUESTS / 10;
    while socket.try_recv_from(&mut []).is_err() {
        total += 1000;
        assert!(total < REQUESTS, "the newcomer was kept out");
        strays.send_until(total);
    }
    let connected = dialled.elapsed();
    strays.send_until(REQUESTS);
    let (after, took, meanwhile) = (memory(), start.elapsed(), stream.sink.received() - received);

    println!(
        "{:?} of {} sent in {took:.1?}; memory {before} before, {early} after a tenth, {after} after \
         all; a newcomer was answered in {connected:.1?}; {meanwhile} datagrams meanwhile, {} checked",
        strays.counts(),
        strays.sent,
        stream.finish()
    );
    assert!(
        strays
            .counts()
            .iter()
            .all(|&(_, count)| count > REQUESTS / 10)
    );
    assert!(meanwhile > 0);
    // Room for the answers of one turn. Four bytes kept for each request would not fit.
    assert!(after.allocated_bytes < before.allocated_bytes + (3 << 20));
    // A burst also brings in more pages of the receive buffers, which were allocated at the start.
    assert!(after.resident_bytes < before.resident_bytes + (6 << 20));
    assert!(target.status().store_used_bytes <= stored + (64 << 10));
    assert_eq!(target.status().sessions.len(), 2);
    let gauges = [
        "channels_open",
        "channels_half_open",
        "channels_in_time_wait",
    ];
    assert_eq!(gauges.map(|name| target.counter(name)), [4, 0, 0]);
    assert_eq!(peer.session_with(&target).connections, 1);
    let log = target.daemon.stderr();
    assert!(log.lines().count() < 20, "{log}");
}

#[test]
#[ignore = "needs root"]
fn million_stray_requests_leave_a_plain_daemon_as_it_was() {
    million_stray_requests(None);
}

#[test]
#[ignore = "needs root"]
fn million_stray_requests_leave_a_keyed_daemon_as_it_was() {
    million_stray_requests(Some(&new_key()));
}

//! A peer that breaks the session protocol loses its connection, and nothing else happens.

use rds_ib::{Endpoint, Event, Hca, ServiceId, SoftHca, Time, UdpLink};
use rds_proto::codec::{Field, Writer};
use rds_proto::datagram::SocketId;
use rds_proto::session::{
    DataFrame, Hello, Role, RunHeader, RunKind, SERVICE_ID, SessionRequest, VERSION,
};
use rds_sock::os::monotonic_nanos;

use crate::support::*;

const PORT: u16 = 4000;

const HELLO: Hello = Hello {
    version: VERSION,
    incarnation: 1,
    session: 1,
    peer_session: 0,
    received: 0,
    settled: 0,
    sent: 0,
    allowance: 0,
};

fn run(kind: RunKind, body_bytes: u16, datagram_bytes: u32) -> DataFrame {
    let (source, pin) = (SocketId::NONE, SocketId::NONE);
    let header = RunHeader {
        kind,
        source_port: 9,
        destination_port: PORT,
        body_bytes,
        datagram_bytes,
        source,
        pin,
    };
    DataFrame::Run { header }
}

/// Sends one message on a new data channel, and returns why the daemon then closed it.
fn complaint_about(here: &Host, frames: &[DataFrame], body: &[u8]) -> String {
    let there = Host::down();
    let addr = there.at(there.config.port);
    let mut peer = SoftHca::new(UdpLink::bind(addr).unwrap(), addr, 1);
    let now = || Time::from_nanos(monotonic_nanos());
    let request = SessionRequest {
        newest_version: VERSION,
        oldest_version: VERSION,
        role: Role::Data,
        attempt: 1,
        cluster: Default::default(),
    };
    let endpoint = Endpoint {
        service: ServiceId(SERVICE_ID),
        private_data: request.to_bytes(),
    };
    let path = peer.resolve_path(now(), here.ip()).unwrap();
    let channel = peer.connect(now(), &endpoint, &path).unwrap();

    let (mut established, mut unsent) = (false, true);
    eventually(|| {
        peer.link_mut().set_readable(0);
        peer.poll(now());
        while let Some(event) = peer.next_event(now()) {
            established |= matches!(event, Event::Established(_));
        }
        if established {
            peer.send(now(), channel, &mut |buffer| {
                let mut out = Writer::new(buffer);
                if std::mem::take(&mut unsent) {
                    frames.iter().for_each(|frame| out.put(frame));
                    out.claim(body.len()).copy_from_slice(body);
                }
                out.written()
            });
        }
        peer.flush(now());
        here.info()
            .sessions
            .into_iter()
            .find(|session| session.peer == addr.ip())?
            .last_error
    })
}

#[test]
fn each_breach_ends_the_connection_with_its_reason_and_delivers_nothing() {
    let here = Host::up();
    let socket = here.bind(PORT);
    let hello = DataFrame::Hello { hello: HELLO };
    let boast = DataFrame::Hello {
        hello: Hello {
            sent: u64::MAX,
            ..HELLO
        },
    };
    let lane = DataFrame::OpenLane {
        port: PORT,
        lane: 1,
    };
    let cases: &[(&[DataFrame], &[u8], &str)] = &[
        (&[lane], &[], "did not begin with a greeting"),
        (&[boast], &[], "more unacknowledged bytes"),
        (&[hello, hello], &[], "greeted twice"),
        (&[hello], &[200], "200 is not a valid data frame type"),
        (&[hello, DataFrame::More], &[], "had not begun"),
        (
            &[
                hello,
                DataFrame::Ack {
                    received: 1,
                    settled: 0,
                },
            ],
            &[],
            "what was not sent",
        ),
        (&[hello, lane, lane], &[], "opened a lane twice"),
        (&[hello, run(RunKind::Whole, 4, 0)], &[0; 4], "not open"),
        (
            &[hello, lane, run(RunKind::Whole, 20_000, 0)],
            &[],
            "more than it had credit for",
        ),
        (
            &[hello, lane, run(RunKind::Whole, 40_000, 0)],
            &[],
            "illegal size",
        ),
        (
            &[hello, lane, run(RunKind::Whole, 4, 0)],
            &[0, 0, 0, 1],
            "cannot be read",
        ),
        (
            &[hello, lane, run(RunKind::First, 4, 1)],
            &[0, 0, 0, 1],
            "too short",
        ),
        (
            &[hello, run(RunKind::Next, 1, 0)],
            &[0],
            "fragment of no datagram",
        ),
        (
            &[
                hello,
                lane,
                DataFrame::Want {
                    port: PORT,
                    limit: u64::MAX,
                },
            ],
            &[],
            "more credit than any datagram",
        ),
    ];
    for (frames, body, reason) in cases {
        let complaint = complaint_about(&here, frames, body);
        assert!(complaint.contains(reason), "{complaint:?} lacks {reason:?}");
    }
    assert_eq!(here.counter("peer_protocol_errors"), cases.len() as u64);
    assert_eq!(here.counter("datagrams_delivered"), 0);
    assert_reaches(&Host::up().bind(0), &socket);
}

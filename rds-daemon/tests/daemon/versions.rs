//! A mismatch of versions names both.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::thread;

use rds_ib::{CloseReason, Endpoint, Event, Hca, ServiceId, SoftHca, Time, UdpLink};
use rds_proto::codec::Field;
use rds_proto::local::{Reply, Request, WAKE_FRAME};
use rds_proto::session::{Rejection, SERVICE_ID};
use rds_sock::os::monotonic_nanos;

use crate::support::*;

#[test]
fn a_daemon_tells_a_client_of_another_local_protocol_its_version_and_logs_both() {
    let host = Host::up();
    let (mut client, mut request) = (RawClient::connect(&host), frame(&Request::Info));
    request[0] = 9;
    client.stream.write_all(&request).unwrap();
    assert_eq!(client.last_words(), WAKE_FRAME);
    assert!(host.log().contains("version 9, and this side version 1"));
}

#[test]
fn a_bind_at_a_daemon_of_another_local_protocol_names_both_versions() {
    let host = Host::down();
    let listener = UnixListener::bind(host.socket_path()).unwrap();
    let error = thread::scope(|scope| {
        scope.spawn(|| {
            let (mut stream, _) = listener.accept().unwrap();
            stream.read_exact(&mut [0; 8]).unwrap();
            stream.write_all(&[9, 0, 0, 0, 0, 0, 0, 0]).unwrap();
        });
        host.try_bind(7).unwrap_err().to_string()
    });
    assert!(
        error.contains("version 9, and this side version 1"),
        "{error}"
    );
}

#[test]
fn a_newer_client_is_given_the_daemons_ring_layout_but_cannot_bring_its_own() {
    let host = Host::up();
    let mut first = RawClient::connect(&host);
    let reply = first.ask(&Request::Bind { port: 7, layout: 9 }, None);
    assert!(matches!(reply, Reply::Bound { layout: 1, .. }));

    let adopt = Request::Adopt {
        addr: host.at(8),
        layout: 9,
    };
    let Reply::Denied(denial) = RawClient::connect(&host).ask(&adopt, first.descriptors.last())
    else {
        panic!("an unknown layout was accepted");
    };
    assert!(
        denial
            .to_string()
            .contains("1 to 1, and this client has version 9")
    );
}

#[test]
fn a_peer_of_another_session_version_is_refused_and_both_directions_name_both() {
    let (here, there) = (Host::up(), Host::down());
    let addr = there.at(there.config.port);
    let mut peer = SoftHca::new(UdpLink::bind(addr).unwrap(), addr, 1);
    let now = || Time::from_nanos(monotonic_nanos());
    let service = ServiceId(SERVICE_ID);
    peer.listen(service);
    let mut private_data = [0; 56];
    private_data[..2].copy_from_slice(&[9, 8]);
    let path = peer.resolve_path(now(), here.ip()).unwrap();
    (peer.connect(
        now(),
        &Endpoint {
            service,
            private_data,
        },
        &path,
    ))
    .unwrap();
    let sender = here.bind(0);
    send(&sender, b"hello", there.at(7));

    let mut answer = None;
    wait_until(|| {
        peer.link_mut().set_readable(0);
        peer.poll(now());
        while let Some(event) = peer.next_event(now()) {
            match event {
                Event::Request { channel, .. } => {
                    let rejection = Rejection::Version {
                        newest: 9,
                        oldest: 8,
                    };
                    peer.reject(now(), channel, &rejection.to_bytes());
                }
                Event::Closed(_, CloseReason::Rejected(why)) => answer = Some(why),
                _ => {}
            }
        }
        peer.flush(now());
        let mut errors = here
            .info()
            .sessions
            .into_iter()
            .flat_map(|session| session.last_error);
        answer.is_some() && errors.any(|error| error.contains("8 to 9, and this host version 1"))
    });
    let ours = Rejection::Version {
        newest: 1,
        oldest: 1,
    };
    assert_eq!(Rejection::from_bytes(&answer.unwrap()), Ok(ours));
    assert!(here.log().contains("8 to 9: this daemon has version 1"));
}

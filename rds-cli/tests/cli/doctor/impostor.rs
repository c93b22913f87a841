//! Peers that no real daemon of this version can be.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rds_ib::{Event, Hca, ServiceId, SoftHca, Time, UdpLink};
use rds_proto::codec::Field;
use rds_proto::mad::{self, CmBody, CmMessage, RejectReason, Subject};
use rds_proto::roce::{Packet, mad_packet};
use rds_proto::session::{Rejection, SERVICE_ID, TrialAnswer, TrialRequest};
use rds_sock::os::monotonic_nanos;
use system_tests::random_loopback;

/// It runs until it is dropped.
pub struct Impostor {
    pub addr: IpAddr,
    _leash: mpsc::Sender<()>,
}

impl Impostor {
    /// `open` takes its address, and gives what it does every millisecond.
    fn start<F: FnMut() + Send + 'static>(open: impl FnOnce(SocketAddr) -> F) -> Self {
        let (addr, (_leash, held)) = (random_loopback(), mpsc::channel());
        let mut turn = open((addr, 16385).into());
        thread::spawn(move || {
            while held.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
                turn();
            }
        });
        Self { addr, _leash }
    }

    pub fn rejecting(rejection: Rejection) -> Self {
        Self::with_adapter(rejection, false)
    }

    pub fn answering_only_trials() -> Self {
        Self::with_adapter(Rejection::Malformed, true)
    }

    fn with_adapter(rejection: Rejection, answers_trials: bool) -> Self {
        Self::start(|addr| {
            let mut hca = SoftHca::new(UdpLink::bind(addr).unwrap(), addr, 1);
            hca.listen(ServiceId(SERVICE_ID));
            move || {
                let now = Time::from_nanos(monotonic_nanos());
                hca.link_mut().set_readable(0);
                hca.poll(now);
                while let Some(event) = hca.next_event(now) {
                    match event {
                        Event::Request {
                            channel,
                            private_data,
                            ..
                        } => match TrialRequest::recognise(&private_data) {
                            Some(_) if answers_trials => hca.accept(now, channel),
                            _ => hca.reject(now, channel, &rejection.to_bytes()),
                        },
                        Event::Message(channel, _) => answer(&mut hca, now, channel),
                        _ => {}
                    }
                }
                hca.flush(now);
            }
        })
    }

    pub fn of_transport_version(version: u8) -> Self {
        Self::start(|addr| {
            let socket = UdpSocket::bind(addr).unwrap();
            socket.set_nonblocking(true).unwrap();
            move || {
                let mut packet = [0; 512];
                if let Ok((len, from)) = socket.recv_from(&mut packet)
                    && let Ok(Packet::Mad(mad)) = Packet::parse(&packet[..len])
                {
                    let request = CmMessage::parse(mad).unwrap();
                    let reason = RejectReason::UNSUPPORTED;
                    let refusal = CmMessage {
                        local_id: 0,
                        remote_id: request.local_id,
                        body: CmBody::Reject(mad::Rejection::new(
                            Subject::Request,
                            reason,
                            &[version],
                        )),
                        ..request
                    };
                    socket
                        .send_to(&mad_packet(&refusal.to_bytes()), from)
                        .unwrap();
                }
            }
        })
    }
}

fn answer(hca: &mut impl Hca, now: Time, channel: rds_ib::ChannelId) {
    let probes = hca.mtu_probes(channel).unwrap_or_default();
    let mut answer = Some(TrialAnswer {
        largest_received: probes.largest_received,
        route_mtu: probes.route_mtu,
    });
    hca.probe_mtu(now, channel, probes.route_mtu);
    hca.send(now, channel, &mut |buffer| {
        answer.take().map_or(0, |answer| {
            buffer[..TrialAnswer::BYTES]
                .copy_from_slice(&answer.to_bytes::<{ TrialAnswer::BYTES }>());
            TrialAnswer::BYTES
        })
    });
}

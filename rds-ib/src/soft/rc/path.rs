//! A queue pair's part in path migration: probes that leave its state alone, and the move itself.

use std::time::Duration;

use rds_proto::roce::{
    ACK_OVERHEAD_BYTES, Bth, Extension, Opcode, Psn, TAG_SURPLUS_BYTES, frame_ack,
};

use super::mtu::MtuSearch;
use super::{QueuePair, payload_bytes};
use crate::Time;
use crate::common::rtt::RoundTrip;
use crate::soft::Resources;
use crate::soft::paths::Way;

/// What a probe carries and its echo returns: microseconds, wrapping.
fn stamp(now: Time) -> u32 {
    (now.as_nanos() / 1_000) as u32
}

impl QueuePair {
    /// Since when the peer has owed an acknowledgement and sent none.
    pub fn unanswered_since(&self) -> Option<Time> {
        self.sender.unanswered_since()
    }

    pub fn newest_acked(&self) -> u64 {
        self.sender.newest_acked()
    }

    /// When an immediate answer along the current path is overdue.
    pub fn timeout(&self) -> Duration {
        self.sender.rtt().timeout()
    }

    /// Has the next flush send a packet that asks for an answer.
    pub fn ping(&mut self) {
        self.ping_due = true;
    }

    pub fn probe_path(&mut self, now: Time, way: Way, resources: &mut Resources) {
        resources.counters.path_probes_sent += 1;
        let probe = Extension {
            path_probe: true,
            newest_packet: stamp(now),
            ..Extension::default()
        };
        self.send_path_packet(way, probe, resources);
    }

    pub fn echo_probe(&mut self, way: Way, probe: &Extension, resources: &mut Resources) {
        let echo = Extension {
            path_echo: true,
            newest_packet: probe.newest_packet,
            ..Extension::default()
        };
        self.send_path_packet(way, echo, resources);
    }

    /// How long ago the probe left that this echo answers.
    pub fn echo_age(now: Time, echo: &Extension) -> Duration {
        Duration::from_micros(stamp(now).wrapping_sub(echo.newest_packet).into())
    }

    fn send_path_packet(&mut self, way: Way, mut extension: Extension, resources: &mut Resources) {
        // A real number, so that a restarted peer's reset can quote it.
        extension.packet_number = self.sender.take_packet_number();
        let bth = Bth::new(Opcode::RC_ACKNOWLEDGE, self.peer_qpn, Psn::new(0));
        let mut room = [0; ACK_OVERHEAD_BYTES + TAG_SURPLUS_BYTES];
        let packet = &mut room[..ACK_OVERHEAD_BYTES + self.trailer.surplus_bytes()];
        frame_ack(packet, bth, 0, extension, &[]);
        (self.trailer).seal(packet, bth, &resources.tap, way.outward(false));
        resources
            .outbox
            .push_copy(&way, packet, &mut resources.counters);
    }

    /// Goes on along `way`, with nothing assumed of it but its `round_trip` if that is known.
    /// Returns false if a message that must still be sent is too big for it.
    pub fn migrate(
        &mut self,
        now: Time,
        way: Way,
        mtu: usize,
        max_mtu: usize,
        round_trip: Option<Duration>,
    ) -> bool {
        let packet_bytes = payload_bytes(way, mtu);
        let rtt = RoundTrip::new(round_trip.unwrap_or(self.sender.rtt().smoothed));
        self.way = way;
        self.mtu = MtuSearch::new(now, packet_bytes, payload_bytes(way, max_mtu));
        self.receiver.on_mtu_probe(0);
        self.migrations += 1;
        self.sender.restart(now, rtt, packet_bytes) <= packet_bytes
    }
}

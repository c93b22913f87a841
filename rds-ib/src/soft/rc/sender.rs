//! The requester's half of a queue pair: what to send, when, and when to give up.

use std::time::Duration;

use rds_proto::roce::{AckRanges, Extension, Psn};

use super::Failure;
use super::congestion::Cubic;
use super::host_queue::HostQueue;
use super::loss::{LossDetector, Transmission};
use super::pacer::Pacer;
use super::send_queue::{Fate, Message, SendQueue};
use crate::common::pool::Pool;
use crate::common::rtt::RoundTrip;
use crate::limits::{
    ACK_DELAY, BLACK_HOLE_LOSSES, BLACK_HOLE_TIME, ECN_PAUSE, ECN_SUSPECT_LOSSES,
    MAX_RETRY_INTERVAL, MAX_SILENCE, MIN_PROBES, TURN_BYTES,
};
use crate::soft::counters::{Counters, DropReason};
use crate::time::earlier;
use crate::{SendStatus, Time};

/// Silence after which the congestion window is no longer believed: Linux TCP's least timeout.
const OUTAGE: Duration = Duration::from_millis(200);
/// A channel idle for this long gives back the bookkeeping of a window above this size.
const SHRINK_AFTER: Duration = Duration::from_secs(1);
const SHRINK_ABOVE_PACKETS: u64 = 64;

/// Probes that have had no answer.
#[derive(Debug, Default)]
struct Silence {
    probes: u32,
    /// The sum of their timeouts. Unlike the clock, it stands still while this process does.
    waited: Duration,
}

/// The oldest message, while it keeps being lost and later packets arrive.
#[derive(Debug)]
struct Suspect {
    index: u64,
    since: Time,
    losses: u32,
}

/// A message to put on the wire.
#[derive(Debug)]
pub struct Outgoing {
    pub message: Message,
    pub psn: Psn,
    pub ack_request: bool,
}

#[derive(Debug)]
pub struct Sender {
    queue: SendQueue,
    first_psn: Psn,
    first_packet: u64,
    next_packet: u64,
    /// The highest packet number that the peer has reported.
    newest_acked: u64,
    congestion_marks: u16,
    rtt: RoundTrip,
    congestion: Cubic,
    host_queue: HostQueue,
    pacer: Pacer,
    loss: LossDetector,
    /// When the last SEND left, and whether it asked for an immediate acknowledgement.
    last_sent: (Time, bool),
    /// Since when data has awaited any word. Unlike a probe's timer, new messages do not put it off.
    unanswered_since: Time,
    silence: Silence,
    /// What the adapter's lateness added to each wait for an answer, as of the last SEND.
    pub slack: Duration,
    probe_due: bool,
    /// The first retransmission after a reduction does not wait for the window.
    may_exceed_window: bool,
    suspect: Option<Suspect>,
    /// Some paths drop ECN-capable packets, so a suspect is first tried without.
    ecn_paused_until: Time,
    /// The consumer was told `Blocked`, and is owed `Writable`.
    blocked: bool,
    paced_until: Option<Time>,
    out_of_buffers: bool,
    /// What the consumer wrote since the last flush.
    turn_bytes: usize,
    /// Messages below this were first sent along an earlier path.
    moved_until: u64,
    has_grown: bool,
    retransmissions: u64,
}

impl Sender {
    pub fn new(
        now: Time,
        first_psn: Psn,
        first_packet: u64,
        rtt: RoundTrip,
        packet_bytes: usize,
        trailer_surplus_bytes: usize,
    ) -> Self {
        Self {
            queue: SendQueue::new(trailer_surplus_bytes),
            first_psn,
            first_packet,
            next_packet: first_packet,
            newest_acked: first_packet - 1,
            congestion_marks: 0,
            rtt,
            congestion: Cubic::new(packet_bytes),
            host_queue: HostQueue::default(),
            pacer: Pacer::new(now),
            loss: LossDetector::default(),
            last_sent: (now, false),
            unanswered_since: now,
            silence: Silence::default(),
            slack: Duration::ZERO,
            probe_due: false,
            may_exceed_window: false,
            suspect: None,
            ecn_paused_until: Time::ZERO,
            blocked: false,
            paced_until: None,
            out_of_buffers: false,
            turn_bytes: 0,
            moved_until: 0,
            has_grown: false,
            retransmissions: 0,
        }
    }

    /// Forgets all that was learned of the path, and sends again what the old one may have lost.
    /// Returns the length of the largest packet still to be sent.
    pub fn restart(&mut self, now: Time, rtt: RoundTrip, packet_bytes: usize) -> usize {
        self.rtt = rtt;
        self.congestion = Cubic::new(packet_bytes);
        self.host_queue = HostQueue::default();
        self.pacer = Pacer::new(now);
        self.loss = LossDetector::default();
        self.last_sent = (now, true);
        self.unanswered_since = now;
        self.silence = Silence::default();
        (self.probe_due, self.suspect, self.paced_until) = (false, None, None);
        self.ecn_paused_until = Time::ZERO;
        self.moved_until = self.queue.transmitted().end;
        self.queue.rewind()
    }

    pub fn unanswered_since(&self) -> Option<Time> {
        (!self.queue.transmitted().is_empty()).then_some(self.unanswered_since)
    }

    pub fn newest_acked(&self) -> u64 {
        self.newest_acked
    }

    pub fn rtt(&self) -> &RoundTrip {
        &self.rtt
    }

    pub fn window_bytes(&self) -> usize {
        self.congestion.window_bytes()
    }

    pub fn retransmissions(&self) -> u64 {
        self.retransmissions
    }

    pub fn is_ecn_capable(&self, now: Time) -> bool {
        self.ecn_paused_until <= now
    }

    pub fn set_packet_bytes(&mut self, packet_bytes: usize) {
        self.congestion.set_packet_bytes(packet_bytes);
    }

    #[inline]
    pub fn take_packet_number(&mut self) -> u64 {
        self.next_packet += 1;
        self.next_packet - 1
    }

    pub fn has_sent(&self, packet_number: u64) -> bool {
        (self.first_packet..self.next_packet).contains(&packet_number)
    }

    pub fn limit_host_queue(&mut self, queued_bytes: impl FnOnce() -> usize) {
        let window = self.congestion.window_bytes();
        if let Some(reduced) = self
            .host_queue
            .reduced_window(window, &self.rtt, queued_bytes)
        {
            self.congestion.reduce_to(reduced);
        }
    }

    /// Takes messages from the consumer, up to `turn_limit` bytes between flushes.
    pub fn write(
        &mut self,
        now: Time,
        packet_bytes: usize,
        turn_limit: usize,
        pool: &mut Pool,
        counters: &mut Counters,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        let window = self.congestion.window_bytes();
        let rate = self.congestion.pacing_rate(&self.rtt);
        let batch = self.congestion.batch_bytes(&self.rtt).max(2 * packet_bytes);
        let allowance = self.pacer.allowance(now, rate, batch);
        let mut written = 0;
        let mut paced = false;
        self.out_of_buffers = false;
        self.blocked = loop {
            if self.queue.unacknowledged_bytes() + packet_bytes > window {
                self.congestion
                    .on_limited(self.next_packet + self.queue.unsent_count());
                break true;
            }
            if written + packet_bytes > allowance {
                self.congestion
                    .on_limited(self.next_packet + self.queue.unsent_count());
                paced = true;
                break true;
            }
            if self.turn_bytes + written >= turn_limit {
                break true;
            }
            if !self.queue.has_room(pool, packet_bytes) {
                counters.send_pool_waits += 1;
                self.out_of_buffers = true;
                break true;
            }
            match self.queue.push(pool, packet_bytes, fill) {
                Some(bytes) => written += bytes,
                None => break false,
            }
        };
        self.turn_bytes += written;
        self.pacer.spend(written);
        self.paced_until = paced.then(|| self.pacer.ready_at());
        if self.blocked {
            SendStatus::Blocked
        } else {
            SendStatus::Drained
        }
    }

    pub fn turn_bytes(&self) -> usize {
        self.turn_bytes
    }

    /// Whether a consumer that was blocked can now write. True once for each block.
    pub fn take_writable(&mut self, packet_bytes: usize, pool: &Pool) -> bool {
        let writable = self.blocked
            && self.paced_until.is_none()
            && self.turn_bytes == 0
            && self.queue.unacknowledged_bytes() + self.congestion.batch_bytes(&self.rtt)
                <= self.congestion.window_bytes()
            && self.queue.has_room(pool, packet_bytes);
        self.blocked &= !writable;
        writable
    }

    pub fn has_outgoing(&self) -> bool {
        self.probe_due || self.queue.unsent_count() > 0 || self.may_retransmit()
    }

    fn may_retransmit(&self) -> bool {
        self.queue.has_lost()
            && (self.may_exceed_window
                || self.queue.in_flight_bytes() < self.congestion.window_bytes())
    }

    /// Whether a small packet should go with the probe: if only it arrives, size or ECN is the
    /// trouble.
    pub fn wants_ping(&self) -> bool {
        self.probe_due && (self.silence.probes > 1 || self.suspect.is_some())
    }

    /// Passes `emit` all that may be sent now: a probe, retransmissions, then new messages.
    #[inline]
    pub fn transmit(&mut self, now: Time, counters: &mut Counters, mut emit: impl FnMut(Outgoing)) {
        let mut resent_bytes = 0;
        while resent_bytes < TURN_BYTES
            && let Some(index) = self.next_retransmission()
        {
            let outgoing = self.launch(now, index, true);
            resent_bytes += outgoing.message.span.len();
            self.retransmissions += 1;
            counters.retransmissions += 1;
            emit(outgoing);
        }
        self.pacer.spend(resent_bytes);
        // What an earlier path left fills the new window, which must grow as it would for new data.
        if resent_bytes > 0 && self.queue.transmitted().start < self.moved_until {
            self.congestion.on_limited(self.next_packet);
        }

        // A sender that may soon have to stop cannot wait for a delayed acknowledgement.
        let pressed = self.out_of_buffers
            || 2 * self.queue.unacknowledged_bytes() >= self.congestion.window_bytes();
        if self.queue.transmitted().is_empty() {
            self.unanswered_since = now;
        }
        while let Some(index) = self.queue.next_unsent() {
            emit(self.launch(now, index, pressed && self.queue.unsent_count() == 0));
        }
        self.turn_bytes = 0;
        let kept = self.queue.transmitted();
        self.has_grown |= kept.end - kept.start > SHRINK_ABOVE_PACKETS;
    }

    fn next_retransmission(&mut self) -> Option<u64> {
        if std::mem::take(&mut self.probe_due) {
            return self.queue.transmitted().next();
        }
        let index = self.may_retransmit().then(|| self.queue.next_lost())?;
        self.may_exceed_window = false;
        index
    }

    #[inline]
    fn launch(&mut self, now: Time, index: u64, ack_request: bool) -> Outgoing {
        let packet_number = self.take_packet_number();
        self.loss.on_sent(Transmission {
            packet_number,
            index,
            sent_at: now,
        });
        // New messages do not put off the probes of a peer that has gone silent.
        if self.silence.probes == 0 {
            self.last_sent = (now, ack_request);
        }
        Outgoing {
            message: self.queue.mark_sent(index, packet_number),
            psn: self.first_psn.advance(index as u32),
            ack_request,
        }
    }

    /// Takes in the acknowledgement that every packet carries.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Time,
        ack: &Extension,
        ranges: AckRanges<'_>,
        pool: &mut Pool,
        counters: &mut Counters,
    ) -> Result<(), DropReason> {
        let kept = self.queue.transmitted();
        if kept.is_empty() {
            return Ok(());
        }
        let advance = ack
            .expected_psn
            .offset_from(self.first_psn.advance(kept.start as u32));
        let expected = kept.start.checked_add_signed(advance.into());
        let expected = expected.ok_or(DropReason::InvalidAck)?;
        let listed = ranges
            .iter()
            .map(|range| u64::from(range.missing) + u64::from(range.received));
        let listed_until = expected + listed.sum::<u64>();
        if listed_until > kept.end {
            return Err(DropReason::InvalidAck);
        }
        // Until the peer has had a packet it reports 0, which reads as one from before the first.
        let age = (self.next_packet as u32).wrapping_sub(ack.newest_packet);
        let newest = self.next_packet.saturating_sub(age.into());
        let newest = if self.has_sent(newest) { newest } else { 0 };
        let is_news = newest > self.newest_acked;
        if !is_news && advance <= 0 && ranges.is_empty() {
            return Ok(());
        }

        if is_news {
            self.on_word(now, newest, ack, counters);
        }
        let (mut packets, mut bytes, mut oldest) = (0, 0, None);
        let mut end = expected;
        let selective = ranges.iter().map(|range| {
            let start = end + u64::from(range.missing);
            end = start + u64::from(range.received);
            start.max(kept.start)..end
        });
        for index in (kept.start..expected).chain(selective.flatten()) {
            let Some(message) = self.queue.acknowledge(index, pool) else {
                continue;
            };
            packets += 1;
            bytes += message.span.len();
            oldest.get_or_insert(message.packet_number);
            // Which path it arrived by is not known, so it says nothing of this one's order.
            if index < self.moved_until {
                continue;
            }
            // It was given up on, yet no retransmission can have arrived: the original did.
            if message.declared_lost
                && (message.fate == Fate::Lost || message.packet_number > newest)
            {
                counters.spurious_retransmissions += u64::from(message.fate != Fate::Lost);
                self.loss.on_reordering();
                self.congestion.on_spurious_loss();
            } else if self.loss.was_overtaken(index, message.packet_number) {
                self.loss.on_reordering();
            }
        }
        self.queue.trim();
        if let Some(oldest) = oldest {
            self.congestion
                .on_acked(now, oldest, packets, bytes, &self.rtt);
            self.host_queue.on_acked(now, bytes, &self.rtt);
            let first_kept = self.queue.transmitted().start;
            self.suspect.take_if(|suspect| suspect.index < first_kept);
        }
        if !ack.incomplete {
            self.loss.on_listing(newest, u64::MAX);
        } else if !ranges.is_empty() {
            self.loss.on_listing(newest, listed_until);
        }
        self.detect_losses(now, counters);
        Ok(())
    }

    /// The peer has had a packet that it had not reported.
    fn on_word(&mut self, now: Time, newest: u64, ack: &Extension, counters: &mut Counters) {
        self.newest_acked = newest;
        self.unanswered_since = now;
        if self.silence.waited >= OUTAGE && self.silence.probes > 2 {
            self.congestion.on_outage(self.next_packet);
        }
        let was_overdue = std::mem::take(&mut self.silence).probes > 0;
        if ack.ack_delay_micros != u16::MAX
            && let Some(sent_at) = self.loss.sent_at(newest)
        {
            let ack_delay = Duration::from_micros(ack.ack_delay_micros.into());
            if was_overdue {
                self.rtt.sample_overdue(now - sent_at, ack_delay);
            } else {
                self.rtt.sample(now - sent_at, ack_delay);
            }
        }
        if ack.congestion_marks != self.congestion_marks {
            self.congestion_marks = ack.congestion_marks;
            let reduced = self.congestion.on_congestion(newest, self.next_packet);
            counters.congestion_events += u64::from(reduced);
        }
    }

    fn detect_losses(&mut self, now: Time, counters: &mut Counters) {
        while let Some(lost) = self.loss.next_lost(now, &self.queue, &self.rtt) {
            self.queue.mark_lost(lost.index);
            if self
                .congestion
                .on_lost(lost.packet_number, self.next_packet, &self.rtt)
            {
                counters.congestion_events += 1;
                self.may_exceed_window = true;
            }
            if lost.index == self.queue.transmitted().start {
                let suspect = self.suspect.get_or_insert(Suspect {
                    index: lost.index,
                    since: now,
                    losses: 0,
                });
                suspect.losses = suspect.losses.saturating_add(1);
                if suspect.losses == ECN_SUSPECT_LOSSES {
                    counters.ecn_pauses += 1;
                    self.ecn_paused_until = now + ECN_PAUSE;
                }
            }
        }
    }

    fn probe_interval(&self) -> Duration {
        let (_, ack_requested) = self.last_sent;
        let first = self.rtt.timeout()
            + if ack_requested {
                Duration::ZERO
            } else {
                ACK_DELAY
            };
        let backed_off = first.saturating_mul(1 << self.silence.probes.min(16));
        backed_off.min(MAX_RETRY_INTERVAL.max(first))
    }

    fn probe_at(&self) -> Option<Time> {
        (!self.queue.transmitted().is_empty())
            .then(|| self.last_sent.0 + self.probe_interval() + self.slack)
    }

    pub fn deadline(&self) -> Option<Time> {
        let shrink_at = self.has_grown.then(|| self.last_sent.0 + SHRINK_AFTER);
        earlier(
            self.probe_at().or(shrink_at),
            earlier(self.loss.check_at(), self.paced_until),
        )
    }

    pub fn on_timer(&mut self, now: Time, counters: &mut Counters) -> Result<(), Failure> {
        self.paced_until.take_if(|until| *until <= now);
        // Only then: it forgets what probes have superseded, and a slow answer must find its packet.
        if self.loss.check_at().is_some_and(|at| at <= now) {
            self.detect_losses(now, counters);
        }
        match self.probe_at() {
            Some(probe_at) if probe_at <= now => {
                self.silence.waited += self.probe_interval();
                self.silence.probes += 1;
                if self.silence.waited >= MAX_SILENCE && self.silence.probes > MIN_PROBES {
                    return Err(Failure::Silence);
                }
                counters.tail_loss_probes += 1;
                self.probe_due = true;
                self.last_sent = (now, true);
            }
            None if self.has_grown && self.last_sent.0 + SHRINK_AFTER <= now => {
                self.queue.shrink();
                self.loss.shrink();
                self.has_grown = false;
            }
            _ => {}
        }
        Ok(())
    }

    /// The size of a packet that is lost again and again while others arrive.
    pub fn vanishing_bytes(&self, now: Time) -> Option<usize> {
        let suspect = self.suspect.as_ref()?;
        let convicted =
            suspect.losses >= BLACK_HOLE_LOSSES && now - suspect.since >= BLACK_HOLE_TIME;
        Some(
            self.queue
                .get(suspect.index)
                .filter(|_| convicted)?
                .span
                .len(),
        )
    }

    pub fn release(&mut self, pool: &mut Pool) {
        self.queue.release(pool);
    }
}

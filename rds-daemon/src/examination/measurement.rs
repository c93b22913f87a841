//! The second stage of a trial: rounds of question and answer, which find out whether large packets
//! pass. Where the carrier has MTU probes, some go ahead of each message. Elsewhere the second round
//! is itself large.

use std::time::Duration;

use rds_ib::{ChannelId, CloseReason, Hca, MtuProbes, Time};
use rds_proto::codec::Field;
use rds_proto::local::{Contact, Obstacle, PacketSizes};
use rds_proto::session::{TrialAnswer, TrialQuestion};

use super::size_search::SizeSearch;
use super::{Outcome, contact, send, send_probes};
use crate::limits::{EXAMINATION_MEASURE_TIME, MAX_TRIAL_ROUNDS, STALL_ROUND_TRIPS, STALL_TIME};

#[derive(Debug)]
pub(super) struct Measurement {
    pub channel: ChannelId,
    deadline: Time,
    asked_at: Time,
    awaits_answer: bool,
    answer: Option<TrialAnswer>,
    rounds: u32,
    outward: SizeSearch,
    inward: SizeSearch,
    /// The outcome if nothing more is heard.
    so_far: Option<Contact>,
    closed: Option<CloseReason>,
}

impl Measurement {
    pub fn new(now: Time, channel: ChannelId) -> Self {
        Self {
            channel,
            deadline: now + EXAMINATION_MEASURE_TIME,
            asked_at: now,
            awaits_answer: false,
            answer: None,
            rounds: 0,
            outward: SizeSearch::default(),
            inward: SizeSearch::default(),
            so_far: None,
            closed: None,
        }
    }

    pub fn on_message(&mut self, message: &[u8]) {
        if self.awaits_answer {
            self.answer = TrialAnswer::from_bytes(message).ok();
        }
    }

    pub fn on_closed(&mut self, reason: CloseReason) {
        self.closed = Some(reason);
    }

    pub fn step(&mut self, now: Time, hca: &mut impl Hca) -> Option<Outcome> {
        match self.closed {
            Some(CloseReason::RetriesExceeded) => return Some(self.give_up(now)),
            Some(reason) => return Some(Err(Obstacle::Other(reason.to_string()))),
            None => {}
        }
        // This looks at the route, which a step that only waits has no need of.
        let only_waits = self.awaits_answer && self.answer.is_none();
        let probes = (!only_waits)
            .then(|| hca.mtu_probes(self.channel))
            .flatten();
        if let Some(answer) = self.answer.take() {
            (self.awaits_answer, self.rounds) = (false, self.rounds + 1);
            let (packets, is_final) = self.judge(hca, probes, answer);
            self.so_far = Some(contact(hca, self.channel, packets));
            if is_final || self.rounds >= MAX_TRIAL_ROUNDS {
                return self.so_far.map(Ok);
            }
        }
        if now >= self.deadline {
            return Some(self.give_up(now));
        }
        if !self.awaits_answer {
            self.ask(now, hca, probes);
        }
        None
    }

    fn ask(&mut self, now: Time, hca: &mut impl Hca, probes: Option<MtuProbes>) {
        let so_far = self.so_far.map(|contact| contact.packets);
        let question = TrialQuestion {
            probe_mtu: self.inward.candidate().unwrap_or(0),
            padded: matches!(so_far, Some(PacketSizes::Stalled { .. })),
        };
        self.awaits_answer = send(hca, now, self.channel, &question, question.padded);
        self.asked_at = now;
        if self.awaits_answer {
            let mtu = self.outward.candidate().unwrap_or(0);
            send_probes(hca, now, self.channel, probes, mtu);
        }
    }

    /// What the rounds so far show, and whether more would add nothing.
    fn judge(
        &mut self,
        hca: &impl Hca,
        probes: Option<MtuProbes>,
        answer: TrialAnswer,
    ) -> (PacketSizes, bool) {
        let Some(probes) = probes else {
            let mtu = hca.channel_stats(self.channel).unwrap_or_default().mtu;
            return match self.rounds {
                1 => (PacketSizes::Stalled { route_mtu: mtu }, false),
                _ => (PacketSizes::Whole { mtu }, true),
            };
        };
        // A session starts with the smaller of the two.
        let route_mtu = probes.route_mtu.min(answer.route_mtu);
        self.outward.note_round(answer.largest_received, route_mtu);
        self.inward.note_round(probes.largest_received, route_mtu);
        let searches = [&self.outward, &self.inward];
        let packets = if searches.iter().all(|search| search.is_whole()) {
            PacketSizes::Whole { mtu: route_mtu }
        } else if searches.iter().any(|search| search.is_cut()) {
            PacketSizes::Cut {
                route_mtu,
                outward: self.outward.largest_passed(),
                inward: self.inward.largest_passed(),
            }
        } else {
            PacketSizes::Untested
        };
        (packets, searches.iter().all(|search| search.is_over()))
    }

    fn give_up(&self, now: Time) -> Outcome {
        let silence = || Obstacle::Other("it took the call, then said nothing".into());
        let mut contact = self.so_far.ok_or_else(silence)?;
        // On a long or lossy path, the large message may only be late.
        let round_trips = Duration::from_micros(contact.round_trip_us) * STALL_ROUND_TRIPS;
        if matches!(contact.packets, PacketSizes::Stalled { .. })
            && now - self.asked_at < round_trips.max(STALL_TIME)
        {
            contact.packets = PacketSizes::Untested;
        }
        Ok(contact)
    }
}

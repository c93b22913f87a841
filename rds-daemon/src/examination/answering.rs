//! The callee's side of trials. Each gets one answer a step, for a limited time.

use std::collections::BTreeMap;

use rds_ib::{ChannelId, Hca, Time};
use rds_proto::codec::Field;
use rds_proto::session::{TrialAnswer, TrialQuestion};

use super::{send, send_probes};
use crate::limits::{MAX_ANSWERED_TRIALS, MAX_TRIAL_ROUNDS, TRIAL_ANSWER_TIME};

#[derive(Debug)]
struct Trial {
    accepted_at: Time,
    question: Option<TrialQuestion>,
    rounds: u32,
}

#[derive(Debug, Default)]
pub(super) struct Answering(BTreeMap<ChannelId, Trial>);

impl Answering {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn owns(&self, channel: ChannelId) -> bool {
        self.0.contains_key(&channel)
    }

    /// Returns whether the oldest had to make way.
    pub fn accept(&mut self, now: Time, hca: &mut impl Hca, channel: ChannelId) -> bool {
        let is_full = self.0.len() >= MAX_ANSWERED_TRIALS;
        if is_full
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, trial)| trial.accepted_at)
        {
            self.0.remove(&oldest);
            hca.disconnect(now, oldest);
        }
        let trial = Trial {
            accepted_at: now,
            question: None,
            rounds: 0,
        };
        self.0.insert(channel, trial);
        hca.accept(now, channel);
        is_full
    }

    pub fn on_message(&mut self, channel: ChannelId, message: &[u8]) {
        if let Some(trial) = self.0.get_mut(&channel) {
            trial.question = TrialQuestion::from_bytes(message).ok();
        }
    }

    pub fn on_closed(&mut self, channel: ChannelId) {
        self.0.remove(&channel);
    }

    pub fn step(&mut self, now: Time, hca: &mut impl Hca) {
        self.0.retain(|&channel, trial| {
            if now - trial.accepted_at >= TRIAL_ANSWER_TIME {
                hca.disconnect(now, channel);
                return false;
            }
            if let Some(question) = trial.question.filter(|_| trial.rounds < MAX_TRIAL_ROUNDS) {
                let probes = hca.mtu_probes(channel).unwrap_or_default();
                let answer = TrialAnswer {
                    largest_received: probes.largest_received,
                    route_mtu: probes.route_mtu,
                };
                if send(hca, now, channel, &answer, question.padded) {
                    send_probes(hca, now, channel, question.probe_mtu);
                    (trial.question, trial.rounds) = (None, trial.rounds + 1);
                }
            }
            true
        });
    }
}

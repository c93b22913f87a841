//! The callee's side of trials. They take turns to be answered, each for a limited time.

use std::collections::BTreeMap;

use rds_ib::{ChannelId, Hca, Time};
use rds_proto::codec::Field;
use rds_proto::session::{TrialAnswer, TrialQuestion};

use super::{send, send_probes};
use crate::limits::{
    MAX_ANSWERED_TRIALS, MAX_TRIAL_ROUNDS, TRIAL_ANSWER_TIME, TRIAL_ANSWERS_PER_STEP,
};

#[derive(Debug)]
struct Trial {
    accepted_at: Time,
    /// When it last had its turn.
    served_at: Time,
    question: Option<TrialQuestion>,
    rounds: u32,
}

impl Trial {
    fn answer(&mut self, now: Time, hca: &mut impl Hca, channel: ChannelId) {
        let Some(question) = self.question else {
            return;
        };
        self.served_at = now;
        let probes = hca.mtu_probes(channel);
        let answer = TrialAnswer {
            largest_received: probes.map_or(0, |probes| probes.largest_received),
            route_mtu: probes.map_or(0, |probes| probes.route_mtu),
        };
        if send(hca, now, channel, &answer, question.padded) {
            send_probes(hca, now, channel, probes, question.probe_mtu);
            (self.question, self.rounds) = (None, self.rounds + 1);
        }
    }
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
            served_at: now,
            question: None,
            rounds: 0,
        };
        self.0.insert(channel, trial);
        hca.accept(now, channel);
        is_full
    }

    pub fn on_message(&mut self, channel: ChannelId, message: &[u8]) {
        if let Some(trial) = self.0.get_mut(&channel)
            && trial.rounds < MAX_TRIAL_ROUNDS
        {
            trial.question = TrialQuestion::from_bytes(message).ok();
        }
    }

    pub fn on_closed(&mut self, channel: ChannelId) {
        self.0.remove(&channel);
    }

    /// Each answer costs a look at the route and two large packets, so a step gives only a few.
    pub fn step(&mut self, now: Time, hca: &mut impl Hca) {
        let is_over = |_: &_, trial: &mut Trial| now - trial.accepted_at >= TRIAL_ANSWER_TIME;
        for (channel, _) in self.0.extract_if(.., is_over) {
            hca.disconnect(now, channel);
        }
        let trials = self.0.iter_mut();
        let mut asking = Vec::from_iter(trials.filter(|(_, trial)| trial.question.is_some()));
        asking.sort_by_key(|(_, trial)| trial.served_at);
        for (&channel, trial) in asking.into_iter().take(TRIAL_ANSWERS_PER_STEP) {
            trial.answer(now, hca, channel);
        }
    }
}

//! The questions that have no answer yet, and the answers on their way to the sockets.

use std::collections::{BTreeMap, VecDeque};

use rds_proto::datagram::SocketId;
use rds_proto::local::question::{Answer, Question};
use rds_sock::shared::SharedMemory;

use crate::host::{Asker, Host};
use crate::limits::MAX_OPEN_QUESTIONS;
use crate::store::StoreMemory;

#[derive(Debug, Default)]
pub(super) struct Waiting {
    /// Each asker's latest ticket. A socket that asks again has given up on the one before.
    askers: BTreeMap<Question, BTreeMap<SocketId, u64>>,
    counts: BTreeMap<SocketId, usize>,
    /// How many of the questions are for a host, and not for the master.
    for_hosts: usize,
    answers: VecDeque<(Asker, Answer)>,
    /// What goes with `NoMaster`.
    pub explanation: String,
}

fn is_for_host(question: &Question) -> bool {
    matches!(question, Question::FindServiceAt { .. })
}

impl Waiting {
    pub fn is_full_for(&self, socket: SocketId) -> bool {
        self.counts.get(&socket) >= Some(&MAX_OPEN_QUESTIONS)
    }

    /// Whether an answer for it is still to come.
    pub fn is_asking(&self, socket: SocketId) -> bool {
        self.counts.contains_key(&socket)
    }

    pub fn askers(&self, question: &Question) -> impl Iterator<Item = SocketId> {
        self.askers
            .get(question)
            .into_iter()
            .flat_map(|askers| askers.keys().copied())
    }

    pub fn has(&self, question: &Question) -> bool {
        self.askers.contains_key(question)
    }

    #[inline]
    pub fn awaits_master(&self) -> bool {
        self.askers.len() > self.for_hosts
    }

    pub fn for_master(&self) -> Vec<Question> {
        let questions = self.askers.keys().copied();
        questions
            .filter(|question| !is_for_host(question))
            .collect()
    }

    pub fn add(&mut self, asker: Asker, question: Question, answer: Option<Answer>) {
        if let Some(answer) = answer {
            return self.answers.push_back((asker, answer));
        }
        self.for_hosts += usize::from(is_for_host(&question) && !self.has(&question));
        let askers = self.askers.entry(question).or_default();
        if askers.insert(asker.socket, asker.ticket).is_none() {
            *self.counts.entry(asker.socket).or_default() += 1;
        }
    }

    pub fn answer_all(&mut self, question: Question, answer: Answer) {
        while let Some((&socket, _)) = self
            .askers
            .get(&question)
            .and_then(BTreeMap::first_key_value)
        {
            self.answer(question, socket, answer);
        }
    }

    /// Answers one socket, if it is asking.
    pub fn answer(&mut self, question: Question, socket: SocketId, answer: Answer) {
        let Some(askers) = self.askers.get_mut(&question) else {
            return;
        };
        let Some(ticket) = askers.remove(&socket) else {
            return;
        };
        if askers.is_empty() {
            self.askers.remove(&question);
            self.for_hosts -= usize::from(is_for_host(&question));
        }
        match self.counts.get_mut(&socket) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.counts.remove(&socket)),
        }
        self.answers.push_back((Asker { socket, ticket }, answer));
    }

    pub fn forget(&mut self, socket: SocketId) {
        if self.is_asking(socket) {
            // A closed socket has no ring, so these go nowhere.
            for question in self.askers.keys().copied().collect::<Vec<_>>() {
                self.answer(question, socket, Answer::Done);
            }
        }
    }

    /// Puts the answers in their sockets' rings. If the store is full, its retry timer brings a turn.
    #[inline]
    pub fn deliver<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        while let Some(&(asker, answer)) = self.answers.front() {
            let explanation = match answer {
                Answer::NoMaster => &self.explanation,
                _ => "",
            };
            if host.answer(asker, answer, explanation).is_err() {
                host.note_store_full();
                return;
            }
            self.answers.pop_front();
        }
    }
}

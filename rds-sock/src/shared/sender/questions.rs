//! Questions to the directory: those that await an answer, and the names that are resolved.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rds_proto::codec::Field;
use rds_proto::local::question::{
    Answer, AnswerRecord, Holding, MAX_EXPLANATION_BYTES, Question, QuestionRecord,
};
use rds_proto::local::record::SendTag;

use super::Sender;
use crate::shared::layout::{self, MAX_NAMES};
use crate::shared::{Record, SharedMemory, Threshold};

#[derive(Clone, Copy, Debug)]
struct Progress {
    stage: Stage,
    /// The last answer was out of date before it was used. The next is used once even so, or names
    /// that keep changing could keep a send from ever being made.
    is_overdue: bool,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// It is lost if the socket has attached again since.
    Asked {
        ticket: u64,
        attachments: u64,
    },
    Answered(AnswerRecord),
    Used(AnswerRecord),
}

#[derive(Debug, Default)]
pub(super) struct Questions {
    progress: BTreeMap<Question, Progress>,
    by_ticket: BTreeMap<u64, Question>,
    last_ticket: u64,
    /// What came with the last `NoMaster`.
    explanation: String,
}

impl Questions {
    /// The next daemon is told to take back all that was asked for, so it must be the one to answer.
    pub(super) fn drop_unread_refusals(&mut self) {
        self.progress.retain(|question, progress| {
            let is_refused =
                matches!(progress.stage, Stage::Answered(record) if record.answer != Answer::Done);
            !(is_refused && matches!(question, Question::Hold { .. }))
        });
    }

    pub(super) fn take_in(&mut self, memory: &impl SharedMemory, record: Record) {
        let bytes = memory.read_array::<{ AnswerRecord::BYTES }>(record.offset);
        let Ok(answer) = AnswerRecord::from_bytes(&bytes) else {
            return;
        };
        let Some(question) = self.by_ticket.remove(&answer.ticket) else {
            return;
        };
        if let Some(progress) = self.progress.get_mut(&question) {
            progress.stage = Stage::Answered(answer);
        }
        if answer.answer == Answer::NoMaster {
            let len = record.body_bytes.saturating_sub(AnswerRecord::BYTES);
            let mut text = vec![0; len.min(MAX_EXPLANATION_BYTES)];
            memory.read(record.offset + AnswerRecord::BYTES, &mut text);
            self.explanation = String::from_utf8_lossy(&text).into();
        }
    }
}

impl Sender {
    /// The answer to `question`, which is asked if need be; or else when to call again. `Found` is
    /// given again for as long as it holds, and any other answer once.
    pub fn ask(
        &mut self,
        memory: &impl SharedMemory,
        question: &Question,
    ) -> Result<Answer, Threshold> {
        self.collect_reports(memory);
        let attachments = memory.load(layout::ATTACHMENTS, Relaxed);
        let holds = |record: AnswerRecord| {
            record.name_changes == memory.load(layout::NAME_CHANGES, Acquire)
        };
        let mut is_overdue = false;
        if let Some(progress) = self.questions.progress.get_mut(question) {
            match progress.stage {
                Stage::Used(record) if holds(record) => return Ok(record.answer),
                Stage::Asked {
                    attachments: then, ..
                } if then == attachments => return Err(self.next_report()),
                Stage::Used(_) | Stage::Asked { .. } => {}
                Stage::Answered(record) if !matches!(record.answer, Answer::Found { .. }) => {
                    self.forget(question);
                    return Ok(record.answer);
                }
                Stage::Answered(record) if holds(record) || progress.is_overdue => {
                    progress.stage = Stage::Used(record);
                    return Ok(record.answer);
                }
                Stage::Answered(_) => is_overdue = true,
            }
        }

        self.forget(question);
        if self.questions.progress.len() >= MAX_NAMES {
            // All can be asked again.
            self.questions.progress.clear();
            self.questions.by_ticket.clear();
        }
        let ticket = self.write_question(memory, *question)?;
        self.questions.by_ticket.insert(ticket, *question);
        let stage = Stage::Asked {
            ticket,
            attachments,
        };
        self.questions
            .progress
            .insert(*question, Progress { stage, is_overdue });
        Err(self.next_report())
    }

    /// Drops the answer to `question`, whether it has come or not.
    pub fn forget(&mut self, question: &Question) {
        let progress = self.questions.progress.remove(question);
        if let Some(Stage::Asked { ticket, .. }) = progress.map(|progress| progress.stage) {
            self.questions.by_ticket.remove(&ticket);
        }
    }

    /// Takes back what was lost with a daemon's state.
    pub fn resume(
        &mut self,
        memory: &impl SharedMemory,
        holding: Holding,
    ) -> Result<(), Threshold> {
        self.write_question(memory, Question::Resume { holding })
            .map(drop)
    }

    /// Why the daemon last said that it has no master.
    pub fn why_masterless(&self) -> &str {
        &self.questions.explanation
    }

    fn write_question(
        &mut self,
        memory: &impl SharedMemory,
        question: Question,
    ) -> Result<u64, Threshold> {
        let ticket = self.questions.last_ticket + 1;
        let body = QuestionRecord { ticket, question }.to_bytes::<{ QuestionRecord::BYTES }>();
        self.write_record(memory, SendTag::Question, &body)?;
        self.questions.last_ticket = ticket;
        Ok(ticket)
    }

    fn next_report(&self) -> Threshold {
        Threshold {
            word: layout::REPORTS.tail(),
            at_least: self.report_ring.head() + 1,
        }
    }
}

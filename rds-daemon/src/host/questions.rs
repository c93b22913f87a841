//! Passing a client's questions to the directory, and its answers back.

use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_proto::cluster::Mgid;
use rds_proto::codec::Field;
use rds_proto::datagram::SocketId;
use rds_proto::local::question::{
    ANSWER_TAG, Answer, AnswerRecord, MAX_EXPLANATION_BYTES, Question, QuestionRecord,
};
use rds_sock::shared::{Record, SharedMemory, layout};

use super::intake::Stop;
use super::{Body, Host, Notice};
use crate::store::{Claim, RecordId, StoreFull, StoreMemory};

/// Work for the directory, done in the turn that it arises in.
#[derive(Clone, Copy, Debug)]
pub enum Errand {
    /// `spare` is a record for what the question may add. It must be used or erased.
    Question {
        asker: Asker,
        question: Question,
        spare: RecordId,
    },
    Closed(SocketId),
    /// The group has got a roster, or lost it.
    Follow(Mgid),
    Unfollow(Mgid),
}

/// Whom an answer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Asker {
    pub socket: SocketId,
    pub ticket: u64,
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub(super) fn take_question(&mut self, socket: SocketId, record: Record) -> Result<(), Stop> {
        let QuestionRecord { ticket, question } =
            self.read_record::<_, { QuestionRecord::BYTES }>(socket, record)?;
        self.agenda.errands.push_back(Errand::Question {
            asker: Asker { socket, ticket },
            question,
            spare: self.store.new_record(Claim::Modest)?,
        });
        self.pass_record(socket, record)
    }

    /// `explanation` is cut to the length that an answer may have.
    pub fn answer(
        &mut self,
        asker: Asker,
        answer: Answer,
        explanation: &str,
    ) -> Result<(), StoreFull> {
        let Some(socket) = self.sockets.get_mut(&asker.socket) else {
            return Ok(());
        };
        let Some(rings) = &socket.rings else {
            return Ok(());
        };
        self.store.check_room(0, Claim::Ledger)?;
        let record = AnswerRecord {
            ticket: asker.ticket,
            name_changes: rings.memory.load(layout::NAME_CHANGES, Relaxed),
            answer,
        };
        let text = &explanation[..explanation.floor_char_boundary(MAX_EXPLANATION_BYTES)];
        let head = record.to_bytes::<{ AnswerRecord::BYTES }>();
        (socket.reports()).push(
            &mut self.store,
            ANSWER_TAG,
            &head,
            Body::Bytes(text.as_bytes()),
        );
        socket.touch(&mut self.changed);
        socket.heat(&mut self.hot);
        Ok(())
    }

    /// Has a client look its names up again. That is never wrong, so it need not wait for a commit.
    pub fn outdate_names(&mut self, id: SocketId) {
        let Some(rings) = self
            .sockets
            .get(&id)
            .and_then(|socket| socket.rings.as_ref())
        else {
            return;
        };
        let changes = rings.memory.load(layout::NAME_CHANGES, Relaxed);
        (rings.memory).store(layout::NAME_CHANGES, changes.wrapping_add(1), Release);
        if layout::SEND.producer_sleep().take(&rings.memory) {
            self.notices.push_back(Notice::Wake(id));
        }
    }
}

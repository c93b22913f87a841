//! One socket in several processes, as a kernel's is after `fork`.
//!
//! Each process has its own connection to the daemon, which rings them all, and its own descriptor.
//! They take turns at each half of the rings. One that finds that another had the last turn first
//! takes up its positions.

use std::io;
use std::mem;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_proto::datagram::SocketId;

use super::attachment::ignore_interruption;
use super::readiness::Readiness;
use super::wait::Patience;
use super::{RdsSocket, lock};
use crate::os::common::CommonWords;
use crate::os::fork::ProcessMark;
use crate::os::{Mapping, monotonic_nanos};
use crate::shared::{Receiver, Sender};
use crate::{Error, Result};

/// How long a child waits for a daemon that is running to take its connection.
const JOIN_TIME: Duration = Duration::from_secs(10);

/// In `names`: how many processes have joined, then the newest id, its token in two words, and the id
/// whose accounts were last taken over.
const MEMBERS: usize = 0;
const ID: usize = 1;
const TOKEN: usize = 2;
const TAKEN_OVER: usize = 4;

#[derive(Debug)]
pub(super) struct Sharing {
    /// This process's number among the members. The first is 0.
    member: u64,
    /// Each is the number of the member that had the last turn, then an image.
    sending: CommonWords,
    receiving: CommonWords,
    names: CommonWords,
}

impl Sharing {
    fn new() -> io::Result<Self> {
        Ok(Self {
            member: 0,
            sending: CommonWords::new(1 + Sender::IMAGE_WORDS)?,
            receiving: CommonWords::new(1 + Receiver::IMAGE_WORDS)?,
            names: CommonWords::new(TAKEN_OVER + 1)?,
        })
    }

    /// Returns the image, and whether another member had the last turn.
    fn begin_turn<'a>(&self, words: &'a [AtomicU64]) -> (&'a [AtomicU64], bool) {
        (
            &words[1..],
            words[0].swap(self.member, Relaxed) != self.member,
        )
    }

    #[cold]
    pub(super) fn with_sender<T>(
        &self,
        memory: &Mapping,
        sender: &mut Sender,
        action: impl FnOnce(&mut Sender) -> T,
    ) -> T {
        let words = self.sending.lock();
        let (image, is_stale) = self.begin_turn(&words);
        if is_stale {
            sender.restore(memory, image);
        }
        let since = sender.sent_datagrams();
        let outcome = action(sender);
        sender.save(image, since);
        outcome
    }

    /// `ring` finds the receiver in `holder`.
    #[cold]
    pub(super) fn with_receiver<H, T>(
        &self,
        memory: &Mapping,
        holder: &mut H,
        ring: fn(&mut H) -> &mut Receiver,
        action: impl FnOnce(&mut H) -> T,
    ) -> T {
        let words = self.receiving.lock();
        let (image, is_stale) = self.begin_turn(&words);
        if is_stale {
            ring(holder).restore(memory, image);
        }
        let outcome = action(holder);
        ring(holder).save(memory, image);
        outcome
    }

    /// Tells the others what the daemon now knows the socket by.
    pub(super) fn publish_name(&self, id: SocketId, token: u128) {
        let names = self.names.lock();
        names[TOKEN].store(token as u64, Relaxed);
        names[TOKEN + 1].store((token >> 64) as u64, Relaxed);
        names[ID].store(id.to_bits(), Relaxed);
    }

    /// The id and token that another member has got in place of `id`, after a loss of state.
    pub(super) fn newer_name(&self, id: SocketId) -> Option<(SocketId, u128)> {
        let names = self.names.lock();
        let word = |at: usize| names[at].load(Relaxed);
        let token = u128::from(word(TOKEN + 1)) << 64 | u128::from(word(TOKEN));
        (![0, id.to_bits()].contains(&word(ID))).then(|| (SocketId::from_bits(word(ID)), token))
    }

    /// Runs `take_over` unless a member has already, for the state that knew the socket as `id`.
    pub(super) fn take_over_once(&self, id: SocketId, take_over: impl FnOnce()) {
        let names = self.names.lock();
        let is_current = [0, id.to_bits()].contains(&names[ID].load(Relaxed));
        if is_current && names[TAKEN_OVER].load(Relaxed) != id.to_bits() {
            take_over();
            names[TAKEN_OVER].store(id.to_bits(), Relaxed);
        }
    }
}

/// Gives a child a new one. A thread that it does not have may have been changing the old.
fn abandon<T: Default>(inherited: &mut Mutex<T>) {
    let was_idle = inherited.try_lock().is_ok();
    let old = mem::take(inherited);
    if !was_idle {
        mem::forget(old);
    }
}

impl RdsSocket {
    /// Lets the children of later forks [`inherit`](Self::inherit) the socket. From now on, closing
    /// it only lets go of this process's hold, and does not wait.
    #[doc(hidden)]
    pub fn share(&self) -> Result<()> {
        self.check_process()?;
        let (inbox, sender) = (lock(&self.inbox), lock(&self.sender));
        if self.sharing.get().is_none() {
            let sharing = Sharing::new().map_err(Error::Io)?;
            sender.save(&sharing.sending.lock()[1..], 0);
            (inbox.ring).save(&self.memory, &sharing.receiving.lock()[1..]);
            self.sharing.get_or_init(|| sharing);
        }
        Ok(())
    }

    /// In a child: makes a shared socket usable, with a descriptor of its own to poll. Watches, names
    /// and the default destination stay the parent's.
    #[doc(hidden)]
    pub fn inherit(mut self) -> Result<Self> {
        if !self.process.is_inherited() {
            return Ok(self);
        }
        let sharing = self.sharing.get_mut().ok_or(Error::Forked)?;
        sharing.member = sharing.names.lock()[MEMBERS].fetch_add(1, Relaxed) + 1;
        self.abandon_inherited();
        // The parent's connection keeps the socket open until we have our own.
        self.doorbell.inherit().map_err(Error::Io)?;
        mem::replace(&mut self.readiness, Readiness::new().map_err(Error::Io)?).abandon();
        self.search_afresh();
        self.process = ProcessMark::new();

        let deadline = Patience::For(JOIN_TIME).deadline();
        while !self.reattach()? && self.lifeline.is_held() && Some(monotonic_nanos()) < deadline {
            self.await_daemon(deadline).or_else(ignore_interruption)?;
        }
        Ok(self)
    }

    pub(super) fn abandon_inherited(&mut self) {
        abandon(&mut self.sender);
        abandon(&mut self.inbox);
        abandon(&mut self.watched);
        abandon(&mut self.holdings);
        abandon(&mut self.host_answers);
        abandon(&mut self.default_destination);
    }
}

//! How any number of tasks wait on one socket. No task or thread runs in the background: whichever
//! waiter first sees the bell ring answers it, and wakes the others.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::task::{Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::coop::consume_budget;

use super::fast::return_unless_blocked;
use crate::{Awaited, Error, RdsSocket as Core, Result};

#[derive(Debug)]
pub(super) struct Bell {
    descriptor: AsyncFd<OwnedFd>,
    answered: Notify,
}

impl Bell {
    pub(super) fn new(core: &Core) -> Result<Self> {
        let descriptor = core.bell().try_clone_to_owned().map_err(Error::Io)?;
        #[allow(unsafe_code)]
        // SAFETY: an `OwnedFd` is open until it is dropped, and this one is never lent or replaced.
        let registered = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        Ok(Self {
            descriptor: registered.map_err(|error| Error::Io(error.into()))?,
            answered: Notify::new(),
        })
    }

    /// Repeats `attempt` until it would not block. Nothing is awaited after the try that succeeds,
    /// which is what makes every call safe to cancel.
    #[inline]
    pub(super) async fn retry<T>(
        &self,
        core: &Core,
        awaited: Awaited,
        mut attempt: impl FnMut(&Core) -> Result<T>,
    ) -> Result<T> {
        consume_budget().await;
        return_unless_blocked!(attempt(core));
        loop {
            // Made before the try, so that it hears of a ring that another task answers meanwhile.
            let answered = self.answered.notified();
            core.arm_bell(awaited);
            return_unless_blocked!(attempt(core));
            self.ring_or(core, answered).await?;
            consume_budget().await;
        }
    }

    async fn ring_or(&self, core: &Core, answered: impl Future<Output = ()>) -> Result<()> {
        let (mut answered, mut rung) = (pin!(answered), pin!(self.descriptor.readable()));
        poll_fn(|context| {
            if answered.as_mut().poll(context).is_pending() {
                let mut ring = ready!(rung.as_mut().poll(context)).map_err(Error::Io)?;
                ring.clear_ready();
                core.answer_bell();
                self.answered.notify_waiters();
            }
            Poll::Ready(Ok(()))
        })
        .await
    }
}

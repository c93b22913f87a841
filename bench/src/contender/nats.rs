//! Core NATS, through one `nats-server` with its default settings on the listening end's host.
//!
//! A subscriber that falls behind loses messages, and NATS's documentation advises throttling the
//! publisher with replies. So a stream's receiver sends a credit for each quarter of a window.

use std::pin::pin;
use std::task::{self, Poll, Waker};

use anyhow::{Context, Result};
use async_nats::{Client, Message, Subject, Subscriber};
use tokio::runtime::{self, Runtime};
use tokio_stream::StreamExt;

use super::{Pattern, Setup, Socket};

/// Half of what a subscription holds.
const WINDOW_MESSAGES: usize = 32 << 10;
/// A quarter of what the server holds for a client. At half it starts to stall publishers.
const WINDOW_BYTES: usize = 16 << 20;
const CREDITS_PER_WINDOW: usize = 4;

pub struct Nats {
    /// On the caller's thread, so that a message is not handed from one thread to another.
    runtime: Runtime,
    client: Client,
    subscriber: Subscriber,
    peer: Subject,
    /// The last one received, whose buffer is lent.
    message: Option<Message>,
    /// The messages that a credit stands for. Round trips need none.
    credit: Option<usize>,
    /// Sent or received, and not yet credited.
    uncredited: usize,
}

/// Enters the runtime only if `future` has to wait, as a loop within one task would.
#[inline]
fn complete<F: Future>(runtime: &Runtime, future: F) -> F::Output {
    let mut future = pin!(future);
    match (future.as_mut()).poll(&mut task::Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => runtime.block_on(future),
    }
}

impl Nats {
    fn open(setup: &Setup, own: &'static str, peer: &'static str) -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let (client, subscriber) = runtime.block_on(async {
            let client = async_nats::connect(setup.server.to_string()).await?;
            let subscriber = client.subscribe(own).await?;
            // The refusal shows that the server has the subscription.
            let _ = client.request("nobody", "".into()).await;
            anyhow::Ok((client, subscriber))
        })?;
        let window = WINDOW_MESSAGES.min(WINDOW_BYTES / setup.size);
        Ok(Self {
            runtime,
            client,
            subscriber,
            peer: Subject::from_static(peer),
            message: None,
            credit: matches!(setup.pattern, Pattern::Stream).then_some(window / CREDITS_PER_WINDOW),
            uncredited: 0,
        })
    }

    #[inline]
    fn publish(&self, payload: &[u8]) -> Result<()> {
        let published = (self.client).publish(self.peer.clone(), payload.to_vec().into());
        Ok(complete(&self.runtime, published)?)
    }

    #[inline]
    fn next(&mut self) -> Result<Message> {
        complete(&self.runtime, self.subscriber.next()).context("the subscription has ended")
    }
}

impl Socket for Nats {
    fn listen(setup: &Setup) -> Result<Self> {
        Self::open(setup, "s", "c")
    }

    fn connect(setup: &Setup) -> Result<Self> {
        Self::open(setup, "c", "s")
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        if let Some(credit) = self.credit {
            if self.uncredited == CREDITS_PER_WINDOW * credit {
                self.next()?;
                self.uncredited -= credit;
            }
            self.uncredited += 1;
        }
        self.publish(datagram)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.runtime.block_on(self.client.flush())?)
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        let message = self.next()?;
        self.uncredited += usize::from(self.credit.is_some());
        if self.credit == Some(self.uncredited) {
            self.uncredited = 0;
            self.publish(&[])?;
            self.flush()?;
        }
        Ok(&self.message.insert(message).payload)
    }

    fn note(&self) -> Result<Option<String>> {
        let version = self.client.server_info().version;
        Ok(Some(format!("NATS is core NATS, with server {version}.")))
    }
}

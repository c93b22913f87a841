//! Aeron's C client, over UDP or IPC: an exclusive publication, and a fragment assembler.
//!
//! Its calls never block, so each wait yields. `trial/helpers.rs` has its driver's settings.

use std::ffi::CString;
use std::net::SocketAddr;
use std::thread::yield_now;
use std::time::Duration;

use anyhow::{Context, Result};
use rusteron_client::{
    Aeron as Client, AeronExclusivePublication, AeronFragmentClosureAssembler, AeronSubscription,
    Handlers,
};

use super::{Setup, Socket};

const TO_SERVER: i32 = 1;
const TO_CLIENT: i32 = 2;
const FRAGMENTS_PER_POLL: usize = 256;
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Aeron {
    publication: Option<AeronExclusivePublication>,
    subscription: Option<AeronSubscription>,
    assembler: AeronFragmentClosureAssembler,
    buffer: Vec<u8>,
    _client: Client,
}

/// Where a stream is received, and its number.
type Route = Option<(SocketAddr, i32)>;

/// The routes to the server and, for round trips, to the client.
fn routes(setup: &Setup) -> [Route; 2] {
    let client = |host| (SocketAddr::new(host, setup.server.port()), TO_CLIENT);
    [Some((setup.server, TO_SERVER)), setup.client.map(client)]
}

impl Aeron {
    fn open(setup: &Setup, incoming: Route, outgoing: Route) -> Result<Self> {
        let client = Client::connect_dir(&setup.daemon()?.to_string_lossy())?;
        let channel = |endpoint| match setup.ipc {
            Some(_) => CString::new("aeron:ipc"),
            None => CString::new(format!("aeron:udp?endpoint={endpoint}")),
        };
        let subscribe = |(endpoint, stream)| {
            let (channel, none) = (channel(endpoint)?, Handlers::NONE);
            anyhow::Ok(client.add_subscription(&channel, stream, none, none, PATIENCE)?)
        };
        let publish = |(endpoint, stream)| {
            anyhow::Ok(client.add_exclusive_publication(&channel(endpoint)?, stream, PATIENCE)?)
        };
        Ok(Self {
            subscription: incoming.map(subscribe).transpose()?,
            publication: outgoing.map(publish).transpose()?,
            assembler: AeronFragmentClosureAssembler::new()?,
            buffer: Vec::with_capacity(setup.size),
            _client: client,
        })
    }

    /// Polls for so many `fragments` at a time, until `each` has had a message. Returns how many.
    #[inline]
    fn poll(&mut self, fragments: usize, each: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        let subscription = self.subscription.as_ref().context("this end only sends")?;
        let mut state = (each, 0, Ok(()));
        while state.1 == 0 {
            let polled = self.assembler.poll(
                subscription,
                &mut state,
                |(each, count, verdict), message, _| {
                    *count += 1;
                    if verdict.is_ok() {
                        *verdict = each(message);
                    }
                },
                fragments,
            )?;
            if polled == 0 {
                yield_now();
            }
        }
        state.2.map(|()| state.1)
    }
}

impl Socket for Aeron {
    fn listen(setup: &Setup) -> Result<Self> {
        let [to_server, to_client] = routes(setup);
        Self::open(setup, to_server, to_client)
    }

    fn connect(setup: &Setup) -> Result<Self> {
        let [to_server, to_client] = routes(setup);
        Self::open(setup, to_client, to_server)
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        let publication = self
            .publication
            .as_ref()
            .context("this end only receives")?;
        loop {
            match publication.offer(datagram) {
                Ok(_) => return Ok(()),
                Err(error) if error.is_retryable() => yield_now(),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn recv(&mut self) -> Result<&[u8]> {
        let mut buffer = std::mem::take(&mut self.buffer);
        self.poll(1, |message| {
            message.clone_into(&mut buffer);
            Ok(())
        })?;
        self.buffer = buffer;
        Ok(&self.buffer)
    }

    #[inline]
    fn deliver(&mut self, each: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        self.poll(FRAGMENTS_PER_POLL, each)
    }

    fn note(&self) -> Result<Option<String>> {
        let version = Client::version_text();
        Ok(Some(format!(
            "Aeron is {version} with its C driver, tuned."
        )))
    }
}

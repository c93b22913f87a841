//! Turning the hosts that `--join` names into addresses.
//!
//! The system's resolver blocks, so each name that is not an address gets a thread. It asks again
//! and again, since a name may stand for hosts that come and go.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rds_sock::shared::check_host;
use rustix::event::{EventfdFlags, eventfd};

use crate::limits::{FIRST_RESOLVE_WAIT, MAX_RESOLVE_WAIT, MAX_SEEDS};

#[derive(Debug)]
struct Shared {
    /// What each host last stood for.
    addrs: Mutex<Vec<Vec<IpAddr>>>,
    changed: OwnedFd,
}

#[derive(Debug)]
pub(super) struct Resolver {
    shared: Arc<Shared>,
    /// Dropping these ends the threads, once any lookup that they are in returns.
    _leashes: Vec<mpsc::Sender<()>>,
}

/// The address that `host` is, if it is not a name.
pub(super) fn literal(host: &str) -> Option<IpAddr> {
    let bare = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'));
    Some(bare.unwrap_or(host).parse::<IpAddr>().ok()?.to_canonical())
}

impl Resolver {
    /// `token` becomes ready whenever [`seeds`](Self::seeds) has changed. Only addresses of the
    /// family of `local` count.
    pub fn start(
        hosts: &[String],
        local: IpAddr,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let reachable = |host: &String| check_host(literal(host)?, local).ok();
        let addrs = hosts.iter().map(|host| Vec::from_iter(reachable(host)));
        let shared = Arc::new(Shared {
            addrs: Mutex::new(addrs.collect()),
            changed: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        registry.register(
            &mut SourceFd(&shared.changed.as_raw_fd()),
            token,
            Interest::READABLE,
        )?;
        let mut leashes = Vec::new();
        for (index, host) in hosts
            .iter()
            .enumerate()
            .filter(|(_, host)| literal(host).is_none())
        {
            let (leash, held) = mpsc::channel();
            let (shared, host) = (shared.clone(), host.clone());
            std::thread::Builder::new()
                .name("resolver".into())
                .spawn(move || shared.keep_resolving(index, &host, local, &held))?;
            leashes.push(leash);
        }
        Ok(Self {
            shared,
            _leashes: leashes,
        })
    }

    pub fn seeds(&self) -> Vec<IpAddr> {
        // It fails only if nothing has changed.
        let _ = rustix::io::read(&self.shared.changed, &mut [0; 8]);
        let mut seeds = (self.shared.addrs.lock())
            .unwrap_or_else(PoisonError::into_inner)
            .concat();
        seeds.sort_unstable();
        seeds.dedup();
        // Every host keeps the same ones, so they still meet.
        seeds.truncate(MAX_SEEDS);
        seeds
    }
}

impl Shared {
    /// A lookup that fails leaves the last addresses in place.
    fn keep_resolving(&self, index: usize, host: &str, local: IpAddr, held: &mpsc::Receiver<()>) {
        let (mut wait, mut failing) = (FIRST_RESOLVE_WAIT, false);
        loop {
            let outcome = resolve(host, local);
            match &outcome {
                Ok(addrs) => self.update(index, addrs),
                Err(cause) if !failing => {
                    tracing::warn!("cannot resolve --join {host:?}, and will keep trying: {cause}")
                }
                Err(_) => {}
            }
            failing = outcome.is_err();
            if held.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            wait = (2 * wait).min(MAX_RESOLVE_WAIT);
        }
    }

    fn update(&self, index: usize, addrs: &[IpAddr]) {
        let mut known = self.addrs.lock().unwrap_or_else(PoisonError::into_inner);
        if known[index] != addrs {
            known[index] = addrs.to_vec();
            // It cannot fail: the counter cannot fill.
            let _ = rustix::io::write(&self.changed, &1u64.to_ne_bytes());
        }
    }
}

fn resolve(host: &str, local: IpAddr) -> io::Result<Vec<IpAddr>> {
    let found = (host, 0)
        .to_socket_addrs()?
        .map(|addr| addr.ip().to_canonical());
    // A host's own name often stands for a loopback address, and then means this node.
    let mut addrs: Vec<_> = found
        .filter_map(|addr| check_host(addr, local).ok())
        .collect();
    addrs.sort_unstable();
    if addrs.is_empty() {
        return Err(io::Error::other(format!(
            "it has no address that {local} can reach"
        )));
    }
    Ok(addrs)
}

//! Changing the settings of a daemon that is running.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{EventfdFlags, eventfd};

use super::{Config, Error};

/// Where new settings wait for the loop.
#[derive(Debug)]
pub(super) struct Mailbox {
    started_with: Config,
    waiting: Mutex<Option<Config>>,
    filled: OwnedFd,
}

impl Mailbox {
    /// `token` becomes ready whenever there is something to [`take`](Self::take).
    pub fn new(config: &Config, registry: &Registry, token: Token) -> io::Result<Arc<Self>> {
        let filled = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        registry.register(
            &mut SourceFd(&filled.as_raw_fd()),
            token,
            Interest::READABLE,
        )?;
        Ok(Arc::new(Self {
            started_with: config.clone(),
            waiting: Mutex::default(),
            filled,
        }))
    }

    pub fn reloader(self: &Arc<Self>) -> Reloader {
        Reloader(Arc::downgrade(self))
    }

    pub fn take(&self) -> Option<Config> {
        // It fails only if nothing has come.
        let _ = rustix::io::read(&self.filled, &mut [0; 8]);
        self.replace(None)
    }

    fn replace(&self, config: Option<Config>) -> Option<Config> {
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut waiting, config)
    }
}

/// Changes the settings of a [`Daemon`](super::Daemon) from any thread.
#[derive(Clone, Debug)]
pub struct Reloader(Weak<Mailbox>);

impl Reloader {
    /// Has the daemon take up the keys, the allow-list, the policy and the quotas of `config`, all
    /// between two of its turns. It does not wait for that.
    ///
    /// It fails, and changes nothing, if `config` has a fault or differs in any other setting.
    pub fn reload(&self, config: Config) -> Result<(), Error> {
        let mailbox =
            (self.0.upgrade()).ok_or_else(|| Error::new("the daemon has stopped".into()))?;
        let fixed = fixed_settings_that_differ(&mailbox.started_with, &config);
        if !fixed.is_empty() {
            return Err(
                Error::new(format!("only a restart can change {}", fixed.join(", ")))
                    .hint_at("restart the daemon, or undo that and reload the rest"),
            );
        }
        config.check()?;
        mailbox.replace(Some(config));
        // It cannot fail: the counter cannot fill.
        let _ = rustix::io::write(&mailbox.filled, &1u64.to_ne_bytes());
        Ok(())
    }
}

fn fixed_settings_that_differ(old: &Config, new: &Config) -> Vec<&'static str> {
    // Every field is named, so that a new one cannot be forgotten.
    let Config {
        addr: _,
        alternate_addrs: _,
        port,
        socket,
        state_dir,
        keys,
        insecure: _,
        allow: _,
        policy: _,
        quotas: _,
        down_after,
        join,
        cluster,
        priority,
        peers,
        busy_poll,
        cpu,
    } = new;
    let settings = [
        ("addr", new.addrs() == old.addrs()),
        ("port", *port == old.port),
        ("socket", *socket == old.socket),
        ("state-dir", *state_dir == old.state_dir),
        (
            "whether there is a key-file",
            keys.is_some() == old.keys.is_some(),
        ),
        ("down-after", *down_after == old.down_after),
        ("join", have_same_members(join, &old.join)),
        ("cluster", *cluster == old.cluster),
        ("priority", *priority == old.priority),
        ("peer", have_same_members(peers, &old.peers)),
        ("busy-poll", *busy_poll == old.busy_poll),
        ("cpu", *cpu == old.cpu),
    ];
    let differing = settings.into_iter().filter(|&(_, is_same)| !is_same);
    differing.map(|(name, _)| name).collect()
}

fn have_same_members<T: PartialEq>(a: &[T], b: &[T]) -> bool {
    a.iter().all(|it| b.contains(it)) && b.iter().all(|it| a.contains(it))
}

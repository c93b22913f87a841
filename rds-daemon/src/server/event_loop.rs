//! Starting the daemon, and its one loop.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mio::{Events, Interest, Poll, Token, Waker};
use rds_ib::{AllowList, RoutingHca, Time};
use rds_sock::os::{HeldLifeline, Spinner, monotonic_nanos};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_mio::v1_0::Signals;

use super::alarm_clock::AlarmClock;
use super::captures::Captures;
use super::claims::Claims;
use super::clients::{Clients, Service};
use super::listener::SocketPath;
use super::network::{self, Network};
use super::operator::{LogControl, Operator};
use super::processor::{self, Pinned};
use super::reload::{Mailbox, Reloader};
use super::resolver::Resolver;
use super::state_dir::StateDir;
use super::{Config, Error, RealNode, random_bytes};
use crate::limits::{BUSY_POLL_PATIENCE, EVENT_INTERVAL, STOP_TURNS, STORE_BYTES, WATCH_TIME};
use crate::node::NodeConfig;

// Clients have the tokens from zero up.
const STOP: Token = Token(usize::MAX - 1);
const LISTENER: Token = Token(usize::MAX - 2);
const ALARM: Token = Token(usize::MAX - 4);
const SEEDS: Token = Token(usize::MAX - 5);
const RELOAD: Token = Token(usize::MAX - 6);
const CAPTURES: Token = Token(usize::MAX - 3);

const EVENTS_PER_TURN: usize = 256;

/// Stops a [`Daemon`] from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Waker>);

impl Stopper {
    /// Makes [`Daemon::run`] return.
    pub fn stop(&self) {
        // Writing to an eventfd that we own cannot fail.
        let _ = self.0.wake();
    }
}

/// A daemon that is ready: clients can connect, and are served once it runs.
pub struct Daemon {
    poll: Poll,
    events: Events,
    node: RealNode,
    hca: RoutingHca,
    network: Network,
    operator: Operator,
    captures: Captures,
    claims: Claims,
    alarm_clock: AlarmClock,
    resolver: Resolver,
    spinner: Spinner,
    busy_poll: bool,
    cpu: Option<usize>,
    /// When the last look for events ended.
    waited_at: Time,
    is_stopping: bool,
    stopper: Stopper,
    mailbox: Arc<Mailbox>,
    signals: Option<Signals>,
    // Dropped in this order: a client that sees us hang up finds the state and the path free.
    state_dir: StateDir,
    socket_path: SocketPath,
    clients: Clients,
}

impl std::fmt::Debug for Daemon {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Daemon")
            .field("socket", &self.socket_path())
            .finish_non_exhaustive()
    }
}

fn now() -> Time {
    Time::from_nanos(monotonic_nanos())
}

fn random_seed() -> io::Result<u64> {
    random_bytes().map(u64::from_ne_bytes)
}

impl Daemon {
    /// Takes the address, the socket path and the state directory, and recovers what is stored there.
    pub fn start(config: &Config) -> Result<Self, Error> {
        config.check()?;
        config.cpu.map(processor::try_pinning).transpose()?;
        let peers = config.peer_rules()?;
        let addrs: Vec<_> = config
            .addrs()
            .into_iter()
            .map(|ip| SocketAddr::new(ip, config.port))
            .collect();
        let addr = addrs[0];
        let failed = |cause| Error::cannot("start", cause);
        let mut socket_path = SocketPath::claim(config.socket.as_deref())?;
        let mut hca = network::bind(
            &addrs,
            peers.clone(),
            config.keys.clone(),
            random_seed().map_err(failed)?,
        )?;
        let state_dir = StateDir::lock(config.state_dir.as_deref(), socket_path.path())?;

        let poll = Poll::new().map_err(failed)?;
        let registry = poll.registry();

        let network = Network::register(registry, now(), &mut hca).map_err(failed)?;
        let node_config = NodeConfig {
            subnet: config.subnet(random_seed().map_err(failed)?),
            store_bytes: STORE_BYTES,
            peers,
        };
        let mut node = state_dir.open_node(node_config, now(), &mut hca)?;
        let claims = Claims::recover(state_dir.path(), now(), &mut node).map_err(|cause| {
            Error::cannot(
                format_args!(
                    "check the owners of sockets in {}",
                    state_dir.path().display()
                ),
                cause,
            )
        })?;
        socket_path.set_policy(now(), &mut node, &config.policy);

        let resolver = Resolver::start(&config.join, addr.ip(), registry, SEEDS).map_err(failed)?;
        node.set_seeds(now(), &resolver.seeds());
        let alarm_clock = AlarmClock::new(registry, ALARM).map_err(failed)?;
        let stopper = Stopper(Arc::new(Waker::new(registry, STOP).map_err(failed)?));
        let mailbox = Mailbox::new(config, registry, RELOAD).map_err(failed)?;
        let clients =
            Clients::new(socket_path.listen()?, registry, LISTENER, config.port).map_err(failed)?;
        let keys = config.keys.as_ref().map(tracing::field::display);
        tracing::info!(%addr, keys, socket = %socket_path.path().display(), state = %state_dir.path().display(), "ready");
        let mut daemon = Self {
            poll,
            events: Events::with_capacity(EVENTS_PER_TURN),
            node,
            hca,
            network,
            operator: Operator::new(now(), config),
            captures: Captures::new(CAPTURES),
            claims,
            alarm_clock,
            resolver,
            spinner: Spinner::default(),
            busy_poll: config.busy_poll,
            cpu: config.cpu,
            waited_at: Time::ZERO,
            is_stopping: false,
            stopper,
            mailbox,
            signals: None,
            state_dir,
            socket_path,
            clients,
        };
        daemon.set_bounds(config);
        Ok(daemon)
    }

    /// Takes up the settings that can change while it runs.
    fn reload(&mut self, config: &Config) {
        if let Some(keys) = &config.keys {
            self.hca.set_keys(keys);
        }
        (self.socket_path).set_policy(now(), &mut self.node, &config.policy);
        self.captures.review(self.node.access());
        self.set_bounds(config);
        let keys = config.keys.as_ref().map(tracing::field::display);
        tracing::info!(keys, "reloaded");
    }

    /// Puts the allow-list and the quotas in force, and says what the settings leave open.
    fn set_bounds(&mut self, config: &Config) {
        let allowed = AllowList::new(&config.allow);
        self.hca.set_allow_list(&allowed);
        self.node.set_allow_list(now(), allowed);
        self.node.set_quotas(&config.quotas);
        for warning in config.warnings() {
            tracing::warn!("{warning}");
        }
    }

    /// The Unix socket that clients attach to.
    pub fn socket_path(&self) -> &Path {
        self.socket_path.path()
    }

    /// A handle that stops this daemon.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// A handle that changes this daemon's settings while it runs.
    pub fn reloader(&self) -> Reloader {
        self.mailbox.reloader()
    }

    /// Lets admins change the level of the log. For `rdsd`: no promise of stability covers it.
    #[doc(hidden)]
    pub fn set_log_control(&mut self, control: LogControl) {
        self.operator.log_control = Some(control);
    }

    /// Makes SIGTERM and SIGINT stop this daemon, in place of ending the process.
    pub fn stop_on_signals(&mut self) -> Result<(), Error> {
        let failed = |cause| Error::cannot("handle signals", cause);
        let mut signals = Signals::new([SIGTERM, SIGINT]).map_err(failed)?;
        self.poll
            .registry()
            .register(&mut signals, STOP, Interest::READABLE)
            .map_err(failed)?;
        self.signals = Some(signals);
        Ok(())
    }

    /// Serves until stopped. Sockets, and datagrams not yet delivered, stay in the state directory
    /// for the next daemon to use it.
    pub fn run(mut self) -> Result<(), Error> {
        let lifeline =
            HeldLifeline::hold().map_err(|cause| Error::cannot("make the lifeline", cause))?;
        let _pinned = self.cpu.map(Pinned::to).transpose()?;
        if self.busy_poll {
            self.poll_busily(lifeline.as_fd())?;
        } else {
            self.serve(lifeline.as_fd())?;
        }

        // Clients send no more from here on. What they have sent is stored, in case they exit first.
        lifeline.let_go();
        self.node.begin_stop();
        for _ in 0..STOP_TURNS {
            if !self.node.turn(now(), &mut self.hca) {
                break;
            }
        }
        self.clients.pass_on(&mut self.node, &self.claims);
        if self.node.finish_stop(now(), &mut self.hca) {
            self.state_dir.remove_if_default();
        }
        self.captures.stop();
        tracing::info!("stopped");
        Ok(())
    }

    /// Takes turns while there is work, yields for a moment, and then sleeps.
    fn serve(&mut self, lifeline: BorrowedFd<'_>) -> Result<(), Error> {
        let mut worked_at = now();
        while !self.is_stopping {
            let now = now();
            let may_spin = self.spinner.may_spin(now.as_nanos());
            let patience = may_spin.then(|| Duration::from_nanos(self.spinner.spin_nanos()));
            self.node.set_patience(patience.unwrap_or_default());
            if self.turn(now, lifeline) {
                self.spinner
                    .note_wait(now.as_nanos() - std::mem::replace(&mut worked_at, now).as_nanos());
            }
            self.rest()?;
        }
        Ok(())
    }

    /// Takes one turn after another, and never gives up the processor.
    fn poll_busily(&mut self, lifeline: BorrowedFd<'_>) -> Result<(), Error> {
        self.node.set_patience(BUSY_POLL_PATIENCE);
        while !self.is_stopping {
            let began = now();
            let until = began + WATCH_TIME;
            let worked = self.turn(began, lifeline);
            let is_due = worked || self.clients.has_work() || self.captures.has_work();
            while !self.look_for_input(now())? && !is_due && now() < until {}
        }
        Ok(())
    }

    /// Waits for events, notes them, and returns whether there were any.
    fn wait(&mut self, timeout: Option<Duration>) -> Result<bool, Error> {
        match self.poll.poll(&mut self.events, timeout) {
            Err(cause) if cause.kind() != ErrorKind::Interrupted => {
                return Err(Error::cannot("wait for events", cause));
            }
            _ => {}
        }
        let mut reloaded = None;
        for event in &self.events {
            match event.token() {
                STOP => self.is_stopping = true,
                LISTENER => self.clients.accepting = true,
                token if Network::owns(token) => self.network.on_ready(token, now, &mut self.hca),
                ALARM => {}
                CAPTURES => self.captures.on_ready(event),
                RELOAD => reloaded = self.mailbox.take(),
                SEEDS => self.node.set_seeds(now(), &self.resolver.seeds()),
                Token(key) => self
                    .clients
                    .mark_ready(key, event.is_read_closed() || event.is_error()),
            }
        }
        if let Some(config) = reloaded {
            self.reload(&config);
        }
        self.waited_at = now();
        Ok(!self.events.is_empty())
    }

    fn turn(&mut self, now: Time, lifeline: BorrowedFd<'_>) -> bool {
        let registry = self.poll.registry();
        self.clients.serve(&mut Service {
            now,
            node: &mut self.node,
            registry,
            claims: &self.claims,
            lifeline,
            hca: &mut self.hca,
            operator: &mut self.operator,
            captures: &mut self.captures,
        });
        self.claims.check_absentees(now, &mut self.node);
        let worked = self.node.turn(now, &mut self.hca);
        self.clients.announce_binds(now, &mut self.node, lifeline);
        self.clients.pass_on(&mut self.node, &self.claims);
        self.captures.serve(&mut self.hca);
        worked
    }

    /// Returns when the next turn is due. While it may spin, it yields even amid a stream: a sender
    /// always has more, and a process that has yielded to us would wait out our whole time slice.
    fn rest(&mut self) -> Result<(), Error> {
        if self.clients.has_work() || self.captures.has_work() {
            return self.wait(Some(Duration::ZERO)).map(drop);
        }
        let now = now();
        let deadlines = [
            self.node.next_deadline(&self.hca),
            self.claims.next_deadline(),
            self.clients.next_deadline(),
        ];
        let timeout = match deadlines.into_iter().flatten().min() {
            Some(deadline) if deadline <= now && self.spinner.may_spin(now.as_nanos()) => {
                return self.watch(now);
            }
            Some(deadline) => self.alarm_clock.timeout(now, deadline),
            None => None,
        };
        self.wait(timeout).map(drop)
    }

    /// Yields until there is input, or for a short while. A turn that finds nothing would cost as
    /// much as the yield, and whoever shares this processor would have to wait for it.
    fn watch(&mut self, mut now: Time) -> Result<(), Error> {
        let is_due = self.node.has_more_to_do(now, &self.hca);
        let until = if is_due { now } else { now + WATCH_TIME };
        loop {
            now = Time::from_nanos(self.spinner.yield_at(now.as_nanos()));
            if self.look_for_input(now)? || now >= until {
                return Ok(());
            }
        }
    }

    /// Returns at once whether anything has come. UDP ports and rings are tried before epoll, which
    /// spares a datagram a system call. The ports come first, or a ring that is never empty would hide them.
    fn look_for_input(&mut self, now: Time) -> Result<bool, Error> {
        let has_input = self.hca.udp().is_some_and(|udp| udp.look_for_packets(now))
            || self.node.has_ring_input();
        if has_input && now - self.waited_at < EVENT_INTERVAL {
            return Ok(true);
        }
        Ok(self.wait(Some(Duration::ZERO))? || has_input)
    }
}

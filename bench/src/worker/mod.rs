//! One end of a trial, in a process of its own.
//!
//! The main thread runs a role. A second thread sleeps on standard input and answers the harness,
//! so the measured loop reads no clock and needs no timeout on its socket.

mod alternator;
#[cfg(feature = "bindings")]
mod bindings;
mod paced;
pub mod protocol;
mod roles;

use std::convert::Infallible;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::Thread;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use self::protocol::{Event, Job, Outcome, Progress, Request, Role};
use crate::contender::rds::{self, Rds};
use crate::contender::relay::{Relay, pump::Pump};
use crate::contender::tcp::{BatchedTcp, Tcp};
use crate::contender::udp::{Link, Udp};
use crate::contender::{Contender, Socket, nng::Nng, zeromq::ZeroMq};

/// The worker for the contenders that are in Python.
pub const PYTHON_PROGRAM: &str = include_str!("worker.py");

/// What the two threads share. Each field has one writer, and orders no other memory.
struct Control {
    done: AtomicU64,
    limit: AtomicU64,
    recording: AtomicBool,
    /// Zero until [`Request::Start`].
    start_ns: AtomicU64,
    /// The thread that plays the role.
    player: Thread,
}

impl Control {
    fn new(limit: Option<u64>) -> Self {
        Self {
            done: AtomicU64::new(0),
            limit: AtomicU64::new(limit.unwrap_or(u64::MAX)),
            recording: AtomicBool::new(false),
            start_ns: AtomicU64::new(0),
            player: std::thread::current(),
        }
    }

    #[inline]
    fn wants_more_than(&self, done: u64) -> bool {
        done < self.limit.load(Relaxed)
    }

    /// Sleeps until [`Request::Start`].
    fn await_start(&self) {
        while self.start_ns.load(Relaxed) == 0 {
            std::thread::park();
        }
    }

    fn answer_requests(&self) -> Result<()> {
        for line in std::io::stdin().lines() {
            match serde_json::from_str(&line?)? {
                Request::Progress => emit(&Event::Progress(self.progress()))?,
                Request::Record => self.recording.store(true, Relaxed),
                Request::Start { at_ns } => {
                    self.start_ns.store(at_ns, Relaxed);
                    self.player.unpark();
                }
                Request::Stop => self.limit.store(0, Relaxed),
            }
        }
        Ok(())
    }

    fn progress(&self) -> Progress {
        Progress {
            datagrams: self.done.load(Relaxed),
            at_ns: now_ns(),
        }
    }
}

#[inline]
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    (now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned()
}

/// Returns only to report a failure.
pub fn run(job: &str) -> Result<()> {
    let job: Job = serde_json::from_str(job)?;
    let control: &Control = Box::leak(Box::new(Control::new(job.limit)));
    std::thread::spawn(|| {
        let outcome = control.answer_requests();
        if let Err(error) = &outcome {
            eprintln!("error: {error:#}");
        }
        std::process::exit(outcome.is_err().into());
    });
    match match job.contender {
        Contender::Rds | Contender::Keyed => play::<Rds>(&job, control),
        Contender::Tcp => play::<Tcp>(&job, control),
        Contender::BatchedTcp => play::<BatchedTcp>(&job, control),
        Contender::ZeroMq | Contender::Curve | Contender::Ipc => play::<ZeroMq>(&job, control),
        Contender::Nng => play::<Nng>(&job, control),
        Contender::Udp => play::<Udp>(&job, control),
        Contender::Relay => play::<Relay>(&job, control),
        #[cfg(feature = "nats")]
        Contender::Nats => play::<crate::contender::nats::Nats>(&job, control),
        #[cfg(feature = "aeron-api")]
        Contender::Aeron | Contender::AeronIpc => {
            play::<crate::contender::aeron::Aeron>(&job, control)
        }
        #[cfg(feature = "bindings")]
        _ => bindings::run(&job, control),
        #[cfg(not(feature = "bindings"))]
        _ => Err(anyhow::anyhow!("this build lacks the feature `bindings`")),
    }? {}
}

fn play<S: Socket>(job: &Job, control: &Control) -> Result<Infallible> {
    let setup = &job.setup;
    let announce = |socket: S| {
        let note = socket.note()?;
        emit(&Event::Ready { note }).map(|()| socket)
    };
    let client = || announce(S::connect(setup)?);
    let server = || announce(S::listen(setup)?);
    let size = setup.size;
    match job.role {
        Role::Sender { flow } => finish(roles::send(&mut client()?, size, flow, control)?),
        Role::Receiver { flows } => finish(roles::receive(&mut server()?, size, flows, control)?),
        Role::Pinger => finish(roles::ping(&mut client()?, size, control)?),
        Role::Echoer => finish(roles::echo(&mut server()?, size, control)?),
        Role::PacedSender(schedule) => {
            finish(paced::send(&mut client()?, size, schedule, control)?)
        }
        Role::PacedReceiver(schedule) => {
            finish(paced::receive(&mut server()?, size, schedule, control)?)
        }
        _ => play_special(job, control),
    }
}

/// The roles that only one contender has.
fn play_special(job: &Job, control: &Control) -> Result<Infallible> {
    let (setup, size) = (&job.setup, job.setup.size);
    match job.role {
        Role::Pump { listens } => {
            let open = if listens { Link::listen } else { Link::connect };
            let pump = Pump::new(open(setup)?, setup)?;
            emit(&Event::Ready { note: None })?;
            pump.run()
        }
        Role::Prober { ref hosts } => {
            let socket = rds::bind(setup, 0)?;
            emit(&Event::Ready { note: None })?;
            finish(roles::probe(&socket, hosts, control)?)
        }
        Role::Scatterer { flow, ref servers } => {
            let socket = rds::bind(setup, 0)?;
            emit(&Event::Ready { note: None })?;
            control.await_start();
            finish(roles::scatter(&socket, servers, size, flow, control)?)
        }
        Role::Idler { sockets } => {
            let sockets = (0..sockets).map(|_| rds::bind(setup, 0));
            let _held = sockets.collect::<Result<Vec<_>>>()?;
            emit(&Event::Ready { note: None })?;
            finish(Outcome::default())
        }
        Role::Alternator { other } => {
            let socket = alternator::open(setup)?;
            emit(&Event::Ready { note: None })?;
            finish(alternator::send(
                &socket,
                [setup.server, other],
                size,
                control,
            )?)
        }
        ref common => unreachable!("`play` has the {}", common.name()),
    }
}

/// Never returns, so the caller's socket stays open while its last datagrams arrive.
fn finish(outcome: Outcome) -> Result<Infallible> {
    emit(&Event::Finished(outcome))?;
    loop {
        std::thread::park();
    }
}

fn emit(event: &Event) -> Result<()> {
    let line = serde_json::to_string(event)?;
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

//! `rds-cli ping`: round trips to port 0, which the remote daemon answers itself.

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use humantime::format_duration;
use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};
use serde::Serialize;

use super::{Globals, session_trouble};
use crate::absence::Absence;
use crate::endpoint::Host;
use crate::failure::{Failure, Result};
use crate::output::{Format, notice};
use crate::units::{Micros, counted, grouped, parse_duration};
use crate::wait::{self, Interrupt};

const PING_PORT: u16 = 0;

/// Pings are never dropped, so more of them would only queue for a host that is not answering.
const MAX_UNANSWERED: usize = 64;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A name or an IP address
    host: Host,

    /// Stop after N pings [default: go on until interrupted]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// The time between pings
    #[arg(short, long, value_name = "D", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,

    /// With --count, how long to wait for an answer before giving up
    #[arg(short = 'W', long, value_name = "D", default_value = "2s", value_parser = parse_duration)]
    timeout: Duration,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let socket = globals.bind(0)?;
    let target = args.host.resolve(&socket, PING_PORT)?;
    let interrupt = Interrupt::catch()?;
    // Nobody would read the answers to pings that outlived this process.
    socket.set_linger(Duration::ZERO)?;
    socket.set_nonblocking(true)?;

    let mut pinger = Pinger {
        socket,
        target,
        daemon: globals.socket.clone(),
        format: globals.format(),
        buffer: vec![0; MAX_DATAGRAM_BYTES],
        unanswered: VecDeque::new(),
        tally: Tally::default(),
        absence: Absence::default(),
    };
    let outcome = pinger.ping(&args, &interrupt);
    globals.format().print(&pinger.tally.summary(target.ip()))?;
    outcome?;

    if pinger.absence.is_on() && !interrupt.is_raised() && !pinger.is_complete(&args) {
        return Err(pinger.absence.explain(Failure::new("timed out")));
    }
    if pinger.tally.answered == 0 {
        let failure = Failure::new(format!("no answer from {}", target.ip())).hint(
            "check that rdsd runs there with that --addr and this host's --port, that the two \
             hosts' keys, --allow and --peer rules match, and that no firewall is in the way",
        );
        let failure = session_trouble::explain(failure, pinger.daemon.as_deref(), target.ip());
        return Err(pinger.absence.explain(failure));
    }
    Ok(())
}

struct Pinger {
    socket: RdsSocket,
    target: SocketAddr,
    /// The path of the daemon's socket, if the user gave one.
    daemon: Option<PathBuf>,
    format: Format,
    buffer: Vec<u8>,
    /// When each was sent, oldest first. Answers are empty, but come in order.
    unanswered: VecDeque<Instant>,
    tally: Tally,
    absence: Absence,
}

impl Pinger {
    fn ping(&mut self, args: &Args, interrupt: &Interrupt) -> Result<()> {
        let mut next_ping = Instant::now();
        let mut said_waiting = false;
        while !interrupt.is_raised() {
            self.take_answers()?;
            let now = Instant::now();
            let all_sent = Some(self.tally.sent) == args.count;
            if self.is_complete(args) {
                break;
            }
            if self.absence.observe(&self.socket) {
                if self.absence.has_lasted(args.count.and(Some(args.timeout))) {
                    break;
                }
                // The socket wakes us often while it looks for the daemon.
                interrupt.sleep_on(&self.socket, None)?;
                continue;
            }
            let may_send = !all_sent && self.unanswered.len() < MAX_UNANSWERED;
            if may_send && now >= next_ping {
                match self.socket.send_to(&[], self.target) {
                    Ok(_) => {
                        self.unanswered.push_back(now);
                        self.tally.sent += 1;
                    }
                    Err(error) if wait::is_transient(&error) => {}
                    Err(error) => return Err(error.into()),
                }
                next_ping = now + args.interval;
                continue;
            }

            let overdue_at = |sent: Option<&Instant>| sent.map(|&sent| sent + args.timeout);
            let remark_at =
                overdue_at(self.unanswered.front()).filter(|_| !said_waiting && !all_sent);
            if wait::has_passed(remark_at) {
                let (host, timeout) = (self.target.ip(), format_duration(args.timeout));
                notice(format_args!("waiting for {host}: no answer in {timeout}"));
                if let Some(trouble) = session_trouble::ask(self.daemon.as_deref(), host) {
                    notice(trouble);
                }
                said_waiting = true;
            }
            let act_at = if may_send {
                Some(next_ping)
            } else if args.count.is_some() {
                match overdue_at(self.unanswered.back()) {
                    Some(give_up) if now < give_up => Some(give_up),
                    _ => break,
                }
            } else {
                None
            };
            let wake_at = act_at.into_iter().chain(remark_at).min();
            interrupt.sleep_on(&self.socket, wake_at)?;
        }
        Ok(())
    }

    fn is_complete(&self, args: &Args) -> bool {
        Some(self.tally.sent) == args.count && self.unanswered.is_empty()
    }

    fn take_answers(&mut self) -> Result<()> {
        while let Some((_, from)) = wait::try_recv(&self.socket, &mut self.buffer)? {
            if from == self.target
                && let Some(sent) = self.unanswered.pop_front()
            {
                let round_trip = sent.elapsed();
                self.tally.record(round_trip);
                self.format.print(&Line::Answer {
                    host: from.ip(),
                    seq: self.tally.sent - self.unanswered.len() as u64,
                    rtt_us: round_trip.into(),
                })?;
            }
        }
        while let Some(report) = self.socket.take_report()? {
            notice(&report);
            let failed = report.count().min(self.unanswered.len() as u64);
            self.unanswered.drain(..failed as usize);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Tally {
    sent: u64,
    answered: u64,
    total: Duration,
    fastest: Option<Duration>,
    slowest: Duration,
}

impl Tally {
    fn record(&mut self, round_trip: Duration) {
        self.answered += 1;
        self.total += round_trip;
        self.fastest = Some(self.fastest.map_or(round_trip, |best| best.min(round_trip)));
        self.slowest = self.slowest.max(round_trip);
    }

    fn summary(&self, host: IpAddr) -> Line {
        Line::Summary {
            host,
            sent: self.sent,
            answered: self.answered,
            rtt_us: self.fastest.map(|fastest| Spread {
                min: fastest.into(),
                mean: self.total.div_f64(self.answered as f64).into(),
                max: self.slowest.into(),
            }),
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    Answer {
        host: IpAddr,
        seq: u64,
        rtt_us: Micros,
    },
    Summary {
        host: IpAddr,
        sent: u64,
        answered: u64,
        rtt_us: Option<Spread>,
    },
}

#[derive(Serialize)]
struct Spread {
    min: Micros,
    mean: Micros,
    max: Micros,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Answer { host, seq, rtt_us } => write!(f, "answer {seq} from {host} in {rtt_us}"),
            Self::Summary {
                host,
                sent,
                answered,
                rtt_us,
            } => {
                let (answered, sent) = (grouped(*answered), counted(*sent, "ping"));
                write!(f, "{host} answered {answered} of {sent}")?;
                if let Some(Spread { min, mean, max }) = rtt_us {
                    write!(f, ": min {min}, mean {mean}, max {max}")?;
                }
                Ok(())
            }
        }
    }
}

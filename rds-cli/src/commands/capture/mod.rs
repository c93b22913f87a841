//! `rds-cli capture`: writes the daemon's traffic as pcapng.

mod destination;
mod feed;
mod headers;
mod pcapng;

use std::fmt;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rds_ib::Prefix;
use rds_proto::local::capture::{Ending, Selection};
use rds_sock::DaemonClient;
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};

use self::destination::Destination;
use self::feed::{Feed, Item};
use self::pcapng::CaptureFile;
use super::Globals;
use super::limits::Limits;
use crate::failure::{Context, Failure, Result};
use crate::output::{Format, notice};
use crate::text;
use crate::units::{counted, grouped, parse_duration};
use crate::wait::{self, Interrupt};

/// How long a daemon that was asked for its last records may be silent.
const LAST_WORD_TIME: Duration = Duration::from_secs(2);

const WHY_EMPTY: &str =
    "datagrams between sockets of one host never become packets, and an idle session sends none";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pcapng file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,

    /// Stop after N packets, and fail if fewer come
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Stop after this long, such as 500ms or 2s
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// Only packets to or from this address or CIDR block
    #[arg(long, value_name = "PREFIX")]
    peer: Option<Prefix>,

    /// Keep only the first N bytes of each packet, from its IP header on; 0 keeps all
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    snaplen: u32,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let snap_bytes = Some(args.snaplen).filter(|&bytes| bytes > 0);
    let selection = Selection {
        peers: args.peer.map(Prefix::to_parts),
        snap_bytes: (snap_bytes.and_then(|bytes| bytes.try_into().ok())).unwrap_or(u16::MAX),
    };
    // A refusal must not cost the user an earlier file, so the daemon is asked first.
    let destination = Destination::check(&args.write)?;
    let mut daemon = DaemonClient::connect(globals.socket.as_deref())?;
    let node = daemon.summary().context("cannot capture")?.addr.ip();
    let mut feed = Feed::new(daemon.capture(selection).context("cannot capture")?)?;
    let mut file = CaptureFile::start(destination.open()?, node, snap_bytes)?;
    // Caught, the signal for a file that is too large leaves the write to fail.
    let interrupt = Interrupt::catch_signals(&[SIGINT, SIGTERM, SIGXFSZ])?;
    interrupt.yield_to_a_second()?;
    let mut limits = Limits::start(args.count, args.timeout);
    let peers = (args.peer).map_or(String::new(), |peers| format!(" with {peers}"));
    let name = text::printable(file.output().name());
    notice(format_args!(
        "capturing the traffic of {node}{peers} to {name}"
    ));

    let copied = copy(&mut feed, &mut file, &mut limits, &interrupt);
    drop(feed);
    let finished = file.finish();
    let (packets, dropped) = (file.written(), file.dropped());
    let summary = Summary { packets, dropped };
    match globals.format() {
        Format::Json if file.output().is_stdout() => notice(text::json(&summary)),
        Format::Json => Format::Json.print(&summary)?,
        Format::Text => notice(summary),
    }
    copied.and(finished)?;
    if let Some(failure) = limits.shortfall("packet", WHY_EMPTY) {
        return Err(failure);
    }
    if dropped > 0 {
        notice("the output did not keep up: --snaplen or --peer gives it less to write");
    } else if packets == 0 && args.peer.is_some() {
        notice(format_args!("nothing matched --peer; {WHY_EMPTY}"));
    } else if packets == 0 {
        notice(WHY_EMPTY);
    }
    Ok(())
}

/// Writes packets until there are enough, or the daemon has sent its last.
fn copy(
    feed: &mut Feed,
    file: &mut CaptureFile,
    limits: &mut Limits,
    interrupt: &Interrupt,
) -> Result<()> {
    let mut give_up_at = None;
    loop {
        while let Some(item) = feed.next()? {
            match item {
                Item::Packet(header, bytes) => {
                    file.add(&header, bytes)?;
                    limits.received += 1;
                    if !limits.wants_more() {
                        return Ok(());
                    }
                }
                Item::End { why, dropped } => {
                    file.note_dropped(dropped);
                    return match why {
                        Ending::Asked => Ok(()),
                        why => Err(cut_short(why)),
                    };
                }
            }
        }
        file.flush()?;
        if give_up_at.is_none() && !limits.may_wait(interrupt) {
            feed.ask_for_the_end();
            give_up_at = Some(Instant::now() + LAST_WORD_TIME);
        }
        match (feed.receive()?, &mut give_up_at) {
            (true, Some(at)) => *at = Instant::now() + LAST_WORD_TIME,
            (true, None) => {}
            (false, Some(at)) if wait::has_passed(Some(*at)) => {
                return Err(cut_short("the daemon does not answer"));
            }
            (false, Some(at)) => wait::for_socket(feed, Some(*at))?,
            (false, None) => {
                interrupt.sleep_between(feed.as_fd(), file.output().as_fd(), limits.deadline)?
            }
        }
    }
}

fn cut_short(cause: impl fmt::Display) -> Failure {
    Failure::new("the capture was cut short")
        .caused_by(cause)
        .hint("what was written until then is a whole file")
}

#[derive(Serialize)]
struct Summary {
    packets: u64,
    dropped: u64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (packets, dropped) = (counted(self.packets, "packet"), grouped(self.dropped));
        write!(f, "{packets} written, {dropped} dropped")
    }
}

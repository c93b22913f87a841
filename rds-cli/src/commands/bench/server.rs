//! The receiving end of a benchmark: checks, counts and times the payloads of each client.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rds_sock::{Error, MAX_DATAGRAM_BYTES, RdsSocket};

use super::control::{Control, Count};
use super::payload;
use crate::absence::Absence;
use crate::failure::Result;
use crate::output::notice;
use crate::wait;

/// A client that dies leaves its run behind; beyond this many, the oldest is forgotten.
const MAX_RUNS: usize = 1024;

/// The longest that a client which does not read can hold up the others.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// How often a server with nothing to do looks whether it still has a daemon. Polling the
/// descriptor instead would add its cost to every figure.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

struct Run {
    client: SocketAddr,
    size: usize,
    echo: bool,
    started: Instant,
    count: Count,
}

/// Serves any number of clients until the socket fails.
pub fn serve(socket: &RdsSocket) -> Result<Infallible> {
    socket.set_write_timeout(Some(REPLY_TIMEOUT))?;
    socket.set_read_timeout(Some(IDLE_CHECK_INTERVAL))?;
    let mut absence = Absence::default();
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    // Searched from the end, where the live runs are. They are few, so this beats hashing.
    let mut runs: Vec<Run> = Vec::new();
    loop {
        let (datagram, client) = match socket.recv_from(&mut buffer) {
            Ok((len, client)) => (&buffer[..len], client),
            Err(error) if wait::is_transient(&error) => {
                absence.observe(socket);
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let position = runs.iter().rposition(|run| run.client == client);
        if let Some(control) = Control::decode(datagram) {
            while let Some(report) = socket.take_report()? {
                notice(report);
            }
            let ended = position.map(|position| runs.remove(position));
            if let Some(answer) = answer(control, client, ended, &mut runs) {
                reply(socket, &answer.encode(), client, &mut absence);
            }
        } else if let Some(position) = position {
            let Run {
                size, echo, count, ..
            } = &mut runs[position];
            count.wrong += u64::from(!payload::is_intact(datagram, *size, count.received));
            count.received += 1;
            if *echo && !reply(socket, datagram, client, &mut absence) {
                runs.remove(position);
            }
        }
    }
}

fn answer(
    control: Control,
    client: SocketAddr,
    ended: Option<Run>,
    runs: &mut Vec<Run>,
) -> Option<Control> {
    match control {
        Control::Start { size, echo } => {
            if runs.len() == MAX_RUNS {
                runs.remove(0);
            }
            runs.push(Run {
                client,
                size,
                echo,
                started: Instant::now(),
                count: Count::default(),
            });
            Some(Control::Ready)
        }
        Control::Finish => Some(Control::Counted(ended.map_or_else(Count::default, |run| {
            Count {
                elapsed: run.started.elapsed(),
                ..run.count
            }
        }))),
        Control::Ready | Control::Counted(_) => None,
    }
}

/// Says whether the datagram was accepted. One client's trouble does not stop the server.
fn reply(socket: &RdsSocket, datagram: &[u8], client: SocketAddr, absence: &mut Absence) -> bool {
    loop {
        match socket.send_to(datagram, client) {
            Ok(_) => return true,
            // It names no destination, so the wait was for the daemon.
            Err(Error::TimedOut(None)) => _ = absence.observe(socket),
            Err(error) => {
                notice(format_args!("giving up on {client}: {error}"));
                return false;
            }
        }
    }
}

//! `rds-cli demo`: two real daemons on loopback, put through a list of acts.

mod cluster;

use std::fmt;
use std::thread;
use std::time::Duration;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::cluster::Cluster;
pub use self::cluster::{DAEMON_COMMAND, DaemonArgs, run_daemon};
use super::bench::{self, Client, Measurement};
use crate::failure::{Context, Result};
use crate::output::{Format, notice};
use crate::wait::Interrupt;

const ACT_DURATION: Duration = Duration::from_secs(1);

struct Act {
    /// Its name in JSON.
    name: &'static str,
    title: &'static str,
    play: fn(&mut Stage) -> Result<Measurement>,
}

/// What an act has to work with: the daemons, and a client on one for a server on the other.
struct Stage<'a> {
    cluster: &'a mut Cluster,
    client: Client<'a>,
}

const ACTS: &[Act] = &[
    Act {
        name: "small_stream",
        title: "small datagrams",
        play: |stage| stage.client.stream(64, ACT_DURATION),
    },
    Act {
        name: "large_stream",
        title: "large datagrams",
        play: |stage| stage.client.stream(MAX_DATAGRAM_BYTES, ACT_DURATION),
    },
    Act {
        name: "round_trip",
        title: "round trip",
        play: |stage| stage.client.pingpong(64, ACT_DURATION),
    },
];

pub fn run(format: Format) -> Result<()> {
    let interrupt = Interrupt::catch_signals(&[SIGHUP, SIGINT, SIGTERM])?;
    if cfg!(debug_assertions) {
        notice("This is a debug build; `cargo run --release -- demo` shows the real speed.");
    }
    let mut cluster = Cluster::start(&interrupt)?;
    let [sender, receiver] = &cluster.nodes;
    notice(format_args!(
        "Started two daemons: {sender} and {receiver}."
    ));

    let client_socket = RdsSocket::bind_at(&sender.socket, 0)?;
    let server_socket = RdsSocket::bind_at(&receiver.socket, 0)?;
    let server = server_socket.local_addr();
    // It ends with its daemon. Should it fail sooner, the client's datagrams are refused.
    thread::spawn(move || bench::serve(&server_socket));

    let mut stage = Stage {
        cluster: &mut cluster,
        client: Client::new(&client_socket, server, &interrupt)?,
    };
    for act in ACTS {
        let played = (act.play)(&mut stage);
        // A daemon that died explains more than its client's complaint does.
        stage.cluster.check_alive()?;
        format.print(&Outcome {
            act: act.name,
            title: act.title,
            measurement: played.context(format_args!("the demo stopped at: {}", act.title))?,
        })?;
    }

    drop(client_socket);
    cluster.stop()?;
    notice("Every datagram arrived once, whole and in order. The daemons are stopped.");
    Ok(())
}

#[derive(Serialize)]
struct Outcome {
    act: &'static str,
    #[serde(skip)]
    title: &'static str,
    #[serde(flatten)]
    measurement: Measurement,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  {:<17}{}", self.title, self.measurement)
    }
}

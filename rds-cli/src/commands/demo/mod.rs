//! `rds-cli demo`: two real daemons on loopback, measured and then put through faults.

mod cluster;
mod ordeal;
mod relay;
mod stream;

use std::fmt::{self, Display};
use std::thread;
use std::time::Duration;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::cluster::Cluster;
pub use self::cluster::{DAEMON_COMMAND, DaemonArgs, run_daemon};
use self::ordeal::Fault;
use self::relay::Relay;
use super::bench::{self, Client, Measurement};
use crate::endpoint::Target;
use crate::failure::{Context, Result};
use crate::output::{Format, notice};
use crate::wait::Interrupt;

const BENCHMARK_TIME: Duration = Duration::from_secs(1);

struct Act<Script> {
    /// Its name in JSON.
    name: &'static str,
    title: &'static str,
    script: Script,
}

type Benchmark = fn(&mut Client) -> Result<Measurement>;

const BENCHMARKS: [Act<Benchmark>; 3] = [
    Act {
        name: "small_stream",
        title: "small datagrams",
        script: |client| client.stream(64, BENCHMARK_TIME),
    },
    Act {
        name: "large_stream",
        title: "large datagrams",
        script: |client| client.stream(MAX_DATAGRAM_BYTES, BENCHMARK_TIME),
    },
    Act {
        name: "round_trip",
        title: "round trip",
        script: |client| client.pingpong(64, BENCHMARK_TIME),
    },
];

const ORDEALS: [Act<Fault>; 4] = [
    Act {
        name: "packet_loss",
        title: "10% packet loss",
        script: Fault::Loss { percent: 10 },
    },
    Act {
        name: "partition",
        title: "partition",
        script: Fault::Loss { percent: 100 },
    },
    Act {
        name: "sender_killed",
        title: "kill -9, sender",
        script: Fault::Kill { node: 0 },
    },
    Act {
        name: "receiver_killed",
        title: "kill -9, receiver",
        script: Fault::Kill { node: 1 },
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
    let relay = Relay::between(sender.addr, receiver.addr).context("cannot start the relay")?;

    run_benchmarks(&mut cluster, &interrupt, format)?;
    notice("Now with faults, each in the middle of a stream:");
    for act in &ORDEALS {
        act.tell(
            format,
            ordeal::endure(act.script, &mut cluster, &relay, &interrupt),
        )?;
    }

    cluster.stop()?;
    notice("Every datagram arrived once, whole and in order. The daemons are stopped.");
    Ok(())
}

fn run_benchmarks(cluster: &mut Cluster, interrupt: &Interrupt, format: Format) -> Result<()> {
    let [sender, receiver] = &cluster.nodes;
    let client_socket = RdsSocket::bind_at(&sender.socket, 0)?;
    let server_socket = RdsSocket::bind_at(&receiver.socket, 0)?;
    let mut client = Client::new(
        &client_socket,
        Target::Addr(server_socket.local_addr()),
        interrupt,
    )?;
    // It ends with this process. Should it fail sooner, the client's datagrams are refused.
    thread::spawn(move || bench::serve(&server_socket));

    for act in &BENCHMARKS {
        // A client would wait for a dead daemon for ever, so this thread keeps watch.
        let measured = thread::scope(|scope| {
            let run = scope.spawn(|| (act.script)(&mut client));
            cluster
                .wait_until("the benchmark", interrupt, || run.is_finished())
                .inspect_err(|_| interrupt.raise())?;
            run.join().expect("a benchmark does not panic")
        });
        act.tell(format, measured)?;
    }
    Ok(())
}

impl<Script> Act<Script> {
    fn tell(&self, format: Format, result: Result<impl Display + Serialize>) -> Result<()> {
        format.print(&Outcome {
            act: self.name,
            title: self.title,
            figures: result.context(format_args!("the demo stopped at: {}", self.title))?,
        })
    }
}

#[derive(Serialize)]
struct Outcome<Figures> {
    act: &'static str,
    #[serde(skip)]
    title: &'static str,
    #[serde(flatten)]
    figures: Figures,
}

impl<Figures: Display> Display for Outcome<Figures> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  {:<19}{}", self.title, self.figures)
    }
}

//! `rds-cli bench`: throughput and latency, with every payload checked.

mod client;
mod control;
mod histogram;
mod measurement;
pub mod payload;
mod progress;
mod server;

use std::sync::Arc;
use std::time::Duration;

pub use self::client::Client;
pub use self::measurement::Measurement;
pub use self::server::serve;
use super::names::Names;
use super::{Globals, say_listening};
use crate::endpoint::{Destination, Target};
use crate::failure::{Context, Failure, Result};
use crate::output::{Format, print_line};
use crate::units::{parse_datagram_size, parse_duration};
use crate::wait::{Interrupt, STOP_SIGNALS};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Check and count the datagrams of any number of clients, until interrupted
    Serve {
        /// The port to bind, or 0 for any free one
        port: u16,

        #[command(flatten)]
        names: Names,
    },
    /// Send as fast as the server takes them, and print the rate that it saw
    Stream(RunArgs),
    /// Send one at a time, and print percentiles and a histogram of the round trip
    Pingpong(RunArgs),
}

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// HOST:PORT, service/NAME or service/NAME@HOST of a `bench serve`; for `stream`, also group/NAME
    dest: Destination,

    /// The size of each datagram, from 0 to 1MiB
    #[arg(long, value_name = "N", default_value = "64", value_parser = parse_datagram_size)]
    size: usize,

    /// How long to run, such as 500ms or 2s
    #[arg(long, value_name = "D", default_value = "3s", value_parser = parse_duration)]
    duration: Duration,
}

pub fn run(command: Command, globals: &Globals) -> Result<()> {
    match command {
        Command::Serve { port, names } => {
            // The server has nothing to save, so a signal may end it wherever it is.
            for signal in STOP_SIGNALS {
                signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(true.into()))
                    .context("cannot catch signals")?;
            }
            let socket = globals.bind(port)?;
            names.take(&socket, None)?;
            say_listening(&socket);
            match serve(&socket)? {}
        }
        Command::Stream(args) => measure(&args, globals, |client| {
            client.stream(args.size, args.duration)
        }),
        Command::Pingpong(RunArgs {
            dest: Destination::Group(group),
            ..
        }) => Err(
            Failure::usage(format!("cannot time a round trip to group/{group}"))
                .hint("name one server, or use `bench stream`"),
        ),
        Command::Pingpong(args) => measure(&args, globals, |client| {
            client.pingpong(args.size, args.duration)
        }),
    }
}

fn measure(
    args: &RunArgs,
    globals: &Globals,
    run: impl FnOnce(&mut Client) -> Result<Measurement>,
) -> Result<()> {
    let socket = globals.bind(0)?;
    let server = match args.dest.resolve(&socket)? {
        // A run belongs to the server that counts it, so it cannot follow a name.
        Target::Service { text, .. } => Target::Addr(socket.resolve(text)?),
        target => target,
    };
    let interrupt = Interrupt::catch()?;
    let mut client = Client::new(&socket, server, &interrupt)?;
    let (format, sent) = (globals.format(), client.odometer());
    let measurement = progress::shown(format, args.duration, &sent, || run(&mut client))?;
    format.print(&measurement)?;
    match measurement.histogram() {
        Some(histogram) if format == Format::Text => print_line(format_args!("\n{histogram}")),
        _ => Ok(()),
    }
}

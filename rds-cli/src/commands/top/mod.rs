//! `rds-cli top`: a live view of peers and sockets.
//!
//! The `sampler` asks the daemon, the `model` turns its answers into rates, `controls` keeps what the
//! user has chosen, and `draw` makes a picture of those two. Only `screen` touches the terminal.

mod columns;
mod controls;
mod draw;
mod graphs;
mod listing;
mod model;
mod monitor;
mod sampler;
mod screen;
#[cfg(test)]
mod tests;
mod trouble;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{io, thread};

use ratatui::crossterm::event::{self, KeyCode, KeyEvent, KeyModifiers};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;

use self::columns::SortKey;
use self::controls::Controls;
use self::monitor::Monitor;
use self::sampler::Sample;
use self::screen::Screen;
use super::Globals;
use crate::failure::{Context, Result};
use crate::output::{Format, notice, print_line};
use crate::text::json;
use crate::units::parse_duration;
use crate::wait::STOP_SIGNALS;

/// Each sample costs the daemon some work, and the clock's grain would show in the rates.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// How often to look whether the daemon's silence has become worth telling.
const TICK: Duration = Duration::from_millis(500);

/// Events that come within this time share a picture, so keys cannot pile up behind a slow terminal.
const FRAME: Duration = Duration::from_millis(15);

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Keys: Tab moves between the tables. Up, Down, PgUp, PgDn, Home and End select a row, and Enter graphs it. \
Left and Right choose the column to sort by, and r reverses the order. q quits.

With --json it needs no terminal, and prints one line for each interval.")]
pub struct Args {
    /// The time between samples, from 100ms
    #[arg(short, long, value_name = "D", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,

    /// The order of each table that has this column
    #[arg(
        short,
        long,
        value_name = "KEY",
        default_value = "state",
        ignore_case = true
    )]
    sort: SortKey,

    /// Reverse the order
    #[arg(short, long)]
    reverse: bool,

    /// Stop after this many intervals
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        interval if interval < SHORTEST_INTERVAL => Err("the shortest interval is 100ms".into()),
        interval => Ok(interval),
    }
}

#[derive(Debug)]
enum Event {
    Sampled(Result<Box<Sample>>),
    Key(KeyEvent),
    Redraw,
    Suspend,
    Stop,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    if globals.format() == Format::Text {
        screen::check()?;
    }
    // This waits for one that is only starting.
    drop(globals.daemon()?);
    // With no queue, a stalled terminal or pipe holds the sampler back, and nothing piles up.
    let (events, inbox) = mpsc::sync_channel(0);
    let (daemon, interval, samples) = (globals.socket.clone(), args.interval, events.clone());
    spawn(move || {
        sampler::run(daemon.as_deref(), interval, |sample| {
            samples.send(Event::Sampled(sample)).is_ok()
        })
    })?;

    let mut monitor = Monitor::new(interval, Instant::now());
    // A refusal is best told before the screen is taken over.
    if let Ok(Event::Sampled(first)) = inbox.recv_timeout(TICK) {
        monitor.take(first)?;
    }
    let controls = Controls::new(args.sort, args.reverse);
    if globals.format() == Format::Json {
        return print(monitor, &controls, &inbox, args.count);
    }

    let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP]);
    let (mut signals, keys) = (signals.context("cannot catch signals")?, events.clone());
    spawn(move || {
        signals.forever().try_for_each(|signal| match signal {
            SIGTSTP => events.send(Event::Suspend),
            _ => events.send(Event::Stop),
        })
    })?;
    let screen = Screen::open().context("cannot set the terminal up")?;
    // Once the terminal has hung up, crossterm's `read` never returns, so it gets a thread.
    spawn(move || while keys.send(next_input()).is_ok() {})?;
    show(screen, monitor, controls, &inbox, args.count)
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().spawn(work);
    thread.map(drop).context("cannot start a thread")
}

fn next_input() -> Event {
    match event::read() {
        Ok(event::Event::Key(key)) => match (key.code, key.modifiers == KeyModifiers::CONTROL) {
            (KeyCode::Char('q' | 'Q') | KeyCode::F(10), _) | (KeyCode::Char('c'), true) => {
                Event::Stop
            }
            (KeyCode::Char('z'), true) => Event::Suspend,
            (KeyCode::Char('l'), true) => Event::Redraw,
            _ => Event::Key(key),
        },
        Ok(_) => Event::Redraw,
        Err(_) => Event::Stop,
    }
}

fn show(
    mut screen: Screen,
    mut monitor: Monitor,
    mut controls: Controls,
    inbox: &Receiver<Event>,
    count: Option<u64>,
) -> Result<()> {
    let lost = |outcome: io::Result<()>| outcome.context("cannot draw on the terminal");
    while count.is_none_or(|count| monitor.intervals() < count) {
        lost(screen.show(|buffer| draw::all(buffer, &monitor, &mut controls, Instant::now())))?;
        let mut redraw = Instant::now() + TICK;
        while let Some(event) = (redraw.checked_duration_since(Instant::now()))
            .and_then(|left| inbox.recv_timeout(left).ok())
        {
            redraw = redraw.min(Instant::now() + FRAME);
            match event {
                Event::Sampled(sample) => monitor.take(sample)?,
                Event::Key(key) => {
                    if let Some(model) = monitor.model() {
                        controls.press(key.code, model);
                    }
                }
                Event::Redraw => screen.forget(),
                Event::Suspend => lost(screen.suspend())?,
                Event::Stop => return Ok(()),
            }
        }
    }
    Ok(())
}

fn print(
    mut monitor: Monitor,
    controls: &Controls,
    inbox: &Receiver<Event>,
    count: Option<u64>,
) -> Result<()> {
    // There is nothing to restore, so a signal may end it even while its reader holds it up.
    for signal in STOP_SIGNALS {
        signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(true.into()))
            .context("cannot catch signals")?;
    }
    let mut was_absent = false;
    while count.is_none_or(|count| monitor.intervals() < count) {
        let printed = monitor.intervals();
        if let Ok(Event::Sampled(sample)) = inbox.recv_timeout(TICK) {
            monitor.take(sample)?;
        }
        let absence = monitor.absence(Instant::now());
        if let Some(absence) = absence.as_ref().filter(|_| !was_absent) {
            notice(format_args!("waiting for the daemon: {}", absence.why));
        }
        was_absent = absence.is_some();
        if let Some(model) = monitor.model().filter(|_| monitor.intervals() > printed) {
            let peers = controls.peers.order.of(&model.peers);
            let sockets = controls.sockets.order.of(&model.sockets);
            print_line(json(&model.report(peers, sockets)))?;
        }
    }
    Ok(())
}

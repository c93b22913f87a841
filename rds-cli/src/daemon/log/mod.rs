//! The daemon's log: its format, where it goes, and its level.

mod entry;
mod writer;

use std::env;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use rds_proto::local::LogLevel;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context as LayerContext, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, reload};

use self::entry::Entry;
use self::writer::LogWriter;
use crate::failure::{Context, Failure, Result};
use crate::output::notice;

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

const LEVELS: [(LogLevel, &str, LevelFilter); 6] = [
    (LogLevel::Off, "off", LevelFilter::OFF),
    (LogLevel::Error, "error", LevelFilter::ERROR),
    (LogLevel::Warn, "warn", LevelFilter::WARN),
    (LogLevel::Info, "info", LevelFilter::INFO),
    (LogLevel::Debug, "debug", LevelFilter::DEBUG),
    (LogLevel::Trace, "trace", LevelFilter::TRACE),
];

static WRITER: LogWriter = LogWriter::new();
static STARTED: OnceLock<(LogFormat, reload::Handle<LevelFilter, Registry>)> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
    Journal,
}

pub fn parse_format(text: &str) -> Result<LogFormat, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        "journal" => Ok(LogFormat::Journal),
        _ => Err("expected text, json or journal"),
    }
}

pub fn parse_level(text: &str) -> Result<LogLevel, &'static str> {
    let text = text.trim().to_ascii_lowercase().replace("warning", "warn");
    let found = LEVELS.into_iter().find(|&(_, name, _)| name == text);
    (found.map(|(level, ..)| level)).ok_or("expected off, error, warn, info, debug or trace")
}

/// For a flag that ignores case. Unlike the bare function, it tells completions its values.
pub fn level_argument() -> impl TypedValueParser<Value = LogLevel> {
    PossibleValuesParser::new(LEVELS.map(|(_, name, _)| name)).try_map(|text| parse_level(&text))
}

pub fn format_argument() -> impl TypedValueParser<Value = LogFormat> {
    PossibleValuesParser::new(["text", "json", "journal"]).try_map(|text| parse_format(&text))
}

pub fn level_name(level: LogLevel) -> &'static str {
    LEVELS[level as usize].1
}

pub fn level_from_environment() -> Result<Option<LogLevel>> {
    let Some(value) = env::var_os("RDS_LOG").filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    (parse_level(&value.to_string_lossy()).map(Some)).map_err(|expected| {
        Failure::usage(format!("RDS_LOG is {value:?}, which is not a log level")).hint(expected)
    })
}

/// Without a format, it is the journal's if standard error leads there, and else text.
pub fn start(format: Option<LogFormat>, level: LogLevel) -> Result<()> {
    let format = match format {
        Some(format) => format,
        None if is_journal(io::stderr()) && connect_to_journal().is_ok() => LogFormat::Journal,
        None => LogFormat::Text,
    };
    // A log that cannot be written has nowhere to say so.
    let started = if format == LogFormat::Journal {
        let journal = connect_to_journal().map_err(|cause| {
            Failure::new(format!("cannot log to the journal at {JOURNAL_SOCKET}"))
                .caused_by(cause)
                .hint("without systemd, use --log-format text or json")
        })?;
        // By its path each time, since journald may be restarted.
        WRITER.start(
            move |entry| drop(journal.send_to(entry, JOURNAL_SOCKET)),
            tell_dropped,
        )
    } else {
        WRITER.start(|line| drop(io::stderr().write_all(line)), tell_dropped)
    };
    started.context("cannot start the log's thread")?;

    let has_colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let lines = match format {
        LogFormat::Text => tracing_subscriber::fmt::layer()
            .with_target(false)
            .with_writer(|| &WRITER)
            .with_ansi(io::stderr().is_terminal() && has_colour)
            // Complaining of a closed standard error, on standard error, would panic.
            .log_internal_errors(false)
            .boxed(),
        LogFormat::Json => Structured(Entry::to_json).boxed(),
        LogFormat::Journal => Structured(Entry::to_journal).boxed(),
    };
    let (filter, handle) = reload::Layer::new(LEVELS[level as usize].2);
    Registry::default().with(filter).with(lines).init();
    let _ = STARTED.set((format, handle));
    Ok(())
}

/// Changes the level, if given one, and returns that which holds.
pub fn control_level(wanted: Option<LogLevel>) -> LogLevel {
    let current = LEVELS.into_iter().find(|it| it.2 == LevelFilter::current());
    let current = current.map_or(LogLevel::Off, |(level, ..)| level);
    let (Some(wanted), Some((_, handle))) = (wanted.filter(|&it| it != current), STARTED.get())
    else {
        return current;
    };
    let (_, name, filter) = LEVELS[wanted as usize];
    // It is told under the wider of the two levels.
    let tell = || tracing::info!("the log level is now {name}");
    let is_widening = filter > LevelFilter::current();
    (!is_widening).then(tell);
    // It fails only if the subscriber has been dropped, and ours is global.
    let _ = handle.reload(filter);
    is_widening.then(tell);
    wanted
}

/// Says why the daemon is ending, if it failed, and gives the log a moment to be written. Returns
/// the outcome, unless it is a failure that needs no printing.
pub fn finish(outcome: Result<()>) -> Option<Result<()>> {
    let is_written = WRITER.finish();
    match outcome {
        // With nobody reading standard error, printing the failure would never end.
        Err(_) if !is_written => None,
        Err(failure) if matches!(STARTED.get(), Some((LogFormat::Json, _))) => {
            let line = Entry::error(failure.to_line()).to_json();
            notice(String::from_utf8_lossy(line.trim_ascii_end()));
            None
        }
        outcome => Some(outcome),
    }
}

fn tell_dropped(lines: u64) {
    tracing::error!(lines, "dropped log lines: the log was not being read");
}

/// systemd names the stream that it gave us, in case it has been redirected since.
fn is_journal(stream: impl AsFd) -> bool {
    let file = stream.as_fd().try_clone_to_owned().map(File::from);
    let found = file.and_then(|file| file.metadata());
    found.is_ok_and(|it| env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", it.dev(), it.ino())))
}

fn connect_to_journal() -> io::Result<UnixDatagram> {
    UnixDatagram::unbound()?.connect(JOURNAL_SOCKET)?;
    UnixDatagram::unbound()
}

/// Writes each event in a form that keeps its fields apart.
struct Structured(fn(&Entry) -> Vec<u8>);

impl<S: Subscriber> Layer<S> for Structured {
    fn on_event(&self, event: &Event<'_>, _: LayerContext<'_, S>) {
        WRITER.queue(self.0(&Entry::of(event)));
    }
}

//! The arguments, the start-up and the reloading of `rdsd`.

pub mod file;
mod settings;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::{env, thread};

use clap::Parser;
use rds_daemon::{Config, Daemon, Reloader};
use rustix::process::{DumpableBehavior, Resource, getrlimit, set_dumpable_behavior, setrlimit};
use signal_hook::consts::SIGHUP;
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

use self::settings::Settings;
use crate::failure::{Context, Failure, Result};
use crate::key_file::KeyFile;
use crate::log_writer::LOG;
use crate::output::print_line;
use crate::trusted_file::Reader;
use crate::wait::Interrupt;

/// The Reliable Datagram Sockets daemon: one for each host
///
/// Runs in the foreground until SIGTERM or SIGINT, and logs to standard error at the level in
/// $RDS_LOG (off, error, warn, info, debug or trace). Its socket appears once it is ready. SIGHUP
/// has it read its config file and its key file again.
#[derive(Debug, Parser)]
#[command(name = "rdsd", version)]
pub struct Args {
    /// A TOML file with any of the settings below, the local policy and the quotas. A flag overrides it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Check the settings and the files, and exit without starting
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    settings: Settings,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if self.check {
            self.check()
        } else {
            Ok(self.start()?.run()?)
        }
    }

    fn check(&self) -> Result<()> {
        let config = self.load(Reader::SomeDaemon)?;
        config.check()?;
        for warning in config.warnings() {
            let _ = writeln!(io::stderr(), "warning: {warning}");
        }
        let keys = (config.keys).map_or("no key".into(), |keys| format!("key {keys}"));
        print_line(format_args!("ok: would serve {}, with {keys}", config.addr))
    }

    /// Returns a daemon that is ready, that SIGTERM and SIGINT will stop, and that SIGHUP will reload.
    pub fn start(self) -> Result<Daemon> {
        // Whoever sees the socket appear may signal at once, before the daemon listens for it.
        let hang_ups = Signals::new([SIGHUP]).context("cannot catch signals")?;
        let config = self.load(Reader::ThisProcess)?;
        start_logging()?;
        raise_descriptor_limit();
        let early_signal = Interrupt::catch()?;
        let mut daemon = Daemon::start(&config)?;
        daemon.stop_on_signals()?;
        if early_signal.is_raised() {
            daemon.stopper().stop();
        }
        // Files and the user database may block, so they are read off the event loop.
        let reloader = daemon.reloader();
        (thread::Builder::new().name("reloader".into()))
            .spawn(move || self.reload_on(hang_ups, &reloader))
            .context("cannot start the thread that reloads")?;
        Ok(daemon)
    }

    fn reload_on(&self, mut hang_ups: Signals, reloader: &Reloader) {
        for _ in hang_ups.forever() {
            let config = self.load(Reader::ThisProcess);
            if let Err(failure) = config.and_then(|config| Ok(reloader.reload(config)?)) {
                tracing::error!(
                    "not reloaded, so nothing has changed: {}",
                    failure.to_line()
                );
            }
        }
    }

    /// Reads the files, and puts the flags over them.
    fn load(&self, reader: Reader) -> Result<Config> {
        let (mut config, key_file) = match &self.config {
            Some(path) => file::read(path, reader)?,
            None => Default::default(),
        };
        self.settings.apply_to(&mut config);
        if let Some(path) = self.settings.key_file.as_ref().or(key_file.as_ref()) {
            // No core file gets the key, nor does a debugger run by another process of this user.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)
                .map_err(io::Error::from)
                .context("cannot keep the key out of core dumps")?;
            config.keys = Some(KeyFile::read(path, reader)?.0.keyring());
        }
        Ok(config)
    }
}

/// Each client costs a descriptor, and the usual soft limit of 1,024 only protects `select`.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!(%error, "cannot raise the limit on open files, so fewer sockets will fit");
    }
}

fn start_logging() -> Result<()> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty());
    let level = match setting("RDS_LOG") {
        None => LevelFilter::INFO,
        Some(level) => level.to_string_lossy().trim().parse().map_err(|_| {
            Failure::usage(format!("RDS_LOG is {level:?}, which is not a log level"))
                .hint("use off, error, warn, info, debug or trace")
        })?,
    };
    LOG.start(io::stderr())
        .map_err(|cause| Failure::new(format!("cannot start the log's thread: {cause}")))?;
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(|| &LOG)
        .with_ansi(io::stderr().is_terminal() && setting("NO_COLOR").is_none())
        // Complaining of a closed standard error, on standard error, would panic.
        .log_internal_errors(false)
        .init();
    Ok(())
}

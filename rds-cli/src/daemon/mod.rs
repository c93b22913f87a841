//! The arguments, the start-up and the reloading of `rdsd`.

pub mod file;
pub mod log;
mod metrics;
mod observer;
mod settings;
mod supervisor;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread;

use clap::Parser;
use rds_daemon::{Config, Daemon, Reloader};
use rds_proto::local::LogLevel;
use rustix::process::{DumpableBehavior, Resource, getrlimit, set_dumpable_behavior, setrlimit};
use signal_hook::consts::SIGHUP;
use signal_hook::iterator::Signals;

use self::log::LogFormat;
use self::settings::Settings;
use crate::failure::{Context, Failure, Result};
use crate::key_file::KeyFile;
use crate::output::print_line;
use crate::trusted_file::Reader;
use crate::wait::Interrupt;

/// The Reliable Datagram Sockets daemon: one for each host
///
/// Runs in the foreground until SIGTERM or SIGINT, and logs to standard error. Its socket appears
/// once it is ready. SIGHUP has it read its config file and its key file again.
#[derive(Debug, Parser)]
#[command(name = "rdsd", version)]
#[command(
    after_long_help = "The packaged service reads /etc/rds/rds.toml, and listens at \
    /run/rds/rds.sock. See also rds-cli(1), and the manual in /usr/share/doc/rds/docs."
)]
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

/// All that the flags, the environment and the files come to.
#[derive(Debug)]
struct Loaded {
    config: Config,
    log_level: LogLevel,
    outputs: Outputs,
}

/// The settings of this process that only a restart can change.
#[derive(Clone, Copy, Debug)]
struct Outputs {
    metrics: Option<SocketAddr>,
    log_format: Option<LogFormat>,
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
        let config = self.load(Reader::SomeDaemon)?.config;
        if let Some(path) = (config.state_dir.as_ref()).filter(|it| it.exists() && !it.is_dir()) {
            let path = path.display();
            return Err(Failure::new(format!(
                "cannot keep state in {path}: it is not a directory"
            )));
        }
        for warning in config.warnings() {
            let _ = writeln!(io::stderr(), "warning: {warning}");
        }
        print_line(format_args!("ok: would serve {}", describe(&config)))
    }

    /// Returns a daemon that is ready, that SIGTERM and SIGINT will stop, and that SIGHUP will reload.
    pub fn start(self) -> Result<Daemon> {
        // Whoever sees the socket appear may signal at once, before the daemon listens for it.
        let hang_ups = Signals::new([SIGHUP]).context("cannot catch signals")?;
        let loaded = self.load(Reader::ThisProcess)?;
        log::start(loaded.outputs.log_format, loaded.log_level)?;
        raise_descriptor_limit();
        let early_signal = Interrupt::catch()?;
        let listener = loaded.outputs.metrics.map(metrics::listen).transpose()?;
        let mut daemon = Daemon::start(&loaded.config)?;
        daemon.stop_on_signals()?;
        if early_signal.is_raised() {
            daemon.stopper().stop();
        }
        daemon.set_log_control(Box::new(log::control_level));
        if let Some(listener) = listener {
            metrics::serve(listener, daemon.socket_path())?;
        }
        supervisor::start_watchdog(daemon.socket_path())
            .context("cannot start the watchdog's thread")?;
        supervisor::say_ready(&format!("serving {}", describe(&loaded.config)));
        // Files and the user database may block, so they are read off the event loop.
        let reloader = daemon.reloader();
        (thread::Builder::new().name("reloader".into()))
            .spawn(move || self.reload_on(hang_ups, &reloader, loaded.outputs))
            .context("cannot start the thread that reloads")?;
        Ok(daemon)
    }

    fn reload_on(&self, mut hang_ups: Signals, reloader: &Reloader, outputs: Outputs) {
        for _ in hang_ups.forever() {
            supervisor::say_reloading();
            let status = self.reload(reloader, outputs).unwrap_or_else(|failure| {
                let why = failure.to_line();
                let status = format!("not reloaded, so nothing has changed: {why}");
                tracing::error!("{status}");
                status
            });
            supervisor::say_ready(&status);
        }
    }

    /// Returns the daemon's new status.
    fn reload(&self, reloader: &Reloader, outputs: Outputs) -> Result<String> {
        let loaded = self.load(Reader::ThisProcess)?;
        for (name, is_same) in [
            ("metrics", loaded.outputs.metrics == outputs.metrics),
            (
                "log-format",
                loaded.outputs.log_format == outputs.log_format,
            ),
        ] {
            if !is_same {
                return Err(Failure::new(format!("only a restart can change {name}"))
                    .hint("restart the daemon, or undo that and reload the rest"));
            }
        }
        let status = format!("serving {}", describe(&loaded.config));
        reloader.reload(loaded.config)?;
        log::control_level(Some(loaded.log_level));
        Ok(status)
    }

    /// Reads the files, puts the flags over them, and checks the whole.
    fn load(&self, reader: Reader) -> Result<Loaded> {
        let file = (self.config.as_ref()).map(|path| file::read(path, reader));
        let file = file.transpose()?.unwrap_or_default();
        let (flags, in_file) = (&self.settings, &file.settings);
        let mut config = file.config.clone();
        flags.apply_to(&mut config);
        if let Some(path) = flags.key_file.as_ref().or(in_file.key_file.as_ref()) {
            // No core file gets the key, nor does a debugger run by another process of this user.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)
                .map_err(io::Error::from)
                .context("cannot keep the key out of core dumps")?;
            config.keys = Some(KeyFile::read(path, reader)?.0.keyring());
        }
        if let Err(error) = config.check() {
            let is_of_a_flag = error.setting().is_some_and(|name| flags.has(name));
            return match (&self.config, file.locate(&error)) {
                (Some(path), Some(failure)) if !is_of_a_flag => {
                    Err(failure).context(file::cannot_use(path))
                }
                _ => Err(error.into()),
            };
        }
        let log_level = flags.log_level.or(log::level_from_environment()?);
        Ok(Loaded {
            config,
            log_level: log_level.or(in_file.log_level).unwrap_or(LogLevel::Info),
            outputs: Outputs {
                metrics: flags.metrics.or(in_file.metrics),
                log_format: flags.log_format.or(in_file.log_format),
            },
        })
    }
}

fn describe(config: &Config) -> String {
    match &config.keys {
        Some(keys) => format!("{}, with key {keys}", config.addr),
        None => format!("{}, with no key", config.addr),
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

//! A pseudo-terminal, for commands that behave differently on one.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::process::{Pid, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use system_tests::{Signal, wait_until};

/// A command that has a terminal of 80 by 24 to itself, as in a login.
pub struct Terminal {
    /// The user's side: what is written here is typed, and what is read is shown.
    screen: Option<File>,
    line: File,
    child: Child,
    shown: Vec<u8>,
    /// How much of that an earlier wait has passed.
    passed: usize,
}

impl Terminal {
    pub fn run(command: &Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&screen).unwrap();
        rustix::io::ioctl_fionbio(&screen, true).unwrap();
        let line = File::from(pty::ioctl_tiocgptpeer(&screen, flags).unwrap());
        let size = Winsize {
            ws_col: 80,
            ws_row: 24,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        termios::tcsetwinsize(&line, size).unwrap();
        let child = Command::new("setsid")
            .arg("--ctty")
            .arg(command.get_program())
            .args(command.get_args())
            .env("TERM", "xterm")
            .env_remove("NO_COLOR")
            .envs(
                command
                    .get_envs()
                    .filter_map(|(name, value)| Some((name, value?))),
            )
            .stdin(line.try_clone().unwrap())
            .stdout(line.try_clone().unwrap())
            .stderr(line.try_clone().unwrap())
            .spawn()
            .unwrap();
        Self {
            screen: Some(screen),
            line,
            child,
            shown: Vec::new(),
            passed: 0,
        }
    }

    pub fn press(&mut self, keys: &str) {
        let screen = self.screen.as_mut().unwrap();
        screen.write_all(keys.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn hang_up(&mut self) {
        self.screen = None;
    }

    /// Whether it echoes and edits lines, as a shell expects to find it.
    pub fn is_cooked(&self) -> bool {
        let modes = termios::tcgetattr(&self.line).unwrap().local_modes;
        modes.contains(LocalModes::ECHO | LocalModes::ICANON)
    }

    /// All that it has been sent, escape sequences included.
    pub fn shown(&mut self) -> String {
        if let Some(screen) = &mut self.screen {
            // It ends in `WouldBlock`, having kept what there was.
            let _ = screen.read_to_end(&mut self.shown);
        }
        String::from_utf8_lossy(&self.shown).into_owned()
    }

    /// Waits until `word` is sent, later than the one that was last waited for.
    #[track_caller]
    pub fn wait_for(&mut self, word: &str) {
        wait_until(word, || {
            let found = self.shown()[self.passed..].find(word);
            self.passed += found.map_or(0, |at| at + word.len());
            found.is_some()
        });
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until("it has ended", || {
            self.shown();
            self.child.try_wait().unwrap().is_some()
        });
        self.child.wait().unwrap().code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

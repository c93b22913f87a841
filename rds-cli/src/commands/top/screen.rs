//! The terminal, which is given back as it was found however `top` ends.
//!
//! Ratatui's `Terminal` is not used: it panics when dropped after a hang-up, and trusts any size.

use std::io::{self, BufWriter, IsTerminal, Stdout};
use std::{env, panic};

use ratatui::backend::{Backend, CrosstermBackend};
use ratatui::buffer::Buffer;
use ratatui::crossterm::{cursor, execute, terminal};
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use signal_hook::consts::SIGSTOP;

use crate::failure::{Failure, Result};

/// The most columns, and the most lines, that are drawn on.
const MAX_SIDE: u16 = 500;

/// Fails unless there is a terminal to draw on, and to read keys from.
pub fn check() -> Result<()> {
    let problem = if !io::stdout().is_terminal() {
        "standard output is not a terminal"
    } else if !io::stdin().is_terminal() {
        "standard input is not a terminal"
    } else if env::var_os("TERM").is_some_and(|name| name == "dumb") {
        "TERM says that this one cannot move its cursor"
    } else {
        return Ok(());
    };
    Err(Failure::usage("`top` needs a terminal").caused_by(problem).hint(
        "`rds-cli --json top` prints a line for each interval, and `rds-cli info` prints tables; over ssh, add -t",
    ))
}

#[derive(Debug)]
pub struct Screen {
    backend: CrosstermBackend<BufWriter<Stdout>>,
    /// What the terminal shows, so that only changes need be sent.
    shown: Buffer,
    has_colour: bool,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            // Or the message would vanish with the screen.
            give_back();
            report(panic);
        }));
        let screen = Self {
            backend: CrosstermBackend::new(BufWriter::new(io::stdout())),
            shown: Buffer::default(),
            has_colour: env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        };
        take_over().map(|()| screen)
    }

    pub fn show(&mut self, draw: impl FnOnce(&mut Buffer)) -> io::Result<()> {
        let area = area()?;
        if self.shown.area != area {
            self.backend.clear()?;
            self.shown = Buffer::empty(area);
        }
        let mut next = Buffer::empty(area);
        draw(&mut next);
        if !self.has_colour {
            // Crossterm would send a reset in place of each colour, and so lose bold and reverse too.
            next.set_style(area, Style::new().fg(Color::Reset));
        }
        self.backend.draw(self.shown.diff_iter(&next))?;
        self.shown = next;
        self.backend.flush()
    }

    /// Has the next picture drawn from scratch.
    pub fn forget(&mut self) {
        self.shown = Buffer::default();
    }

    /// Stops the process, with the terminal left to the shell, and returns when it is continued.
    pub fn suspend(&mut self) -> io::Result<()> {
        give_back();
        signal_hook::low_level::raise(SIGSTOP)?;
        self.forget();
        take_over()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

fn area() -> io::Result<Rect> {
    let size = rustix::termios::tcgetwinsize(io::stdout())?;
    // A serial line does not know its size.
    let side = |told: u16, usual| if told == 0 { usual } else { told.min(MAX_SIDE) };
    Ok(Rect::new(
        0,
        0,
        side(size.ws_col, 80),
        side(size.ws_row, 24),
    ))
}

fn take_over() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide)
}

/// A terminal that cannot be restored has gone, and there is nobody to tell.
fn give_back() {
    if terminal::is_raw_mode_enabled().is_ok_and(|is_raw| is_raw) {
        let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
        let _ = terminal::disable_raw_mode();
    }
}

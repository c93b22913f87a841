//! Why a command stopped short, and the one place that says so and picks the exit status.

use std::fmt::{Display, Write};
use std::io;
use std::process::ExitCode;

use serde::Serialize;

use crate::output::{Format, notice};
use crate::text::{self, printable};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// What failed, why, and what to try. Its JSON form is part of the interface.
#[derive(Debug, Serialize)]
pub struct Failure {
    #[serde(skip)]
    kind: Kind,
    error: String,
    causes: Vec<String>,
    hint: Option<String>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Failed,
    Usage,
    ClosedPipe,
}

impl Failure {
    pub fn new(error: impl Display) -> Self {
        Self {
            kind: Kind::Failed,
            error: error.to_string(),
            causes: Vec::new(),
            hint: None,
        }
    }

    /// A mistake in the arguments or the environment.
    pub fn usage(error: impl Display) -> Self {
        Self {
            kind: Kind::Usage,
            ..Self::new(error)
        }
    }

    /// A failed write to standard output. A reader that has seen enough is no error.
    pub fn output(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::BrokenPipe => Kind::ClosedPipe,
            _ => Kind::Failed,
        };
        Self {
            kind,
            ..Self::new("cannot write to standard output").caused_by(error)
        }
    }

    pub fn caused_by(mut self, cause: impl Display) -> Self {
        self.causes.push(cause.to_string());
        self
    }

    pub fn hint(mut self, hint: impl Display) -> Self {
        self.hint = Some(hint.to_string());
        self
    }

    /// Adds what went wrong next. The first failure keeps the headline and the hint.
    pub fn and_then(self, next: Self) -> Self {
        self.caused_by(format!("then: {}", next.error))
    }

    /// Says what was being attempted, and makes the former headline its cause.
    fn under(mut self, error: impl Display) -> Self {
        let cause = std::mem::replace(&mut self.error, error.to_string());
        self.causes.insert(0, cause);
        self
    }

    /// All of it on one line, for a log.
    pub fn to_line(&self) -> String {
        let parts = [&self.error].into_iter().chain(&self.causes);
        let mut line = Vec::from_iter(parts.map(String::as_str)).join(": ");
        if let Some(hint) = &self.hint {
            let _ = write!(line, "; {hint}");
        }
        printable(&line)
    }

    fn to_text(&self) -> String {
        let mut lines = format!("error: {}", printable(&self.error));
        let causes = self.causes.iter().map(|cause| ("caused by", cause));
        for (label, line) in causes.chain(self.hint.iter().map(|hint| ("hint", hint))) {
            let _ = write!(lines, "\n  {label}: {}", printable(line));
        }
        lines
    }
}

/// Prints the failure, if there is one, and returns the exit status.
pub fn conclude(outcome: Result<()>, format: Format) -> ExitCode {
    let Err(failure) = outcome else {
        return ExitCode::SUCCESS;
    };
    let status = match failure.kind {
        Kind::ClosedPipe => return ExitCode::SUCCESS,
        Kind::Failed => 1,
        Kind::Usage => 2,
    };
    match format {
        Format::Text => notice(failure.to_text()),
        Format::Json => notice(text::json(&failure)),
    }
    ExitCode::from(status)
}

/// Puts what was being attempted above an error.
pub trait Context<T> {
    fn context(self, error: impl Display) -> Result<T>;
}

impl<T, E: Into<Failure>> Context<T> for Result<T, E> {
    fn context(self, error: impl Display) -> Result<T> {
        self.map_err(|cause| cause.into().under(error))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}

impl From<rds_sock::Error> for Failure {
    fn from(error: rds_sock::Error) -> Self {
        Self {
            hint: error.hint(),
            ..Self::new(error.problem())
        }
    }
}

impl From<rds_daemon::Error> for Failure {
    fn from(error: rds_daemon::Error) -> Self {
        Self {
            hint: error.hint(),
            ..Self::new(error.problem())
        }
    }
}

impl From<clap::Error> for Failure {
    fn from(error: clap::Error) -> Self {
        // The first paragraph is the complaint; the usage summary follows it.
        let rendered = error.to_string();
        let complaint = rendered.lines().take_while(|line| !line.is_empty());
        let complaint = complaint.map(str::trim).collect::<Vec<_>>().join(" ");
        Self::usage(complaint.trim_start_matches("error: ")).hint("`--help` shows the usage")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_gives_the_attempt_then_the_causes_then_the_hint() {
        let cause = Failure::new("middle").caused_by("root\x1b").hint("retry");
        let failure = Err::<(), _>(cause).context("top").unwrap_err();
        assert_eq!(
            failure.to_text(),
            "error: top\n  caused by: middle\n  caused by: root\\x1b\n  hint: retry"
        );
    }
}

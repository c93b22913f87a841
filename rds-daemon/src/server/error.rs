//! Why a daemon could not start, or had to stop.

use std::{fmt, io};

/// What failed and why, with what to try where there is something.
#[derive(Debug)]
pub struct Error {
    problem: String,
    hint: Option<&'static str>,
    setting: Option<&'static str>,
}

impl Error {
    pub(super) fn new(problem: String) -> Self {
        Self {
            problem,
            hint: None,
            setting: None,
        }
    }

    /// "cannot `action`: `cause`".
    pub(super) fn cannot(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        Self::new(format!("cannot {action}: {}", cause.into()))
    }

    pub(super) fn hint_at(self, hint: &'static str) -> Self {
        Self {
            hint: Some(hint),
            ..self
        }
    }

    /// Blames `setting`.
    pub(super) fn about(self, setting: &'static str) -> Self {
        let setting = Some(setting);
        Self { setting, ..self }
    }

    /// The key of the config file that is at fault. For `rdsd`: no promise of stability covers it.
    #[doc(hidden)]
    pub fn setting(&self) -> Option<&'static str> {
        self.setting
    }

    /// What failed, and why.
    pub fn problem(&self) -> String {
        self.problem.clone()
    }

    /// What to try.
    pub fn hint(&self) -> Option<String> {
        self.hint.map(String::from)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem)?;
        self.hint.map_or(Ok(()), |hint| write!(f, "; {hint}"))
    }
}

impl std::error::Error for Error {}

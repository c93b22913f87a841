//! What `doctor` prints. The names in its JSON are a promise.

use std::fmt::{self, Display};
use std::net::IpAddr;

use serde::Serialize;

use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    /// Everything works, and something could be better.
    Advice,
    Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Daemon,
    Buffers,
    Store,
    Quotas,
    Ports,
    Cluster,
    Sessions,
    Peer,
    Mtu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NoDaemon,
    DaemonStuck,
    DaemonBusy,
    NoPermission,
    UntrustedSocket,
    VersionMismatch,
    SmallBuffers,
    StoreFull,
    UserAtQuota,
    CongestedPort,
    NoMaster,
    UnknownHost,
    NoRoute,
    NotAllowed,
    HostUnreachable,
    PortFiltered,
    NothingListening,
    WrongKey,
    WrongCluster,
    AlternateAddress,
    CallRefused,
    MtuBlackHole,
    SessionDown,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: Check,
    pub severity: Severity,
    pub cause: Option<Cause>,
    pub message: String,
    pub cure: Option<String>,
    pub command: Option<String>,
    /// The host to run it on, if not this one.
    pub run_on: Option<IpAddr>,
    #[serde(flatten)]
    pub subject: Subject,
}

/// What a finding is about, as far as each field applies.
#[derive(Debug, Default, Serialize)]
pub struct Subject {
    pub peer: Option<IpAddr>,
    pub port: Option<u16>,
    pub pid: Option<u32>,
    pub process: Option<String>,
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub mtu: Option<u32>,
}

impl Check {
    pub fn ok(self, message: impl Display) -> Finding {
        Finding {
            check: self,
            severity: Severity::Ok,
            cause: None,
            message: message.to_string(),
            cure: None,
            command: None,
            run_on: None,
            subject: Subject::default(),
        }
    }

    pub fn fault(self, cause: Cause, message: impl Display, cure: impl Display) -> Finding {
        Finding {
            severity: Severity::Fault,
            cause: Some(cause),
            cure: Some(cure.to_string()),
            ..self.ok(message)
        }
    }
}

impl Finding {
    /// Makes a fault mere advice, if `is_harmless`.
    pub fn advice_if(mut self, is_harmless: bool) -> Self {
        if is_harmless {
            self.severity = self.severity.min(Severity::Advice);
        }
        self
    }

    pub fn run(mut self, command: impl Display) -> Self {
        self.command = Some(command.to_string());
        self
    }

    pub fn run_on(mut self, host: IpAddr, command: impl Display) -> Self {
        self.run_on = Some(host);
        self.run(command)
    }

    pub fn about(self, subject: Subject) -> Self {
        Self { subject, ..self }
    }
}

/// A variant's name in JSON, as words.
fn words(variant: &impl Serialize) -> String {
    let name = crate::text::json(variant);
    name.trim_matches('"')
        .replace('_', " ")
        .replace("mtu", "MTU")
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = match self.severity {
            Severity::Ok => "ok",
            Severity::Advice => "advice",
            Severity::Fault => "FAULT",
        };
        let topic = (self.cause.as_ref()).map_or_else(|| words(&self.check), words);
        write!(f, "{mark:<7} {topic}: {}", printable(&self.message))?;
        if let Some(cure) = &self.cure {
            write!(f, "\n        cure: {}", printable(cure))?;
        }
        if let Some(command) = &self.command {
            let place = (self.run_on).map_or("here".into(), |host| format!("on {host}"));
            // Alone on its line, to be pasted.
            write!(
                f,
                "\n        run {place}:\n          {}",
                printable(command)
            )?;
        }
        Ok(())
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// As it was given.
    host: Option<String>,
    pub faults: u64,
    findings: Vec<Finding>,
}

impl Report {
    /// The worst comes last, where a terminal leaves it in sight.
    pub fn new(host: Option<&str>, mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| finding.severity);
        let faults = findings.iter().filter(|it| it.severity == Severity::Fault);
        Self {
            host: host.map(String::from),
            faults: faults.count() as u64,
            findings,
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = Vec::from_iter(self.findings.iter().map(Finding::to_string));
        f.write_str(&lines.join("\n"))
    }
}

//! The datagrams that were not delivered, and whether that is a reason to stop.

use std::net::IpAddr;

use rds_sock::{Error, Fate, Refusal, Report};

use crate::endpoint::Target;
use crate::failure::Failure;
use crate::output::notice;
use crate::units::{counted, grouped};

/// All failures are counted, and this many kinds are described.
const KINDS_KEPT: usize = 8;

#[derive(Default)]
pub struct Failures {
    count: u64,
    is_fatal: bool,
    /// The first report of each kind, and how many datagrams have shared its fate.
    kinds: Vec<(Report, u64)>,
}

impl Failures {
    pub fn add(&mut self, report: Report, target: &Target) {
        let is_fatal = !spares_later_datagrams(&report, target);
        self.is_fatal |= is_fatal;
        self.count += report.count();
        let kind = |report: &Report| (report.destination(), report.member(), report.fate());
        let mut kinds = self.kinds.iter_mut();
        if let Some((_, count)) = kinds.find(|(first, _)| kind(first) == kind(&report)) {
            *count += report.count();
        } else if self.kinds.len() < KINDS_KEPT {
            // The input may stay open for days.
            if !is_fatal {
                let receiver = receiver(&report, target);
                notice(format_args!(
                    "not delivered to {receiver}: {}",
                    report.fate()
                ));
            }
            let count = report.count();
            self.kinds.push((report, count));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Whether there is no point in sending more.
    pub fn is_fatal(&self) -> bool {
        self.is_fatal
    }

    /// Whether any ran out of time.
    pub fn has_overdue(&self) -> bool {
        (self.kinds.iter()).any(|(first, _)| matches!(first.fate(), Fate::Expired | Fate::Unknown))
    }

    pub fn explain(self, sent: u64, target: &Target) -> Failure {
        let sent = counted(sent, "datagram");
        let mut failure = Failure::new(match target {
            Target::Group(_) => {
                format!("sent {sent} to {target}, and not every member got everything")
            }
            _ => format!("{} of {sent} to {target} failed", grouped(self.count)),
        });
        let mut undescribed = self.count;
        for (first, count) in &self.kinds {
            undescribed -= count;
            failure = failure.caused_by(format!(
                "{} for {}: {}",
                counted(*count, "datagram"),
                receiver(first, target),
                first.fate()
            ));
        }
        if undescribed > 0 {
            failure = failure.caused_by(format!("and {} more", grouped(undescribed)));
        }
        let reports = self.kinds.into_iter().map(|(first, _)| first).collect();
        match Error::Undelivered(reports).hint() {
            Some(hint) => failure.hint(hint),
            None => failure,
        }
    }
}

/// One member's trouble is not the others', nor is a service's last holder its next.
fn spares_later_datagrams(report: &Report, target: &Target) -> bool {
    match target {
        Target::Addr(_) => false,
        Target::Group(_) => report.member().is_some(),
        Target::Service { .. } => matches!(
            report.fate(),
            Fate::Refused(Refusal::NoSocket | Refusal::OtherSocket)
        ),
    }
}

fn receiver(report: &Report, target: &Target) -> String {
    let in_group = |member: IpAddr| format!("{member} in {target}");
    match target {
        Target::Service { .. } => format!("{target} at {}", report.destination()),
        _ => report.member().map_or_else(|| target.to_string(), in_group),
    }
}

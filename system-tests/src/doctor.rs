//! What `rds-cli doctor` said.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{Node, run};

const PROMISED_TIME: Duration = Duration::from_secs(10);

/// Making one checks the time that it took, and that its exit status is its verdict.
#[derive(Debug)]
pub struct Diagnosis(Vec<Value>);

impl Diagnosis {
    /// `cli` has all its arguments but the command's own.
    #[track_caller]
    pub fn by(mut cli: Command, host: Option<&str>) -> Self {
        let start = Instant::now();
        let finished = run(cli.args(["doctor", "--json"]).args(host));
        assert!(start.elapsed() < PROMISED_TIME, "too slow: {finished:?}");
        let findings = finished.json()["findings"].as_array().unwrap().clone();
        let has_fault = findings.iter().any(|it| it["severity"] == "fault");
        finished.exits(has_fault.into());
        Self(findings)
    }

    #[track_caller]
    pub fn of(node: &Node) -> Self {
        Self::by(node.cli(&[]), None)
    }

    #[track_caller]
    pub fn of_way(node: &Node, to: impl ToString) -> Self {
        Self::by(node.cli(&[]), Some(&to.to_string()))
    }

    /// All that is not ok, but for small buffers, which are the test machine's own.
    pub fn troubles(&self) -> Vec<&Value> {
        let troubles = self.0.iter().filter(|it| it["severity"] != "ok");
        troubles.filter(|it| it["check"] != "buffers").collect()
    }

    /// The first finding of that check.
    #[track_caller]
    pub fn check(&self, check: &str) -> &Value {
        let found = self.0.iter().find(|it| it["check"] == check);
        found.unwrap_or_else(|| panic!("no {check} in {self:#?}"))
    }

    #[track_caller]
    pub fn is_clean(&self) -> &Self {
        assert!(self.troubles().is_empty(), "{:#?}", self.troubles());
        self
    }

    /// Checks that the one trouble is a fault of that `cause`, with `words` in its message.
    #[track_caller]
    pub fn is_fault(&self, cause: &str, words: &str) -> &Value {
        self.is_only("fault", cause, words)
    }

    #[track_caller]
    pub fn is_advice(&self, cause: &str, words: &str) -> &Value {
        self.is_only("advice", cause, words)
    }

    #[track_caller]
    fn is_only(&self, severity: &str, cause: &str, words: &str) -> &Value {
        let fits = |it: &Value| {
            it["severity"] == severity
                && it["cause"] == cause
                && it["message"].as_str().unwrap().contains(words)
                && it["cure"].is_string()
        };
        match self.troubles()[..] {
            [only] if fits(only) => only,
            ref troubles => panic!("expected {severity} {cause} {words:?}, got {troubles:#?}"),
        }
    }
}

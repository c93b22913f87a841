//! The daemons of a trial: one for each host that needs it.

use std::path::PathBuf;

use anyhow::Result;

use super::Trial;
use crate::contender::Contender;
use crate::testbed::{Host, ProcessId};

impl Trial {
    /// Starts the daemon of `host` before its workers, under that name.
    pub fn start_daemon(&mut self, host: Host, name: &str) -> Result<ProcessId> {
        let daemon = self.launch(host, name, &["--insecure"])?;
        self.await_socket(host).map(|_| daemon)
    }

    /// Starts a daemon on each of `hosts` without waiting for any. All join through the first.
    pub fn start_cluster(&mut self, hosts: &[Host]) -> Result<Vec<ProcessId>> {
        let seed = hosts[0].addr.to_string();
        self.start_daemons(hosts, &["--insecure", "--join", &seed])
    }

    /// Starts a daemon on each of `hosts`, and only then waits for them.
    pub fn start_daemons(&mut self, hosts: &[Host], flags: &[&str]) -> Result<Vec<ProcessId>> {
        let launch = |&host| self.launch(host, "rdsd", flags);
        let daemons = hosts.iter().map(launch).collect::<Result<_>>()?;
        hosts
            .iter()
            .try_for_each(|&host| self.await_socket(host).map(drop))?;
        Ok(daemons)
    }

    /// What `rds-cli --json` prints on `host`.
    pub fn ask_cli(&mut self, host: Host, command: &[&str]) -> Result<serde_json::Value> {
        let socket = self.socket_path(host).display().to_string();
        let words = [command, &["--json", "--socket", &socket]].concat();
        Ok(serde_json::from_str(&self.cli(host, &words)?)?)
    }

    /// The socket of the host's `rdsd`, which is started on first use.
    pub(super) fn daemon_on(&mut self, host: Host, who: Contender, name: &str) -> Result<PathBuf> {
        if self.daemons.iter().all(|&(other, _)| other != host) {
            if who == Contender::Keyed {
                let key_file = self.key_file(host)?;
                self.launch(host, name, &["--key-file", &key_file])?;
            } else {
                self.launch(host, name, &["--insecure"])?;
            }
        }
        self.await_socket(host)
    }

    fn launch(&mut self, host: Host, name: &str, flags: &[&str]) -> Result<ProcessId> {
        let addr = host.addr.to_string();
        let state = self.bed.path(&format!("{addr}.state"));
        let [rdsd, socket, state] =
            [&self.rdsd, &self.socket_path(host), &state].map(|path| path.display().to_string());
        let command = [
            &rdsd,
            "--addr",
            &addr,
            "--socket",
            &socket,
            "--state-dir",
            &state,
        ];
        let extra = self.rdsd_args.clone();
        if !extra.is_empty() {
            (self.notes).insert(format!("rdsd ran with `{}`.", extra.join(" ")));
        }
        let extra: Vec<_> = extra.iter().map(String::as_str).collect();
        let daemon = self.spawn(host, name, &[&command[..], flags, &extra].concat())?;
        self.daemons.push((host, daemon));
        Ok(daemon)
    }

    pub fn socket_path(&self, host: Host) -> PathBuf {
        self.bed.path(&format!("{}.sock", host.addr))
    }

    fn await_socket(&mut self, host: Host) -> Result<PathBuf> {
        let socket = self.socket_path(host);
        let is_ready = |_: &mut _| Ok(socket.exists().then_some(()));
        self.bed.wait_for("rdsd to make its socket", is_ready)?;
        Ok(socket)
    }

    /// The trial's cluster key, which is made on first use.
    fn key_file(&mut self, host: Host) -> Result<String> {
        let path = self.bed.path("key");
        let file = path.display().to_string();
        if !path.exists() {
            self.cli(host, &["keygen", &file])?;
        }
        Ok(file)
    }

    /// Runs the `rds-cli` beside `rdsd`.
    fn cli(&mut self, host: Host, words: &[&str]) -> Result<String> {
        let mut command = vec![self.rdsd.with_file_name("rds-cli").display().to_string()];
        command.extend(words.iter().map(|&word| word.to_owned()));
        self.bed.output(host, "rds-cli", &command)
    }
}

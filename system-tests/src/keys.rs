//! A cluster's key file.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::{Binaries, run};

#[derive(Debug)]
pub struct KeyFile {
    cli: PathBuf,
    path: String,
    _directory: TempDir,
}

impl KeyFile {
    pub fn generate(binaries: &Binaries) -> Self {
        let directory = TempDir::with_prefix_in("rds-key-", "/dev/shm").unwrap();
        let file = Self {
            cli: binaries.cli.clone(),
            path: directory.path().join("key").to_str().unwrap().into(),
            _directory: directory,
        };
        file.keygen(&[]);
        file
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// What gives it to `rdsd`.
    pub fn args(&self) -> [&str; 2] {
        ["--key-file", &self.path]
    }

    /// Runs `rds-cli keygen` on it, and returns its fingerprints, the preferred one first.
    #[track_caller]
    pub fn keygen(&self, options: &[&str]) -> Vec<String> {
        let mut command = Command::new(&self.cli);
        command.args(["keygen", "--json", &self.path]).args(options);
        serde_json::from_value(run(&mut command).succeeds().json()["keys"].take()).unwrap()
    }

    /// That of its preferred key.
    pub fn fingerprint(&self) -> String {
        self.keygen(&["--list"]).remove(0)
    }
}

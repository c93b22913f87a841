//! Where the programs under test are.

use std::env;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct Binaries {
    pub rdsd: PathBuf,
    pub cli: PathBuf,
}

impl Binaries {
    /// Those in `$RDS_BIN_DIR`, else those of the workspace's release build.
    pub fn release() -> Self {
        let directory = env::var_os("RDS_BIN_DIR").map_or_else(release_directory, PathBuf::from);
        let find = |name| {
            directory.join(name).canonicalize().unwrap_or_else(|error| {
                panic!(
                    "no {name} in {}: {error}; run `cargo build --release -p rds-cli`, \
                     or set RDS_BIN_DIR",
                    directory.display()
                )
            })
        };
        Self {
            rdsd: find("rdsd"),
            cli: find("rds-cli"),
        }
    }
}

/// A test runs from `TARGET/PROFILE/deps`, wherever the target directory is.
fn release_directory() -> PathBuf {
    let test = env::current_exe().expect("the test has a path");
    test.ancestors()
        .nth(3)
        .unwrap_or(Path::new("target"))
        .join("release")
}

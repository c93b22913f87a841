"""A Rust project elsewhere can depend on rds-sock by the repository's URL."""

import os
import shutil

from support import ROOT, TARGET, WithDaemon, run

MANIFEST = """
[package]
name = "outsider"
edition = "2024"

[dependencies]
rds-sock = {{ git = "{url}" }}

[profile.dev]
debug = false
"""

MAIN = """
fn main() -> rds_sock::Result<()> {
    let (a, b) = (rds_sock::RdsSocket::bind(0)?, rds_sock::RdsSocket::bind(0)?);
    a.send_to(b"hello", b.local_addr())?;
    a.flush()?;
    b.recv_in_place(|data, from| println!("{} from {from}", data.escape_ascii()))
}
"""


class GitDependency(WithDaemon):
    def test_a_project_outside_the_checkout_sends_a_datagram(self):
        # A repository of the files as they are now, since the checkout may be shallow or edited.
        origin = TARGET / "bindings/origin.git"
        shutil.rmtree(origin, ignore_errors=True)
        run("git", "init", "--bare", origin)
        git = ["git", "--git-dir", origin, "--work-tree", ROOT]
        run(*git, "add", "--all", cwd=ROOT)
        author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
        run(*git, *author, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=ROOT)

        project = self.directory / "outsider"
        (project / "src").mkdir(parents=True)
        (project / "Cargo.toml").write_text(MANIFEST.format(url=origin.as_uri()))
        (project / "src/main.rs").write_text(MAIN)
        # The same versions, profile and directory as the wheel's, to compile them once.
        shutil.copy(ROOT / "bindings/python/Cargo.lock", project)
        environment = os.environ | {"CARGO_TARGET_DIR": str(TARGET / "bindings")}
        printed = run("cargo", "run", cwd=project, env=environment, timeout=600)
        self.assertIn(f"hello from {self.host}:", printed)

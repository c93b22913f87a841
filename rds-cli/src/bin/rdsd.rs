//! The Reliable Datagram Sockets daemon.

fn main() -> std::process::ExitCode {
    rds_cli::daemon_main()
}

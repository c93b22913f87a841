//! The command line of Reliable Datagram Sockets.

fn main() -> std::process::ExitCode {
    rds_cli::cli_main()
}

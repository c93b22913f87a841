//! Answers every datagram with itself. One socket serves every client on every host.
//!
//! ```text
//! cargo run -p rds-examples --bin echo-server -- 4000
//! ```

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};

fn main() -> std::process::ExitCode {
    rds_examples::report(serve())
}

fn serve() -> rds_examples::Outcome {
    let port = std::env::args().nth(1).and_then(|port| port.parse().ok());
    let socket = RdsSocket::bind(port.ok_or("usage: echo-server PORT")?)?;
    eprintln!("listening on {}", socket.local_addr());

    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        let (len, client) = socket.recv_from(&mut buffer)?;
        socket.send_to(&buffer[..len], client)?;

        // Nothing is dropped in silence: an answer to a client that has gone comes back as a
        // report. A server that runs for long must read them, as only so many are kept.
        while let Some(report) = socket.take_report()? {
            eprintln!("{report}");
        }
    }
}

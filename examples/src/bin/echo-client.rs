//! Sends a text to an echo server, and prints the answer.
//!
//! ```text
//! cargo run -p rds-examples --bin echo-client -- 127.0.0.1:4000 hello
//! ```

use std::time::Duration;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> std::process::ExitCode {
    rds_examples::report(ask())
}

fn ask() -> rds_examples::Outcome {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [server, text] = &args[..] else {
        return Err("usage: echo-client HOST:PORT TEXT".into());
    };

    let socket = RdsSocket::bind(0)?;
    socket.send_to(text.as_bytes(), server.as_str())?;
    // There is no retry loop to write: the datagram is delivered, or this says why not.
    socket.flush_timeout(TIMEOUT)?;

    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    let (len, from) = socket.recv_from(&mut buffer)?;
    println!("{from} says: {}", String::from_utf8_lossy(&buffer[..len]));
    Ok(())
}

//! A program that needs no `rdsd`, because it runs a node on a thread of its own. To other hosts
//! it is a daemon like any other. This one sends a greeting, and prints the answer.
//!
//! ```text
//! cargo run -p rds-examples --bin embedded-node -- 127.0.0.2 127.0.0.1:4000
//! ```

use std::path::Path;
use std::thread;
use std::time::Duration;

use rds_daemon::{Config, Daemon};
use rds_sock::RdsSocket;

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> std::process::ExitCode {
    rds_examples::report(run())
}

fn run() -> rds_examples::Outcome {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [own_addr, server] = &args[..] else {
        return Err("usage: embedded-node OWN_IP HOST:PORT".into());
    };

    let directory = tempfile::tempdir_in("/dev/shm")?;
    let socket_path = directory.path().join("rds.sock");
    let mut config = Config::default();
    config.addr = own_addr.parse()?;
    config.socket = Some(socket_path.clone());
    config.state_dir = Some(directory.path().join("state"));

    let daemon = Daemon::start(&config)?;
    let stopper = daemon.stopper();
    let node = thread::spawn(move || daemon.run());

    let greeted = greet(&socket_path, server);

    stopper.stop();
    node.join().expect("the node does not panic")?;
    greeted
}

fn greet(node: &Path, server: &str) -> rds_examples::Outcome {
    let socket = RdsSocket::bind_at(node, 0)?;
    socket.send_to(b"hello from an embedded node", server)?;
    socket.flush_timeout(TIMEOUT)?;

    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut buffer = [0; 256];
    let (len, from) = socket.recv_from(&mut buffer)?;
    println!("{from} says: {}", String::from_utf8_lossy(&buffer[..len]));
    Ok(())
}

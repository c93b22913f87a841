//! A cache that outlives any one of its hosts. Run a replica on each of several, then use it from
//! anywhere in the cluster:
//!
//! ```text
//! cargo run -p rds-examples --bin replicated-cache -- serve
//! cargo run -p rds-examples --bin replicated-cache -- set colour blue
//! cargo run -p rds-examples --bin replicated-cache -- get colour
//! ```
//!
//! Clients find the leader by a service name. The leader copies each write to a group. When its
//! socket closes or its node goes down, another replica takes the name.
//!
//! A name is not a lock: each side of a partition gets a leader. When they meet, the higher version
//! of each key is kept. That suits a cache, and would not suit a ledger.

mod replica;

use std::time::{Duration, Instant};

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};

const SERVICE: &str = "cache";

/// Long enough for the cluster to notice a dead host, and for a replica to take over.
const PATIENCE: Duration = Duration::from_secs(20);
const ANSWER_TIME: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

fn main() -> std::process::ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    rds_examples::report(match args[..] {
        ["serve"] => replica::serve(),
        ["get", key] | ["set", key, _] if !key.contains(' ') => request(&args.join(" ")),
        _ => {
            Err("usage: replicated-cache serve | set KEY VALUE | get KEY (no space in KEY)".into())
        }
    })
}

fn request(request: &str) -> rds_examples::Outcome {
    let socket = RdsSocket::bind(0)?;
    // Each send goes to whichever socket has the name at that moment.
    socket.connect(format!("service/{SERVICE}"))?;
    socket.set_read_timeout(Some(ANSWER_TIME))?;
    // A request that we have given up on must not reach an old leader much later.
    socket.set_time_to_live(Some(ANSWER_TIME))?;

    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    let start = Instant::now();
    let len = loop {
        let sent = socket.send(request.as_bytes()).and_then(|_| socket.flush());
        match sent.and_then(|()| socket.recv(&mut buffer)) {
            Ok(len) => break len,
            Err(error) if start.elapsed() > PATIENCE => return Err(error.into()),
            Err(_) => std::thread::sleep(RETRY_PAUSE),
        }
    };
    match str::from_utf8(&buffer[..len])?.split_once(' ') {
        Some(("value", value)) => println!("{value}"),
        Some(("error", problem)) => return Err(problem.into()),
        _ => {}
    }
    Ok(())
}

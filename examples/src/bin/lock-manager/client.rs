//! Taking a lock, keeping it, and giving it back.

use std::net::SocketAddr;

use rds_examples::Outcome;
use rds_sock::tokio::RdsSocket;
use rds_sock::{Error, Result};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::{Answer, MAX_NAME_BYTES, REPEAT, Request, TIME_TO_LIVE};

/// Waits for `lock`, prints its token, and holds it until a line or the end of the input.
pub async fn hold(manager: &str, lock: &str) -> Outcome {
    if lock.len() > MAX_NAME_BYTES {
        return Err(format!("a lock's name has at most {MAX_NAME_BYTES} bytes").into());
    }
    let socket = RdsSocket::bind(0).await?;
    socket.set_time_to_live(Some(TIME_TO_LIVE))?;
    let manager = socket.resolve(manager).await?;
    eprintln!("waiting for {lock:?} at {manager}");

    let acquire = Request::Acquire { lock: lock.into() };
    let token = loop {
        if let Answer::Granted { token } = ask(&socket, manager, &acquire).await? {
            break token;
        }
    };
    println!("{token}");

    let keep = Request::Keep {
        lock: lock.into(),
        token,
    };
    let mut finished = line_of_input();
    loop {
        tokio::select! {
            _ = &mut finished => break,
            answer = ask(&socket, manager, &keep) => if let Answer::Lost = answer? {
                return Err(format!("{lock:?} is lost: token {token} is out of date").into());
            },
        }
    }

    // If this goes astray, the manager still learns that the socket has closed.
    let release = Request::Release {
        lock: lock.into(),
        token,
    };
    socket.send_message(&release, manager).await?;
    Ok(socket.close().await?)
}

/// Repeats `request` until the manager says something.
async fn ask(socket: &RdsSocket, manager: SocketAddr, request: &Request) -> Result<Answer> {
    let mut has_complained = false;
    loop {
        socket.send_message(request, manager).await?;
        let answer = async {
            loop {
                match socket.recv_message().await {
                    Ok((answer, from)) if from == manager => return Ok(answer),
                    Ok(_) | Err(Error::Undecodable { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
        };
        if let Ok(answer) = timeout(REPEAT, answer).await {
            return answer;
        }
        // The manager may be restarting, or its address may be wrong.
        while let Some(report) = socket.take_report()? {
            if !std::mem::replace(&mut has_complained, true) {
                eprintln!("the manager cannot be reached, still trying: {report}");
            }
        }
    }
}

/// On a thread of its own, since the runtime would wait at exit for one of its own.
fn line_of_input() -> oneshot::Receiver<()> {
    let (done, finished) = oneshot::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().next();
        done.send(())
    });
    finished
}

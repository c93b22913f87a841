//! tokio: the loops of a stream as one task, on a runtime with one thread.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use rds_sock::tokio::RdsSocket;

use crate::payload::{Checker, Generator};
use crate::worker::protocol::{Event, Job, Outcome, Role};
use crate::worker::{Control, emit, finish};

pub fn play(job: &Job, control: &Control) -> Result<Infallible> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(stream(job, control))
}

async fn stream(job: &Job, control: &Control) -> Result<Infallible> {
    let (server, size) = (job.setup.server, job.setup.size);
    let is_sender = matches!(job.role, Role::Sender { .. });
    let socket = RdsSocket::bind(if is_sender { 0 } else { server.port() }).await?;
    emit(&Event::Ready { note: None })?;
    let mut datagrams = 0;
    match job.role {
        Role::Sender { flow } => {
            let mut generator = Generator::new(size, flow);
            while control.wants_more_than(datagrams) {
                socket.send_to(generator.current(), server).await?;
                generator.advance();
                datagrams += 1;
                control.done.store(datagrams, Relaxed);
            }
        }
        Role::Receiver { flows } => {
            let (mut checker, mut buffer) = (Checker::new(size, flows), vec![0; size]);
            while control.wants_more_than(datagrams) {
                let (len, _) = socket.recv_from(&mut buffer).await?;
                checker.check(&buffer[..len])?;
                datagrams += 1;
                control.done.store(datagrams, Relaxed);
            }
        }
        ref role => bail!("tokio has no {}", role.name()),
    }
    finish(Outcome {
        datagrams,
        times: None,
    })
}

//! What `--metrics` serves: the figures, health and readiness.

mod exposition;
mod http;

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use rds_sock::DaemonClient;

use self::http::{Response, Status};
use super::observer::Observer;
use crate::failure::{Context, Failure, Result};
use crate::limits::{HEALTH_REUSE_TIME, METRICS_REUSE_TIME};

/// Takes the port, so that a daemon that cannot have it does not start.
pub fn listen(addr: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(addr).and_then(|listener| {
        listener.set_nonblocking(true)?;
        Ok(listener)
    });
    listener.map_err(|cause| {
        Failure::new(format!("cannot serve metrics at {addr}"))
            .caused_by(cause)
            .hint("give an address of this host and a free port; `ss -tlpn` says who has one")
    })
}

pub fn serve(listener: TcpListener, socket: &Path) -> Result<()> {
    let mut observer = Observer::new(socket);
    let (mut figures, mut health, mut readiness) = Default::default();
    let answer = move |path: &str| match path {
        "/metrics" => reuse(&mut figures, METRICS_REUSE_TIME, || {
            let text = exposition::render(observer.ask(DaemonClient::info)?);
            Ok(Response::new(Status::Ok, CONTENT_TYPE, text))
        }),
        "/healthz" => reuse(&mut health, HEALTH_REUSE_TIME, || {
            observer.ask(DaemonClient::summary)?;
            Ok(Response::text(Status::Ok, "ok"))
        }),
        "/readyz" => reuse(&mut readiness, HEALTH_REUSE_TIME, || {
            Ok(match observer.ask(DaemonClient::summary)?.why_masterless {
                None => Response::text(Status::Ok, "ok"),
                Some(why) => Response::text(Status::Unavailable, format!("no master: {why}")),
            })
        }),
        _ => Response::text(Status::NotFound, "try /metrics, /healthz or /readyz"),
    };
    if let Ok(addr) = listener.local_addr() {
        tracing::info!(%addr, "serving metrics");
    }
    (thread::Builder::new().name("metrics".into()))
        .spawn(move || http::serve(&listener, answer))
        .map(drop)
        .context("cannot start the thread that serves metrics")
}

/// Anyone may ask, so the daemon is asked only once in `time` however many do.
fn reuse(
    last: &mut Option<(Instant, Response)>,
    time: Duration,
    make: impl FnOnce() -> rds_sock::Result<Response>,
) -> Response {
    last.take_if(|(made_at, _)| made_at.elapsed() >= time);
    let (_, response) = last.get_or_insert_with(|| {
        let response = make().unwrap_or_else(|error| {
            let why = format!("the event loop does not answer: {}", error.problem());
            Response::text(Status::Unavailable, why)
        });
        (Instant::now(), response)
    });
    response.clone()
}

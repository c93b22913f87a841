//! As much of HTTP as a scraper or a probe needs: one GET or HEAD a connection.
//!
//! No client can hold up another. At the limit on connections the oldest makes way, so that those
//! who say nothing cannot fail a probe.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::limits::{HTTP_CONNECTION_TIME, MAX_HTTP_CONNECTIONS, MAX_HTTP_REQUEST_BYTES};

const MAX_HEADERS: usize = 100;

/// After a failure that would recur at once, such as having no descriptor left.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub enum Status {
    Ok,
    BadRequest,
    NotFound,
    WrongMethod,
    TooLarge,
    Unavailable,
}

impl Status {
    fn line(self) -> &'static str {
        match self {
            Self::Ok => "200 OK",
            Self::BadRequest => "400 Bad Request",
            Self::NotFound => "404 Not Found",
            Self::WrongMethod => "405 Method Not Allowed",
            Self::TooLarge => "431 Request Header Fields Too Large",
            Self::Unavailable => "503 Service Unavailable",
        }
    }
}

/// A clone shares its bytes.
#[derive(Clone, Debug)]
pub struct Response {
    bytes: Arc<[u8]>,
    head_bytes: usize,
}

impl Response {
    pub fn new(status: Status, content_type: &str, body: String) -> Self {
        let head = format!(
            "HTTP/1.1 {}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
            status.line(),
            body.len()
        );
        Self {
            head_bytes: head.len(),
            bytes: (head + &body).into_bytes().into(),
        }
    }

    pub fn text(status: Status, line: impl Display) -> Self {
        Self::new(status, "text/plain; charset=utf-8", format!("{line}\n"))
    }

    fn without_body(self) -> Self {
        let bytes = self.bytes[..self.head_bytes].into();
        Self { bytes, ..self }
    }
}

#[derive(Debug)]
enum Stage {
    Reading(Vec<u8>),
    Writing(Response, usize),
    /// Closing with bytes unread would reset the connection, and might lose the response.
    Draining,
}

#[derive(Debug)]
struct Connection {
    stream: TcpStream,
    ends_at: Instant,
    stage: Stage,
}

impl Connection {
    fn interest(&self) -> PollFlags {
        match self.stage {
            Stage::Writing(..) => PollFlags::OUT,
            _ => PollFlags::IN,
        }
    }

    /// Does one read or write, and returns whether there is more to do.
    fn step(&mut self, answer: &mut impl FnMut(&str) -> Response) -> io::Result<bool> {
        let mut buffer = [0; 4096];
        match &mut self.stage {
            Stage::Reading(request) => {
                let len = self.stream.read(&mut buffer)?;
                request.extend(&buffer[..len]);
                if let Some(response) = respond(request, answer) {
                    self.stage = Stage::Writing(response, 0);
                }
                Ok(len > 0)
            }
            Stage::Writing(response, written) => {
                *written += self.stream.write(&response.bytes[*written..])?;
                if *written == response.bytes.len() {
                    self.stream.shutdown(Shutdown::Write)?;
                    self.stage = Stage::Draining;
                }
                Ok(true)
            }
            Stage::Draining => Ok(self.stream.read(&mut buffer)? > 0),
        }
    }
}

/// None if the request is not whole yet.
fn respond(bytes: &[u8], answer: &mut impl FnMut(&str) -> Response) -> Option<Response> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    Some(match request.parse(bytes) {
        Err(error) => Response::text(Status::BadRequest, error),
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HTTP_REQUEST_BYTES => return None,
        Ok(httparse::Status::Partial) => {
            Response::text(Status::TooLarge, "the request is too long")
        }
        Ok(httparse::Status::Complete(_)) => {
            let path = request.path?.split('?').next()?;
            match request.method? {
                "GET" => answer(path),
                "HEAD" => answer(path).without_body(),
                _ => Response::text(Status::WrongMethod, "use GET"),
            }
        }
    })
}

/// Serves for ever. `answer` is given each request's path.
pub fn serve(listener: &TcpListener, mut answer: impl FnMut(&str) -> Response) {
    let mut connections = VecDeque::<Connection>::new();
    loop {
        let wait = (connections.front())
            .map(|oldest| oldest.ends_at.saturating_duration_since(Instant::now()))
            .and_then(|left| Timespec::try_from(left).ok());
        let watched = (connections.iter()).map(|it| PollFd::new(&it.stream, it.interest()));
        let mut watched = Vec::from_iter(watched.chain([PollFd::new(listener, PollFlags::IN)]));
        if poll(&mut watched, wait.as_ref()).is_err() {
            thread::sleep(RETRY_PAUSE);
        }
        let ready = Vec::from_iter(watched.iter().map(|fd| !fd.revents().is_empty()));
        let (mut ready, now) = (ready.into_iter(), Instant::now());

        connections.retain_mut(|connection| {
            let goes_on = ready.next() != Some(true)
                || (connection.step(&mut answer))
                    .unwrap_or_else(|error| matches!(error.kind(), WouldBlock | Interrupted));
            goes_on && now < connection.ends_at
        });
        if ready.next() != Some(true) {
            continue;
        }
        // One a round, so that a newcomer has many rounds before it can be the oldest.
        match listener.accept() {
            Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
                if connections.len() == MAX_HTTP_CONNECTIONS {
                    connections.pop_front();
                }
                connections.push_back(Connection {
                    stream,
                    ends_at: Instant::now() + HTTP_CONNECTION_TIME,
                    stage: Stage::Reading(Vec::new()),
                });
            }
            Err(error) if !matches!(error.kind(), WouldBlock | ConnectionAborted) => {
                thread::sleep(RETRY_PAUSE)
            }
            _ => {}
        }
    }
}

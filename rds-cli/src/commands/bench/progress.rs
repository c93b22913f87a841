//! A progress bar for a run. A thread of its own draws it, so that the run only stores a number.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::output::Format;
use crate::units::grouped;

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

/// Calls `run`, which lasts about `duration` and keeps `sent` up to date. Meanwhile, a person who
/// is watching sees how far it is.
pub fn shown<T>(
    format: Format,
    duration: Duration,
    sent: &AtomicU64,
    run: impl FnOnce() -> T,
) -> T {
    // The reader of a pipe may write to the same terminal, so both streams count.
    if format == Format::Json || !io::stderr().is_terminal() || !io::stdout().is_terminal() {
        return run();
    }
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel();
        // With no thread to draw the bar, the run is as good.
        let _ = thread::Builder::new().spawn_scoped(scope, move || draw(duration, sent, &ended));
        run()
    })
}

fn draw(duration: Duration, sent: &AtomicU64, ended: &Receiver<()>) {
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}%  {wide_msg}");
    let bar = ProgressBar::new(duration.as_millis() as u64)
        .with_style(style.expect("the template is constant and valid"));
    let mut before = (Instant::now(), 0);
    while ended.recv_timeout(REDRAW_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let (now, count) = (Instant::now(), sent.load(Ordering::Relaxed));
        let elapsed = now - before.0;
        if count == 0 {
            bar.set_message("waiting for the server");
        } else {
            let rate = (count - before.1) as f64 / elapsed.as_secs_f64();
            let [count, rate] = [count, rate as u64].map(grouped);
            bar.inc(elapsed.as_millis() as u64);
            bar.set_message(format!("{count} sent, {rate}/s"));
        }
        before = (now, count);
    }
    bar.finish_and_clear();
}

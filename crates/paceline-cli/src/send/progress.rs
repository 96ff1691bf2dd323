//! Shows a run's progress. A terminal gets a progress bar, and any other output, such as a log file, gets a plain line
//! every few seconds.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use paceline_queue::drain::Hold;
use paceline_queue::message::State;

use crate::exit::note;
use crate::table::printable;

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    not_sent: u64,
    last_line: Instant,
}

impl Progress {
    pub fn new(total: u64) -> Self {
        let style = ProgressStyle::with_template("{bar:30.green/dim} {human_pos}/{human_len}  {wide_msg}")
            .expect("a valid template");
        Self { bar: ProgressBar::new(total).with_style(style), not_sent: 0, last_line: Instant::now() }
    }

    /// Counts a row that has finished in `state`.
    pub fn add(&mut self, state: State) {
        self.bar.inc(1);
        self.not_sent += u64::from(state != State::Sent);
    }

    /// Updates the status text. `hold` is the reason that the queue is not sending, if there is one.
    pub fn show(&mut self, hold: Option<Hold>) {
        let done = self.bar.position();
        let total = self.bar.length().unwrap_or(0);
        let rate = done as f64 / self.bar.elapsed().as_secs_f64();
        let mut status = match hold {
            Some(Hold::Paused(None)) => "the queue is paused".into(),
            Some(Hold::Paused(Some(reason)) | Hold::Unrouted(reason) | Hold::Throttled(reason)) => {
                format!("held: {}", printable(&reason))
            }
            Some(Hold::Stopped(reason) | Hold::Halted(reason)) => {
                format!("waiting for the provider: {}", printable(&reason))
            }
            None if done == 0 => "starting".into(),
            None => {
                format!("{rate:.0}/s, {} left", HumanDuration(Duration::from_secs_f64((total - done) as f64 / rate)))
            }
        };
        if self.not_sent > 0 {
            status += &format!(", {} not sent", self.not_sent);
        }
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            note(format_args!("{done} of {total}: {status}"));
        }
        self.bar.set_message(status);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

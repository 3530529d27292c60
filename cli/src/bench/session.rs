//! The two sides of a run. The leader chooses each batch and times it; the follower answers.
//!
//! A batch starts with a signal from the follower, sent through the plugin once its slots are
//! ready, so that both sides are already polling when the clock starts.

use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use multirail_nccl_abi::client::log::Capture;

use super::args::Workload;
use super::batch::{BUFFER_BYTES_MAX, Batch, Mode};
use super::channel::{Channel, Message};
use super::link::{Link, Setup, Transfer};
use super::report::{Report, Row};
use super::watchdog::Heartbeat;
use crate::plugin::Device;
use crate::terminal;
use crate::units::format_bytes;

/// The receive for the next round trip is posted during this one, as NCCL's would be.
const PING_PONG_WINDOW: usize = 2;
/// As many as a device has rails.
const RAILS_DOWN_MAX: usize = 4;

pub(super) fn lead(
    device: Device,
    setup: Setup,
    channel: &Channel,
    workload: &Workload,
    mut report: Report,
    heartbeat: &Heartbeat,
) -> Result<Report> {
    let window = workload.window;
    check_window(&device, window)?;
    let longest = workload
        .sizes
        .iter()
        .map(|&size| Batch::longest(size, window));
    let buffer_bytes = longest.clone().map(Batch::buffer_bytes).max().unwrap_or(0);
    channel.send(&Message::Plan {
        buffer_bytes,
        window,
    })?;

    let log = Capture::all_threads();
    let link = Link::connect(&device, setup, channel, 0, buffer_bytes, heartbeat)?;
    let mut leader = Leader {
        link,
        channel,
        workload,
        heartbeat,
        figures_done: 0,
    };
    for batch in longest {
        let row = leader.measure(batch)?;
        heartbeat.begin("writing the results");
        report.add(row)?;
    }

    channel.send(&Message::WhichRailsAreDown)?;
    match channel.receive()? {
        Message::RailsDown(theirs) => report.set_rails_down(&rails_down(&device, &log), &theirs),
        other => return Err(other.out_of_turn()),
    }
    channel.send(&Message::Goodbye)?;
    channel.expect(&Message::Goodbye)?;
    Link::close(leader.link)?;
    device.context.finalize()?;
    Ok(report)
}

pub(super) fn await_plan(channel: &Channel, heartbeat: &Heartbeat) -> Result<Message> {
    heartbeat.begin("waiting for the peer's plan");
    channel.receive()
}

pub(super) fn follow(
    device: Device,
    setup: Setup,
    plan: Message,
    channel: &Channel,
    heartbeat: &Heartbeat,
) -> Result<()> {
    let (buffer_bytes, window) = match plan {
        Message::Plan {
            buffer_bytes,
            window,
        } => (buffer_bytes, window),
        other => return Err(other.out_of_turn()),
    };
    check_window(&device, window)?;
    ensure!(
        buffer_bytes <= BUFFER_BYTES_MAX,
        "the peer asks for too much memory: {buffer_bytes} bytes"
    );

    let log = Capture::all_threads();
    let mut link = Link::connect(&device, setup, channel, 1, buffer_bytes, heartbeat)?;
    loop {
        let (mode, batch) = match channel.receive()? {
            Message::Run(mode, batch) if batch.fits(buffer_bytes) => (mode, batch),
            Message::WhichRailsAreDown => {
                channel.send(&Message::RailsDown(rails_down(&device, &log)))?;
                continue;
            }
            Message::Goodbye => break,
            other => return Err(other.out_of_turn()),
        };
        heartbeat.begin(activity(mode, batch));
        match mode {
            Mode::PingPong => link.checked(batch, batch, |link| pong(link, batch)),
            Mode::Stream => link.checked(Batch::NOTHING, batch, |link| drain(link, batch, window)),
            Mode::ReverseStream => {
                link.checked(batch, Batch::NOTHING, |link| feed(link, batch, window))
            }
        }?;
        channel.send(&Message::Checked)?;
    }

    channel.send(&Message::Goodbye)?;
    Link::close(link)?;
    Ok(device.context.finalize()?)
}

/// A run survives a dead rail if the plugin fails over, and NCCL's ABI has no word for that. So this
/// takes multirail's warnings.
fn rails_down(device: &Device, log: &Capture) -> Vec<String> {
    const WORDS: [&str; 2] = [
        " is down, and the other rails take over",
        ", so the others carry its share",
    ];
    let warnings = device.warnings.iter().cloned().chain(log.warnings());
    let down = warnings.filter(|line| WORDS.iter().any(|it| line.contains(it)));
    down.take(RAILS_DOWN_MAX).collect()
}

fn check_window(device: &Device, window: usize) -> Result<()> {
    let (version, most) = (device.version, device.version.requests_max());
    ensure!(
        (1..=most).contains(&window),
        "ABI {version} allows a window of 1 to {most}, not {window}"
    );
    Ok(())
}

fn activity(mode: Mode, batch: Batch) -> String {
    let size = format_bytes(batch.size);
    match mode {
        Mode::PingPong => format!("bouncing messages of {size}"),
        Mode::Stream => format!("streaming messages of {size}"),
        Mode::ReverseStream => format!("streaming messages of {size} back"),
    }
}

struct Leader<'a> {
    link: ManuallyDrop<Link<'a>>,
    channel: &'a Channel,
    workload: &'a Workload,
    heartbeat: &'a Heartbeat,
    /// How many measurements are done. Each size has [`Self::figures_per_size`].
    figures_done: usize,
}

impl Leader<'_> {
    fn measure(&mut self, longest: Batch) -> Result<Row> {
        let mut round_trips_ns = Histogram::new(3)?;
        if !self.workload.streams_only {
            self.repeat(Mode::PingPong, longest, |times| {
                times
                    .iter()
                    .try_for_each(|time| Ok(round_trips_ns.record(time.as_nanos().try_into()?)?))
            })?;
        }
        let (streamed, stream_time) = self.time_stream(Mode::Stream, longest)?;
        let window = self.workload.window.min(longest.count).min(streamed);
        let mut row = Row::new(longest.size, &round_trips_ns, window, streamed, stream_time);
        if self.workload.both_ways {
            let (streamed, time) = self.time_stream(Mode::ReverseStream, longest)?;
            row.set_reverse(streamed, time);
        }
        Ok(row)
    }

    /// Returns how many messages were timed, and their time.
    fn time_stream(&mut self, mode: Mode, longest: Batch) -> Result<(usize, Duration)> {
        let mut time = Duration::ZERO;
        let streamed = self.repeat(mode, longest, |times| {
            time += times.iter().sum();
            Ok(())
        })?;
        Ok((streamed, time))
    }

    /// Latency, and the rate of each stream.
    fn figures_per_size(&self) -> u32 {
        2 + u32::from(self.workload.both_ways) - u32::from(self.workload.streams_only)
    }

    /// Runs a batch to warm up, and then batches whose times go to `record`, until the iterations
    /// or this mode's share of the time are used up. Returns how many messages were timed.
    fn repeat(
        &mut self,
        mode: Mode,
        longest: Batch,
        mut record: impl FnMut(&[Duration]) -> Result<()>,
    ) -> Result<usize> {
        let (start, time) = (Instant::now(), self.workload.time / self.figures_per_size());
        let mut count = self.workload.window.min(longest.count);
        self.show_progress(0.0, mode, longest);
        self.run(mode, Batch { count, ..longest })?;
        let mut timed = 0;
        loop {
            count = match self.workload.iterations {
                Some(iterations) => iterations - timed,
                None if timed > 0 && start.elapsed() >= time => 0,
                // Growing by steps keeps a slow plugin from overshooting the time by much.
                None => 2 * count,
            }
            .min(longest.count);
            if count == 0 {
                self.figures_done += 1;
                return Ok(timed);
            }
            record(&self.run(mode, Batch { count, ..longest })?)?;
            timed += count;
            let share = match self.workload.iterations {
                Some(iterations) => timed as f64 / iterations as f64,
                None => start.elapsed().div_duration_f64(time),
            };
            self.show_progress(share, mode, longest);
        }
    }

    fn show_progress(&self, share_of_figure: f64, mode: Mode, batch: Batch) {
        let done = self.figures_done as f64 + share_of_figure.min(1.0);
        terminal::show_progress(
            done / f64::from(self.figures_per_size()) / self.workload.sizes.len() as f64,
            activity(mode, batch),
        );
    }

    /// Returns the time of each round trip, or that of the whole stream.
    fn run(&mut self, mode: Mode, batch: Batch) -> Result<Vec<Duration>> {
        self.heartbeat.begin(activity(mode, batch));
        self.channel.send(&Message::Run(mode, batch))?;
        let window = self.workload.window;
        let times = match mode {
            Mode::PingPong => self.link.checked(batch, batch, |link| ping(link, batch))?,
            Mode::Stream => vec![
                self.link
                    .checked(batch, Batch::NOTHING, |link| stream(link, batch, window))?,
            ],
            Mode::ReverseStream => vec![
                self.link
                    .checked(Batch::NOTHING, batch, |link| draw(link, batch, window))?,
            ],
        };
        self.channel.expect(&Message::Checked)?;
        Ok(times)
    }
}

fn ping(link: &mut Link<'_>, batch: Batch) -> Result<Vec<Duration>> {
    let mut times = Vec::with_capacity(batch.count);
    let mut transfer = Transfer::new(batch, batch, PING_PONG_WINDOW);
    link.exchange(Batch::NOTHING, Batch::SIGNAL, 1)?;
    for round in 1..=batch.count {
        let start = Instant::now();
        link.advance(&mut transfer, round, round)?;
        times.push(start.elapsed());
    }
    link.finish(transfer)?;
    Ok(times)
}

fn pong(link: &mut Link<'_>, batch: Batch) -> Result<()> {
    let mut transfer = Transfer::new(batch, batch, PING_PONG_WINDOW);
    link.exchange(Batch::SIGNAL, Batch::NOTHING, 1)?;
    for answered in 0..batch.count {
        link.advance(&mut transfer, answered, answered + 1)?;
    }
    link.finish(transfer)
}

/// A finished send may only have been queued, so the clock runs until the follower signals.
fn stream(link: &mut Link<'_>, batch: Batch, window: usize) -> Result<Duration> {
    link.exchange(Batch::NOTHING, Batch::SIGNAL, 1)?;
    let start = Instant::now();
    link.exchange(batch, Batch::NOTHING, window)?;
    link.exchange(Batch::NOTHING, Batch::SIGNAL, 1)?;
    Ok(start.elapsed())
}

fn drain(link: &mut Link<'_>, batch: Batch, window: usize) -> Result<()> {
    link.exchange(Batch::SIGNAL, Batch::NOTHING, 1)?;
    link.exchange(Batch::NOTHING, batch, window)?;
    link.exchange(Batch::SIGNAL, Batch::NOTHING, 1)
}

/// The leader's side of a reverse stream, which starts on its signal.
fn draw(link: &mut Link<'_>, batch: Batch, window: usize) -> Result<Duration> {
    link.exchange(Batch::NOTHING, Batch::SIGNAL, 1)?;
    let start = Instant::now();
    link.exchange(Batch::SIGNAL, batch, window)?;
    let time = start.elapsed();
    link.exchange(Batch::SIGNAL, Batch::NOTHING, 1)?;
    Ok(time)
}

/// The follower polls until the leader's last signal, since its sends may only have been queued.
fn feed(link: &mut Link<'_>, batch: Batch, window: usize) -> Result<()> {
    link.exchange(Batch::SIGNAL, Batch::SIGNAL, 1)?;
    link.exchange(batch, Batch::SIGNAL, window)
}

//! The process-wide limit, as a logger sees it.

use std::sync::Mutex;
use std::thread;

use log::{LevelFilter, Log, Metadata, Record};
use multirail_telemetry::warn;
use multirail_telemetry::warnings::{flush, lift_limit};

struct Lines(Mutex<Vec<String>>);

impl Log for Lines {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        assert_eq!(record.file(), Some(file!()));
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn a_flood_from_many_threads_takes_a_few_lines_that_count_it_all() {
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(LevelFilter::Warn);
    let take = || std::mem::take(&mut *LINES.0.lock().unwrap());
    let flood = |count| (0..count).for_each(|peer| warn!(topic: peer % 2, "lost peer {peer}"));

    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| flood(2500))));
    flush();
    let lines = take();
    let counts = lines.iter().filter_map(|line| line.strip_prefix("Hid "));
    let counts = Vec::from_iter(counts.map(|rest| rest.split(' ').next().unwrap()));
    let hidden: usize = counts.iter().map(|it| it.parse::<usize>().unwrap()).sum();
    assert_eq!((lines.len() - counts.len(), hidden), (16, 10_000 - 16));

    lift_limit();
    flood(100);
    assert_eq!(take().len(), 100);
}

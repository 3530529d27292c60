//! Measures what waiting costs over tcp on loopback: this process's CPU time while nothing happens, how late
//! the first message after a pause is seen, and how fast an idle target serves a peer.

use std::collections::HashMap;
use std::error::Error;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs};

use multirail::config::Config;
use multirail::transfer::Agent;
use multirail::{Endpoint, Receiver, Runtime, Sender};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const REQUESTS: usize = 512;
/// Long enough for an endpoint to fall idle.
const PAUSE: Duration = Duration::from_millis(400);
/// Long enough to include the probes of a peer that is waited for.
const MEASURED: Duration = Duration::from_secs(10);
const LARGE_BYTES: usize = 256 << 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    // `cargo test --all-targets` runs this too, without that argument.
    if !env::args().any(|it| it == "--bench") {
        return Ok(());
    }
    // Each has its own runtime, as within one either end's polls would move the other's bytes.
    let runtime = || Runtime::new(Config::loopback(4));
    let runtimes = [runtime()?, runtime()?];
    connections(runtimes[0].open(0)?, runtimes[1].open(0)?).await?;
    agents(runtimes[0].agent(0, "near")?, runtimes[1].agent(0, "far")?).await
}

async fn agents(near: Agent, far: Agent) -> Result {
    let peer = far.add_peer(&near.address())?;
    peer.notify(b"")?.await?;
    near.notification().await?;
    let _awaited = JoinSet::from_iter((0..REQUESTS).map(|_| near.notification()));
    print_cpu(&format!("{REQUESTS} awaited notifications")).await
}

async fn connections(near: Endpoint, far: Endpoint) -> Result {
    print_cpu("nothing awaited").await?;

    let (sender, receiver) = connect(&far, &near).await?;
    let mut receives = JoinSet::new();
    for _ in 0..REQUESTS {
        receives.spawn(receiver.receive(near.buffer(64)?, 0));
    }
    print_cpu(&format!("{REQUESTS} awaited receives")).await?;
    let mut delays = Vec::new();
    for round in 0..15 {
        let message = far.buffer(64)?;
        sleep(PAUSE + Duration::from_micros(700) * round).await;
        let (start, _sending) = (Instant::now(), sender.send(message, 0));
        receives.join_next().await.ok_or("no receive is left")???;
        delays.push(start.elapsed());
    }
    delays.sort();
    let (median, longest) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("first message after a pause: {median:.1?} at the median, {longest:.1?} at most");
    receives.shutdown().await;

    let (sender, receiver) = connect(&far, &near).await?;
    let (mut message, mut room) = (far.buffer(LARGE_BYTES)?, near.buffer(LARGE_BYTES)?);
    // Page faults would otherwise be timed.
    message.fill(1);
    room.fill(2);
    let receiving = receiver.receive(room, 0);
    let blocked = spawn_blocking(|| receiving.wait());
    print_cpu("a blocking wait").await?;
    let start = Instant::now();
    let message = sender.send(message, 0).await?;
    let exported = receiver.export(blocked.await??)?;
    print_speed("a large message to that wait", start);

    print_cpu("an exported buffer").await?;
    let start = Instant::now();
    sender.read(message, &exported.remote(), 0).wait()?;
    print_speed("a large read of that buffer", start);
    sleep(PAUSE).await;
    let (mut word, start) = (far.buffer(8)?, Instant::now());
    for _ in 0..1000 {
        word = sender.read(word, &exported.remote(), 0).wait()?;
    }
    println!("small reads in turn: {:.1?} each", start.elapsed() / 1000);
    Ok(())
}

async fn connect(from: &Endpoint, to: &Endpoint) -> Result<(Sender, Receiver)> {
    let listener = to.listen()?;
    let accepting = listener.accept();
    Ok((from.connect(&listener.handle()).await?, accepting.await?))
}

/// The user and system time of each of this process's threads, which are those of both ends.
fn cpu_times() -> Result<HashMap<PathBuf, Duration>> {
    let mut times = HashMap::new();
    for thread in fs::read_dir("/proc/self/task")? {
        let path = thread?.path().join("schedstat");
        // A thread may have ended meanwhile.
        if let Some((nanos, _)) = fs::read_to_string(&path)
            .unwrap_or_default()
            .split_once(' ')
        {
            times.insert(path, Duration::from_nanos(nanos.parse()?));
        }
    }
    Ok(times)
}

async fn print_cpu(case: &str) -> Result {
    sleep(PAUSE).await;
    let before = cpu_times()?;
    sleep(MEASURED).await;
    let used = |(thread, time)| time - before.get(&thread).copied().unwrap_or_default();
    let total: Duration = cpu_times()?.into_iter().map(used).sum();
    println!(
        "{case}: {:.2}% of a core",
        100.0 * total.div_duration_f64(MEASURED)
    );
    Ok(())
}

fn print_speed(case: &str, start: Instant) {
    let speed = LARGE_BYTES as f64 / start.elapsed().as_secs_f64() / 1e9;
    println!("{case}: {speed:.2} GB/s");
}

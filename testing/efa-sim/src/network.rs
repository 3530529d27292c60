//! The thread that plays this process's NICs, so that nothing waits for the client to poll.
//!
//! Each process listens on a socket named after its host number. An initiator connects to it once,
//! and replies come back on the same link.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use crate::device::Device;
use crate::hosts::{self, Host};
use crate::link::{Link, readable};
use crate::quotas::Quotas;
use crate::settings::Settings;

/// This process's device, and the handle to the thread that runs it.
#[derive(Debug)]
pub(crate) struct Network {
    device: Arc<Mutex<Device>>,
    waker: UnixStream,
    socket_path: PathBuf,
    process: u32,
}

impl Network {
    pub(crate) fn start(settings: &'static Settings) -> io::Result<Self> {
        let host = hosts::name_this_one()?;
        let device = Arc::new(Mutex::new(Device::new(
            settings,
            host,
            Quotas::open(settings)?,
        )));
        let socket_path = socket_path(settings, host);
        let listener = UnixListener::bind(&socket_path)?;
        listener.set_nonblocking(true)?;
        let (waker, wakeups) = UnixStream::pair()?;
        waker.set_nonblocking(true)?;
        wakeups.set_nonblocking(true)?;
        let nics = NicThread {
            settings,
            device: Arc::clone(&device),
            listener,
            wakeups,
            connected: HashMap::new(),
            accepted: Vec::new(),
        };
        let thread = thread::Builder::new().name("efa-sim".into());
        thread.spawn(|| {
            // Without its NICs, the process would only hang.
            _ = panic::catch_unwind(AssertUnwindSafe(|| nics.run()));
            process::abort()
        })?;
        Ok(Self {
            device,
            waker,
            socket_path,
            process: process::id(),
        })
    }

    pub(crate) fn device(&self) -> MutexGuard<'_, Device> {
        lock(&self.device)
    }

    /// Has the thread look for new work.
    pub(crate) fn wake(&self) {
        // If the socket is full, a wake-up is already pending.
        _ = (&self.waker).write(&[0]);
    }

    /// Removes the socket, unless this is a forked child of its owner.
    pub(crate) fn remove_socket(&self) {
        if process::id() == self.process {
            _ = fs::remove_file(&self.socket_path);
        }
    }
}

fn lock(device: &Mutex<Device>) -> MutexGuard<'_, Device> {
    device.lock().expect("the simulated device has panicked")
}

fn socket_path(settings: &Settings, host: Host) -> PathBuf {
    settings.folder.join(format!("{host:016x}.socket"))
}

struct NicThread {
    settings: &'static Settings,
    device: Arc<Mutex<Device>>,
    listener: UnixListener,
    wakeups: UnixStream,
    connected: HashMap<Host, Link>,
    accepted: Vec<Link>,
}

impl NicThread {
    fn run(mut self) {
        loop {
            _ = self.wakeups.read(&mut [0; 4096]);
            self.serve_requests();
            self.take_replies();
            let next_work = self.send_requests();
            self.wait(next_work);
        }
    }

    fn serve_requests(&mut self) {
        while let Ok((socket, _)) = self.listener.accept() {
            self.accepted.extend(Link::new(socket));
        }
        self.accepted.retain_mut(|link| {
            let requests = link.receive();
            // Replies leave under the lock. Otherwise a client could see a message, and exit,
            // before its NIC had acknowledged it.
            let mut device = lock(&self.device);
            if !requests.is_empty() {
                device.refresh_cuts();
            }
            for request in requests {
                link.queue(&device.serve(request, Instant::now()));
            }
            link.flush();
            link.is_open()
        });
    }

    fn take_replies(&mut self) {
        self.connected.retain(|&host, link| {
            for reply in link.receive() {
                lock(&self.device).take_reply(&reply, Instant::now());
            }
            if !link.is_open() {
                lock(&self.device).lose_host(host, Instant::now());
            }
            link.is_open()
        });
    }

    /// Returns when the device next has something to do by itself.
    fn send_requests(&mut self) -> Option<Instant> {
        let requests = lock(&self.device).advance(Instant::now());
        for request in requests {
            let host = request.header.to.host;
            match self.connect(host) {
                Ok(link) => link.queue(&request),
                Err(_) => lock(&self.device).lose_host(host, Instant::now()),
            }
        }
        self.connected.values_mut().for_each(Link::flush);
        lock(&self.device).next_work(Instant::now())
    }

    fn connect(&mut self, host: Host) -> io::Result<&mut Link> {
        Ok(match self.connected.entry(host) {
            Entry::Occupied(link) => link.into_mut(),
            Entry::Vacant(entry) => {
                let socket = UnixStream::connect(socket_path(self.settings, host))?;
                entry.insert(Link::new(socket)?)
            }
        })
    }

    #[allow(unsafe_code)]
    fn wait(&self, until: Option<Instant>) {
        let links = self.connected.values().chain(&self.accepted);
        let mut interests: Vec<_> = links.map(Link::interest).collect();
        interests.extend([readable(&self.listener), readable(&self.wakeups)]);
        let wait = until.map_or(Duration::from_secs(3600), |until| {
            until.saturating_duration_since(Instant::now())
        });
        let timeout = libc::timespec {
            tv_sec: wait.as_secs() as _,
            tv_nsec: wait.subsec_nanos().into(),
        };
        let (count, no_mask) = (interests.len() as _, std::ptr::null());
        // SAFETY: there are that many entries. An interrupted wait only costs an idle round.
        unsafe { libc::ppoll(interests.as_mut_ptr(), count, &timeout, no_mask) };
    }
}

//! One process of a job: how it loads the plugin and meets the others.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs, process};

use multirail_nccl_abi::Version;
use multirail_nccl_abi::client::log::Subscription;
use multirail_nccl_abi::client::{Context, Handle, Listener, Plugin, RecvComm, Result, SendComm};

use crate::buffers::Memory;
use crate::cuda::Gpu;
use crate::setup::Setup;
use crate::traffic::{poll, until};

/// The ranks of a job that has one connection.
pub(crate) const SENDER: usize = 0;
pub(crate) const RECEIVER: usize = 1;

/// Cargo builds the library beside this binary.
pub(crate) fn library_path() -> PathBuf {
    env::current_exe()
        .unwrap()
        .with_file_name("libnccl_net_multirail.so")
}

/// Both ends of a connection within one process.
pub(crate) fn pair(from: &Context, to: &Context) -> Result<(SendComm, RecvComm)> {
    from.connect_to(to, Setup::current().device, Duration::MAX)
}

/// As [`pair`], with all made at once, as NCCL does.
pub(crate) fn pairs(
    from: &Context,
    to: &Context,
    count: usize,
) -> Result<Vec<(SendComm, RecvComm)>> {
    let device = Setup::current().device;
    let mut pending = Vec::new();
    for _ in 0..count {
        let listener = to.listen(device)?;
        pending.push((
            from.connector(device, listener.handle()),
            listener,
            None,
            None,
        ));
    }
    poll(|| {
        let mut all_made = true;
        for (connector, listener, sender, receiver) in &mut pending {
            if sender.is_none() {
                *sender = connector.connect()?;
            }
            if receiver.is_none() {
                *receiver = listener.accept()?;
            }
            all_made &= sender.is_some() && receiver.is_some();
        }
        Ok(all_made.then_some(()))
    })?;
    let made = pending
        .into_iter()
        .filter_map(|(_, _, sender, receiver)| sender.zip(receiver));
    Ok(made.collect())
}

pub(crate) struct Rank {
    pub(crate) number: usize,
    pub(crate) count: usize,
    pub(crate) version: Version,
    /// Where the ranks leave notes for each other.
    pub(crate) folder: PathBuf,
}

impl Rank {
    pub(crate) fn load(&self) -> Plugin {
        self.load_as(self.version)
    }

    /// Loads the plugin. Its log shows if the job fails.
    pub(crate) fn load_as(&self, version: Version) -> Plugin {
        static ECHO: LazyLock<Subscription> =
            LazyLock::new(|| Subscription::new(|line| eprintln!("{}", line.text)));
        LazyLock::force(&ECHO);
        if Setup::current().memory != Memory::Host {
            // NCCL has a current CUDA context by now.
            Gpu::enter();
        }
        // SAFETY: it is this package's own library.
        unsafe { Plugin::load(library_path(), Some(version)) }.unwrap()
    }

    pub(crate) fn init(&self) -> Result<Context> {
        self.load().init(1)
    }

    pub(crate) fn tell(&self, topic: &str, note: &[u8]) {
        let draft = self.folder.join(format!("{topic}.draft"));
        fs::write(&draft, note).unwrap();
        fs::rename(draft, self.folder.join(topic)).unwrap();
    }

    pub(crate) fn has_heard(&self, topic: &str) -> bool {
        self.folder.join(topic).exists()
    }

    /// Waits for a note, without calling the plugin.
    pub(crate) fn hear(&self, topic: &str) -> Vec<u8> {
        until(|| self.has_heard(topic));
        fs::read(self.folder.join(topic)).unwrap()
    }

    pub(crate) fn tell_process_id(&self, topic: &str) {
        self.tell(topic, &process::id().to_ne_bytes());
    }

    pub(crate) fn hear_process_id(&self, topic: &str) -> u32 {
        u32::from_ne_bytes(self.hear(topic).try_into().unwrap())
    }

    pub(crate) fn barrier(&self, name: &str) {
        self.tell(&format!("{name}-{}", self.number), &[]);
        for rank in 0..self.count {
            self.hear(&format!("{name}-{rank}"));
        }
    }

    /// Leaves the handle where rank `from` looks for it.
    pub(crate) fn listen(&self, context: &Context, from: usize) -> Result<Listener> {
        let listener = context.listen(Setup::current().device)?;
        self.tell(
            &format!("handle-{from}-{}", self.number),
            &listener.handle().0,
        );
        Ok(listener)
    }

    /// Makes connections `to` some ranks and `from` some, all at once as NCCL does.
    pub(crate) fn link(
        &self,
        context: &Context,
        to: &[usize],
        from: &[usize],
    ) -> Result<(Vec<SendComm>, Vec<RecvComm>)> {
        let device = Setup::current().device;
        let (mut listeners, mut connectors) = (Vec::new(), Vec::new());
        for &peer in from {
            listeners.push((self.listen(context, peer)?, None));
        }
        for peer in to {
            let handle = self.hear(&format!("handle-{}-{peer}", self.number));
            connectors.push((
                context.connector(device, Handle(handle.try_into().unwrap())),
                None,
            ));
        }
        poll(|| {
            let mut all_made = true;
            for (connector, comm) in connectors.iter_mut().filter(|(_, comm)| comm.is_none()) {
                *comm = connector.connect()?;
                all_made &= comm.is_some();
            }
            for (listener, comm) in listeners.iter_mut().filter(|(_, comm)| comm.is_none()) {
                *comm = listener.accept()?;
                all_made &= comm.is_some();
            }
            Ok(all_made.then_some(()))
        })?;
        Ok((
            connectors
                .into_iter()
                .filter_map(|(_, comm)| comm)
                .collect(),
            listeners.into_iter().filter_map(|(_, comm)| comm).collect(),
        ))
    }

    pub(crate) fn connect(&self, context: &Context, to: usize) -> Result<SendComm> {
        Ok(self.link(context, &[to], &[])?.0.remove(0))
    }

    pub(crate) fn accept(&self, context: &Context, from: usize) -> Result<RecvComm> {
        Ok(self.link(context, &[], &[from])?.1.remove(0))
    }
}

//! `multirail check`: checks every host and rail of a job, and names those at fault.
//!
//! Every host is a `member`, and rank 0 is also the `coordinator`. They find each other through
//! `job`, pass `admission`, and speak in `message`s. The coordinator's decisions are pure functions:
//! `fleet` compares the hosts' `inventory`s, and from the `evidence` of earlier runs `partners`
//! chooses the next and `blame` finds the end at fault. Each run is one of `multirail bench`.

mod admission;
mod args;
mod blame;
mod coordinator;
mod evidence;
mod fleet;
mod hostlist;
mod inventory;
mod job;
mod member;
mod message;
mod partners;
mod report;
mod text;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use self::admission::Admission;
pub use self::args::Args;
use self::coordinator::Coordinator;
use self::job::Job;
use self::member::{Ending, Member};
use crate::terminal::Silent;

/// Plays this host's part in the check.
pub fn run(args: &Args) -> Result<()> {
    let value_of = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
    let job = Job::find(args, value_of)?;
    if job.is_spare {
        return Ok(());
    }
    let name = (args.name.clone().or_else(|| value_of("SLURMD_NODENAME")))
        .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into());
    let admission = Admission {
        secret: job.secret.as_str().into(),
        timeout: args.timeout,
    };
    let member = Member::start(args, &admission, job.rank, name)?;
    let host = ThisHost {
        args,
        job,
        admission,
        member,
    };
    ensure!(host.take_part()?, Silent("the check failed"));
    Ok(())
}

struct ThisHost<'a> {
    args: &'a Args,
    job: Job,
    admission: Admission,
    member: Arc<Member>,
}

impl ThisHost<'_> {
    /// Returns whether all is well. If rank 0 is lost, the check starts again under rank 1.
    fn take_part(&self) -> Result<bool> {
        if self.job.rank == 0 {
            return self.coordinate(None);
        }
        let first = &self.job.hosts[0];
        let of_rank = |rank, host| format!("rank {rank} on {host}");
        let (loss, standby) = match self.member.work_for(first) {
            Ending::Verdict { ok } => return Ok(ok),
            Ending::Refused(error) => return Err(error.context(of_rank(0, first))),
            Ending::Lost(error, standby) => (error, standby),
        };
        if self.job.rank == 1 {
            let outcome = self.coordinate(Some(&format!("{loss:#}")));
            return outcome
                .with_context(|| format!("{}: {loss:#}; in its place", of_rank(0, first)));
        }
        let standby = (standby.map(|it| it.to_string())).or_else(|| self.job.hosts.get(1).cloned());
        let Some(standby) = standby else {
            return Err(loss.context(of_rank(0, first)));
        };
        match self.member.work_for(&standby) {
            Ending::Verdict { ok } => Ok(ok),
            Ending::Refused(error) | Ending::Lost(error, _) => Err(error.context(format!(
                "{}: {loss:#}; {}",
                of_rank(0, first),
                of_rank(1, &standby)
            ))),
        }
    }

    /// `loss` is why rank 0 does not do this.
    fn coordinate(&self, loss: Option<&str>) -> Result<bool> {
        let Args { bind, port, .. } = *self.args;
        let listener = TcpListener::bind((bind, port)).with_context(|| {
            format!("cannot listen on port {port} of {bind}, which --port can change")
        })?;
        let mut coordinator = Coordinator::new(self.args, &self.job, &self.admission, listener);
        if let Some(why) = loss {
            coordinator.lose(0, why);
        }
        let own = if bind.is_unspecified() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            bind
        };
        let member = Arc::clone(&self.member);
        thread::spawn(move || member.work_for(&own.to_string()));
        coordinator.run()
    }
}

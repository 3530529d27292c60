//! Keeps the latest report on each subject, in bounded memory and whatever order the logs come in.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use multirail_telemetry::Process;
use multirail_telemetry::tag::{Kind, Tag};

use crate::units::counted;

/// Beyond this many, the older half is dropped.
const REPORTS_MAX: usize = 200_000;

/// The most hosts that are named for their damaged reports.
const DAMAGED_HOSTS_MAX: usize = 8;

/// A tag, with the words that came before it.
pub(super) struct Report {
    pub(super) tag: Tag,
    pub(super) text: String,
}

/// What a process reports on. A later report replaces an earlier one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Itself,
    Stall(Option<String>),
    Peer(Option<Process>),
    Nic(Option<usize>, Option<String>),
    Path(Option<usize>, Option<String>, Option<Process>),
}

/// The reports of one job, sorted by process.
pub(super) struct Job {
    pub(super) id: Option<String>,
    pub(super) reports: Vec<Report>,
}

#[derive(Default)]
pub(super) struct Evidence {
    wanted_job: Option<String>,
    reports: BTreeMap<(Process, Subject), Box<Report>>,
    dropped: usize,
    damaged: usize,
    damaged_hosts: BTreeSet<String>,
    /// Whether the plugin's limit on warnings has left reports out.
    pub(super) has_hidden_lines: bool,
    /// Whether Ray has merged the lines of several ranks.
    pub(super) has_merged_lines: bool,
    /// How many files in folders could not be read, and why the first could not.
    unread: Option<(usize, String)>,
}

impl Evidence {
    /// Keeps only the reports of `wanted_job`, if that is given.
    pub(super) fn of_job(wanted_job: Option<String>) -> Self {
        Self {
            wanted_job,
            ..Self::default()
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.reports.is_empty()
    }

    pub(super) fn add(&mut self, tag: Tag, text: &str) {
        use Kind::*;
        if self.wanted_job.is_some() && self.wanted_job != tag.from.job {
            return;
        }
        let subject = match tag.kind {
            Started | Running | Stopped => Subject::Itself,
            PeerStall | PathStall | NicStall | UserStall | Resumed => {
                Subject::Stall(tag.id.clone())
            }
            Lost => Subject::Peer(tag.peer.clone()),
            NicDown => Subject::Nic(tag.rail, tag.nic.clone()),
            RailDown | RailUp | PeerNicDown => {
                Subject::Path(tag.rail, tag.nic.clone(), tag.peer.clone())
            }
        };
        let key = (tag.from.process.clone(), subject);
        // A connection's next stall is never reported in the millisecond in which the last ended.
        let order = |tag: &Tag| (tag.time_ms, tag.kind == Resumed);
        if (self.reports.get(&key)).is_none_or(|known| order(&known.tag) < order(&tag)) {
            let text = text.into();
            self.reports.insert(key, Box::new(Report { tag, text }));
        }
        if self.reports.len() > REPORTS_MAX {
            let mut times = Vec::from_iter(self.reports.values().map(|it| it.tag.time_ms));
            let median = *times.select_nth_unstable(REPORTS_MAX / 2).1;
            self.reports.retain(|_, it| it.tag.time_ms > median);
            self.dropped += times.len() - self.reports.len();
        }
    }

    /// Counts a report that has no whole tag. That of a stall may still name its `host`.
    pub(super) fn note_damage(&mut self, host: Option<&str>) {
        self.damaged += 1;
        if self.damaged_hosts.len() < DAMAGED_HOSTS_MAX {
            self.damaged_hosts.extend(host.map(String::from));
        }
    }

    pub(super) fn note_unread(&mut self, cause: String) {
        self.unread.get_or_insert((0, cause)).0 += 1;
    }

    /// Each way in which reports are known to be missing.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut damaged = format!(
            "{} could not be read, being cut short, mixed with other output or from another release.",
            counted(self.damaged, "report")
        );
        if !self.damaged_hosts.is_empty() {
            let hosts = Vec::from_iter(self.damaged_hosts.iter().cloned()).join(", ");
            damaged += &format!(
                " A rank that seems to wait for nobody may be waiting, if it is on {hosts}."
            );
        }
        let dropped = format!("The oldest {} reports were left out.", self.dropped);
        let hidden = "The plugin hid some reports, which MULTIRAIL_LIMIT_WARNINGS=no would show.";
        let merged = "Ray has merged the reports of several ranks, so some are missing. \
                      Set RAY_DEDUP_LOGS=0, or read the workers' own logs.";
        let unread = (self.unread.as_ref()).map(|(count, cause)| {
            format!(
                "{} could not be read. First, {cause}",
                counted(*count, "file")
            )
        });
        let all = [
            (unread.is_some(), unread.unwrap_or_default()),
            (self.damaged > 0, damaged),
            (self.dropped > 0, dropped),
            (self.has_hidden_lines, hidden.into()),
            (self.has_merged_lines, merged.into()),
        ];
        all.into_iter().filter(|it| it.0).map(|it| it.1).collect()
    }

    pub(super) fn into_jobs(self) -> Vec<Job> {
        // A NIC that reaches any peer again is no longer down.
        let mut up_at = HashMap::<_, u64>::new();
        let nic_of = |tag: &Tag| (tag.from.process.clone(), tag.rail, tag.nic.clone());
        for report in (self.reports.values()).filter(|it| it.tag.kind == Kind::RailUp) {
            let at = up_at.entry(nic_of(&report.tag)).or_default();
            *at = report.tag.time_ms.max(*at);
        }
        let is_mended =
            |tag: &Tag| tag.kind == Kind::NicDown && up_at.get(&nic_of(tag)) > Some(&tag.time_ms);
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for report in (self.reports.into_values()).filter(|it| !is_mended(&it.tag)) {
            let id = report.tag.from.job.clone();
            jobs.entry(id).or_default().push(*report);
        }
        let job = |(id, mut reports): (_, Vec<_>)| {
            complete_host_names(&mut reports);
            Job { id, reports }
        };
        jobs.into_iter().map(job).collect()
    }
}

/// A listener's handle may have room only for the first label of its host's name, or for `*` and the
/// end of that. This puts the whole name in its place, where only one fits.
fn complete_host_names(reports: &mut [Report]) {
    let known = BTreeSet::from_iter(reports.iter().map(|it| it.tag.from.process.host.clone()));
    let mut whole_names = HashMap::new();
    for peer in reports.iter_mut().filter_map(|it| it.tag.peer.as_mut()) {
        if known.contains(&peer.host) {
            continue;
        }
        let whole = whole_names.entry(peer.host.clone()).or_insert_with(|| {
            let fits = |name: &&String| {
                let label = name.split('.').next().unwrap_or(name);
                let end = peer.host.strip_prefix('*');
                end.map_or(label == peer.host, |end| label.ends_with(end))
            };
            let mut names = known.iter().filter(fits);
            names.next().filter(|_| names.next().is_none())
        });
        if let Some(whole) = whole {
            peer.host.clone_from(whole);
        }
    }
}

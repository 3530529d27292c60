//! Draws who waits for whom in one job. The causes are the parts of that graph which nothing leads out of.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use multirail_telemetry::Process;
use multirail_telemetry::tag::{Kind, Tag};
use petgraph::Direction::Incoming;
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use petgraph::visit::{Dfs, Reversed, Walker};

use super::answer::{Finding, JobAnswer, Quote, What, name_of};
use super::evidence::{Job, Report};
use super::nics::{Break, Nics};

/// A wait that was reported this long before the job's last counts only if a later one leads to it.
/// It is PyTorch's default timeout, so an older one is likely to be from before a restart.
const RECENT_MS: u64 = 10 * 60 * 1000;

/// The most causes that are described, and the most breaks besides.
const FINDINGS_MAX: usize = 32;

/// The most reports that are quoted for one finding.
const QUOTES_MAX: usize = 4;

/// A connect that may be meant for any of more processes than this names only their host.
const CANDIDATES_MAX: usize = 16;

/// A job that claims more ranks is not searched for absent ones.
const RANKS_MAX: u32 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Node<'a> {
    /// Without an id, it is whichever process of its host has not accepted a connect.
    Process(&'a Process),
    Break(Break<'a>),
}

type Graph<'a> = DiGraphMap<Node<'a>, &'a Report>;

/// What a process's reports say of the process itself.
#[derive(Clone, Copy, Default)]
struct State {
    /// `Started`, `Running` or `Stopped`.
    seen_as: Option<Kind>,
    started_ms: u64,
    last_report_ms: u64,
    first_stall_ms: Option<u64>,
}

fn is_stall(tag: &Tag) -> bool {
    use Kind::*;
    matches!(tag.kind, PeerStall | PathStall | NicStall | UserStall)
}

struct Processes<'a> {
    states: BTreeMap<&'a Process, State>,
    /// By host, those that are known whether or not they wait.
    listed: HashMap<&'a str, Vec<&'a Process>>,
}

impl<'a> Processes<'a> {
    fn of(job: &'a Job) -> Self {
        let (mut states, mut listed) = (BTreeMap::new(), HashMap::<_, Vec<_>>::new());
        // A process's report on itself comes before its others.
        for Report { tag, .. } in &job.reports {
            let process = &tag.from.process;
            let state: &mut State = states.entry(process).or_default();
            state.last_report_ms = state.last_report_ms.max(tag.time_ms);
            if is_stall(tag) && tag.time_ms >= state.started_ms {
                state.first_stall_ms = state.first_stall_ms.into_iter().chain([tag.time_ms]).min();
            } else if matches!(tag.kind, Kind::Started | Kind::Running | Kind::Stopped) {
                state.seen_as = Some(tag.kind);
                state.started_ms = u64::from(tag.kind == Kind::Started) * tag.time_ms;
                listed.entry(&*process.host).or_default().push(process);
            }
        }
        Self { states, listed }
    }

    fn state(&self, process: &Process) -> State {
        self.states.get(process).copied().unwrap_or_default()
    }

    fn is_stopped(&self, process: &Process) -> bool {
        self.state(process).seen_as == Some(Kind::Stopped)
    }

    /// Whether `tag` tells of a wait that still matters.
    fn is_wait(&self, tag: &Tag) -> bool {
        // Once a watchdog ends a hung job, its ranks lose each other.
        let had_stalled = |it| (self.state(it).first_stall_ms).is_some_and(|at| at < tag.time_ms);
        let is_first_loss =
            tag.kind == Kind::Lost && !tag.peer.iter().chain([&tag.from.process]).any(had_stalled);
        // A restarted container has the host name and the process id of its earlier run.
        let is_of_this_run = tag.time_ms >= self.state(&tag.from.process).started_ms;
        (is_stall(tag) || is_first_loss) && is_of_this_run && !self.is_stopped(&tag.from.process)
    }

    /// The processes that the peer of `tag` may be. Until it accepts, only its host is known.
    fn peers_of(&self, tag: &'a Tag) -> Vec<&'a Process> {
        let Some(peer) = &tag.peer else {
            return Vec::new();
        };
        let listed = (self.listed.get(&*peer.host))
            .filter(|all| peer.pid.is_none() && all.len() <= CANDIDATES_MAX);
        let others = listed.into_iter().flatten().copied();
        let (idle, waiting): (Vec<_>, Vec<_>) = (others.filter(|&it| *it != tag.from.process))
            .partition(|it| self.is_stopped(it) || self.state(it).first_stall_ms.is_none());
        let choices = [idle, waiting].into_iter().find(|it| !it.is_empty());
        choices.unwrap_or(vec![peer])
    }

    /// A peer that is stopped looks like a broken path, unless it has spoken since the wait began.
    fn blames_network(&self, tag: &'a Tag) -> bool {
        let since = tag.time_ms.saturating_sub(tag.waited_ms.unwrap_or(0));
        let has_spoken =
            |peer: &&Process| !self.is_stopped(peer) && self.state(peer).last_report_ms > since;
        match tag.kind {
            Kind::PathStall | Kind::Lost => self.peers_of(tag).iter().all(has_spoken),
            kind => kind == Kind::NicStall,
        }
    }

    fn describe(&self, process: &Process, graph: &Graph<'a>, node: Node<'a>) -> Finding {
        let state = self.state(process);
        let neighbours = self.listed.get(&*process.host).into_iter().flatten();
        let was_host_asked = (neighbours.map(|it| self.state(it).seen_as))
            .any(|seen_as| seen_as != Some(Kind::Started));
        let has_report =
            |kind| (graph.edges_directed(node, Incoming)).any(|it| it.2.tag.kind == kind);
        let advice = match state.seen_as {
            Some(Kind::Stopped) => {
                "It is stopped or stuck, and even multirail's thread does not run."
            }
            _ if process.pid.is_none() => {
                "It has not accepted a connection, so only its host is known. \
                 Run `multirail why` there."
            }
            _ if has_report(Kind::UserStall) => {
                "Its own program leaves signals or notifications unread."
            }
            Some(Kind::Running) => {
                "It is running and waits for no peer, so its program has not made the call that the \
                 others have, or its GPU is busy. Look at its stack."
            }
            _ if was_host_asked => {
                "Its host no longer shows it, so it has ended or closed its communicators."
            }
            _ if has_report(Kind::Lost) => "It was killed, or the network does not reach it.",
            _ if has_report(Kind::PathStall) => {
                "It reports no wait, and traffic with it is stuck, so it is stopped or the network \
                 does not reach it."
            }
            _ => {
                "It reports no wait, so it is stopped, or has not made the call that the others have, \
                 or its reports are not among these. Look at its log and its stack."
            }
        };
        Finding {
            processes: vec![process.clone()],
            ..Finding::new(What::Rank, name_of(process), advice.into())
        }
    }

    /// The ranks of which nothing is known, if processes are known whether or not they wait.
    fn absent_ranks(&self, job: &Job) -> Vec<u32> {
        let tags = || job.reports.iter().map(|it| &it.tag);
        let size = tags().filter_map(|tag| tag.from.ranks).max();
        let size = size.filter(|&size| size <= RANKS_MAX && !self.listed.is_empty());
        let known = tags().flat_map(|tag| tag.peer.iter().chain([&tag.from.process]));
        let known = HashSet::<_>::from_iter(known.filter_map(|it| it.rank));
        Vec::from_iter((0..size.unwrap_or(0)).filter(|rank| !known.contains(rank)))
    }
}

/// Answers for `job`. If only one host was asked, the other hosts' ranks are not missed.
pub(super) fn follow(job: &Job, is_one_host: bool) -> JobAnswer {
    let processes = Processes::of(job);
    let all_waits = Vec::from_iter(job.reports.iter().filter(|it| processes.is_wait(&it.tag)));
    let waits = recent(&all_waits, &processes);
    let is_down = |it: &&Report| {
        matches!(
            it.tag.kind,
            Kind::RailDown | Kind::NicDown | Kind::PeerNicDown
        )
    };
    let rails_down = Vec::from_iter(job.reports.iter().filter(is_down));
    let stuck = waits.iter().filter(|it| processes.blames_network(&it.tag));
    let nics = Nics::judge(stuck.chain(&rails_down).map(|it| &it.tag));

    let mut graph = Graph::new();
    for &report @ Report { tag, .. } in &waits {
        let from = Node::Process(&tag.from.process);
        if processes.blames_network(tag) {
            graph.add_edge(from, Node::Break(nics.break_of(tag)), report);
        } else if tag.kind == Kind::UserStall {
            graph.add_edge(from, from, report);
        } else {
            for peer in processes.peers_of(tag) {
                graph.add_edge(from, Node::Process(peer), report);
            }
        }
    }
    // Ranks may be waiting for a stopped one where the plugin cannot see it, as in NCCL's bootstrap.
    for &process in processes
        .states
        .keys()
        .filter(|it| processes.is_stopped(it))
    {
        graph.add_node(Node::Process(process));
    }

    let ends = ends(&graph);
    let describe = |part: &Vec<_>| {
        let mut finding = match part[..] {
            [node @ Node::Process(process)] => processes.describe(process, &graph, node),
            [Node::Break(found)] => nics.describe(found),
            _ => describe_cycle(part, &graph),
        };
        if let [node] = part[..] {
            finding.reports = quote(graph.edges_directed(node, Incoming).map(|edge| *edge.2));
        }
        let behind = Dfs::new(Reversed(&graph), part[0]).iter(Reversed(&graph));
        finding.waiting = processes_among(behind.filter(|it| part.binary_search(it).is_err()));
        finding
    };
    let mut causes = Vec::from_iter(ends.iter().take(FINDINGS_MAX).map(describe));
    causes.sort_by_key(|it| Reverse(it.waiting.len() + it.processes.len()));

    let mut others = BTreeMap::<_, Vec<_>>::new();
    for report in rails_down {
        let found = nics.break_of(&report.tag);
        if !graph.contains_node(Node::Break(found)) {
            others.entry(found).or_default().push(report);
        }
    }
    let left_out = [ends.len(), others.len()].map(|it| it.saturating_sub(FINDINGS_MAX));
    let describe = |(found, reports): (_, Vec<_>)| Finding {
        reports: quote(reports.into_iter()),
        ..nics.describe(found)
    };
    JobAnswer {
        job: job.id.clone(),
        causes,
        rails_down: others
            .into_iter()
            .take(FINDINGS_MAX)
            .map(describe)
            .collect(),
        absent_ranks: match is_one_host {
            true => Vec::new(),
            false => processes.absent_ranks(job),
        },
        findings_left_out: left_out.iter().sum(),
        old_reports: all_waits.len() - waits.len(),
    }
}

/// The waits that are recent, and all of the processes that those lead to.
fn recent<'a>(waits: &[&'a Report], processes: &Processes<'a>) -> Vec<&'a Report> {
    let last_ms = waits.iter().map(|it| it.tag.time_ms).max().unwrap_or(0);
    let mut by_process = HashMap::<_, Vec<_>>::new();
    let mut to_visit = Vec::new();
    for Report { tag, .. } in waits {
        by_process.entry(&tag.from.process).or_default().push(tag);
        let is_running = processes.state(&tag.from.process).seen_as == Some(Kind::Running);
        if is_running || last_ms - tag.time_ms <= RECENT_MS {
            to_visit.push(&tag.from.process);
        }
    }
    while let Some(process) = to_visit.pop() {
        for tag in by_process.remove(process).unwrap_or_default() {
            to_visit.extend(processes.peers_of(tag));
        }
    }
    let was_visited = |it: &&Report| !by_process.contains_key(&it.tag.from.process);
    waits.iter().copied().filter(was_visited).collect()
}

/// The strongly connected parts that nothing leads out of, each sorted, with the most awaited first.
fn ends<'a>(graph: &Graph<'a>) -> Vec<Vec<Node<'a>>> {
    let mut parts = kosaraju_scc(graph);
    parts.retain_mut(|part| {
        part.sort_unstable();
        let mut next = part.iter().flat_map(|&node| graph.neighbors(node));
        next.all(|node| part.binary_search(&node).is_ok())
    });
    parts.sort_by_cached_key(|part| {
        let waiting = part
            .iter()
            .flat_map(|&it| graph.neighbors_directed(it, Incoming));
        (Reverse(waiting.count()), part[0])
    });
    parts
}

fn describe_cycle<'a>(part: &[Node<'a>], graph: &Graph<'a>) -> Finding {
    // No edge leaves the part, so a walk must come back to a node that it has passed.
    let (mut node, mut steps, mut passed) = (part[0], Vec::new(), HashMap::new());
    while !passed.contains_key(&node) {
        passed.insert(node, steps.len());
        let (_, next, &report) = graph.edges(node).next().expect("it is in a cycle");
        steps.push(report);
        node = next;
    }
    let cycle = &steps[passed[&node]..];
    let mut names = Vec::from_iter(cycle.iter().map(|it| name_of(&it.tag.from.process)));
    names.push(names[0].clone());
    if names.len() > 2 * QUOTES_MAX {
        let hidden = QUOTES_MAX..names.len() - 2;
        names.splice(hidden.clone(), [format!("{} more", hidden.len())]);
    }
    let advice = "Each waits for the next. Check that all ranks make the same calls in the same order, \
                  and that no kernel of theirs is stuck.";
    Finding {
        processes: processes_among(part.iter().copied()),
        reports: quote(cycle.iter().copied()),
        ..Finding::new(What::Cycle, names.join(" -> "), advice.into())
    }
}

fn processes_among<'a>(nodes: impl Iterator<Item = Node<'a>>) -> Vec<Process> {
    let processes = nodes.filter_map(|node| match node {
        Node::Process(process) => Some(process),
        Node::Break(_) => None,
    });
    BTreeSet::from_iter(processes)
        .into_iter()
        .cloned()
        .collect()
}

fn quote<'a>(reports: impl Iterator<Item = &'a Report>) -> Vec<Quote> {
    let quote = |report: &Report| Quote {
        from: report.tag.from.process.clone(),
        text: report.text.clone(),
    };
    reports.take(QUOTES_MAX).map(quote).collect()
}

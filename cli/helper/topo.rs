//! `multirail topo`: the GPUs and devices in their places, as a tree.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use multirail::config::Report;
use multirail::discovery::{DeviceSpec, discover};
use multirail::topology::{Node, Part, Topology};
use multirail_cli::command::TopoArgs;
use multirail_cli::environment::Environment;
use multirail_cli::terminal::{HEADING, note, paint, print, print_json};
use multirail_cli::units::counted;
use rustix::stdio::dup2_stderr;
use serde_json::{Value, json};
use termtree::Tree;

pub(crate) fn run(args: &TopoArgs) -> Result<()> {
    let (top, error) = match &args.file {
        Some(file) => (read(file)?.efa_tree(), None),
        None => of_this_host()?,
    };
    let gpus = count(&top, |part| matches!(part, Part::Gpu { .. }));
    let devices = count(&top, |part| matches!(part, Part::Device { .. }));
    let rails = count(&top, |part| matches!(part, Part::Nic { .. }));
    if args.json {
        let tree = Vec::from_iter(top.iter().map(describe));
        let all =
            json!({"gpus": gpus, "devices": devices, "rails": rails, "error": error, "tree": tree});
        return print_json(format_args!("{all:#}"));
    }
    if let Some(error) = error {
        note(format_args!("warning: the plugin would not start: {error}"));
        note("note: so these are the devices that the PCI tree promises; see `multirail doctor`");
    }
    for node in &top {
        print(draw(node))?;
    }
    let [gpus, devices, rails] = [(gpus, "GPU"), (devices, "device"), (rails, "rail")]
        .map(|(count, noun)| counted(count, noun));
    print(format_args!("{gpus}, and {devices} with {rails} in all"))?;
    if top.is_empty() && args.file.is_some() {
        note(
            "note: if that machine has GPUs or EFA, write the file with `lstopo --whole-io FILE.xml`",
        );
    }
    Ok(())
}

/// libxml2 would copy a bad file's lines to standard error, control codes and all.
fn read(file: &Path) -> Result<Topology> {
    let stderr = io::stderr().as_fd().try_clone_to_owned()?;
    dup2_stderr(File::options().write(true).open("/dev/null")?)?;
    let topology = Topology::from_file(file);
    dup2_stderr(stderr)?;
    Ok(topology?)
}

/// Also says why the plugin would not start, if it would not.
fn of_this_host() -> Result<(Vec<Node>, Option<String>)> {
    let topology = Topology::of_this_host()?;
    Ok(match devices() {
        Ok(devices) => (topology.tree(&devices), None),
        Err(error) => (topology.efa_tree(), Some(error.to_string())),
    })
}

fn devices() -> Result<Vec<DeviceSpec>> {
    let environment = Environment::of_a_job("/".as_ref());
    Ok(discover(&Report::new(environment.variables()).config()?)?)
}

fn draw(node: &Node) -> Tree<String> {
    let style = match node.part {
        Part::NumaNode(_) => HEADING,
        Part::Gpu { .. } => AnsiColor::Green.on_default(),
        Part::Device { .. } => AnsiColor::Cyan.on_default(),
        _ => Style::new(),
    };
    Tree::new(paint(style, &node.part)).with_leaves(node.children.iter().map(draw))
}

/// Scripts rely on these names: add, but never rename.
fn describe(node: &Node) -> Value {
    let text = |address: &Option<_>| address.as_ref().map(ToString::to_string);
    let mut described = match &node.part {
        Part::NumaNode(number) => json!({"kind": "numa_node", "number": number}),
        Part::HostBridge { domain, bus } => {
            json!({"kind": "host_bridge", "address": format!("{domain:04x}:{bus:02x}")})
        }
        Part::Switch(address) => json!({"kind": "switch", "address": address.to_string()}),
        Part::Gpu { address, model, .. } => {
            json!({"kind": "gpu", "address": address.to_string(), "model": model})
        }
        Part::Device { number, gpu, .. } => {
            json!({"kind": "device", "number": number, "gpu": text(gpu)})
        }
        Part::Nic { address, name, .. } => {
            json!({"kind": "nic", "address": text(address), "name": name})
        }
        other => json!({"kind": other.to_string()}),
    };
    described["children"] = node.children.iter().map(describe).collect();
    described
}

fn count(nodes: &[Node], counts: fn(&Part) -> bool) -> usize {
    let within = |node: &Node| usize::from(counts(&node.part)) + count(&node.children, counts);
    nodes.iter().map(within).sum()
}

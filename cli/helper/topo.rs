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
use multirail_cli::terminal::{HEADING, note, paint, print};
use multirail_cli::units::counted;
use rustix::stdio::dup2_stderr;
use termtree::Tree;

pub(crate) fn run(args: &TopoArgs) -> Result<()> {
    let top = match &args.file {
        Some(file) => read(file)?.efa_tree(),
        None => of_this_host()?,
    };
    for node in &top {
        print(draw(node))?;
    }
    let gpus = counted(count(&top, |part| matches!(part, Part::Gpu { .. })), "GPU");
    let devices = counted(
        count(&top, |part| matches!(part, Part::Device { .. })),
        "device",
    );
    let rails = counted(count(&top, |part| matches!(part, Part::Nic { .. })), "rail");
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

fn of_this_host() -> Result<Vec<Node>> {
    let topology = Topology::of_this_host()?;
    Ok(match devices() {
        Ok(devices) => topology.tree(&devices),
        Err(error) => {
            note(format_args!("warning: the plugin would not start: {error}"));
            note(
                "note: so these are the devices that the PCI tree promises; see `multirail doctor`",
            );
            topology.efa_tree()
        }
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

fn count(nodes: &[Node], counts: fn(&Part) -> bool) -> usize {
    let within = |node: &Node| usize::from(counts(&node.part)) + count(&node.children, counts);
    nodes.iter().map(within).sum()
}

//! Reads which of a crate's source files import which, and finds upward imports and cycles.
//!
//! An import is any `use`, or any path from `crate`, `super` or `self`. Unit tests do not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

/// A module's path from the crate's root.
type Module = Vec<String>;

/// For each module that has a file, the modules that it imports.
#[derive(Debug)]
pub struct Imports(BTreeMap<Module, BTreeSet<Module>>);

impl Imports {
    /// Reads the crate whose sources are in `folder`.
    pub fn of(folder: &Path) -> Self {
        let mut sources = BTreeMap::new();
        read_sources(folder, &[], &mut sources);
        Self::parse(&sources)
    }

    fn parse(sources: &BTreeMap<Module, String>) -> Self {
        let imports = sources.iter().map(|(module, source)| {
            let mut paths = Paths::default();
            paths.visit_file(&syn::parse_file(source).expect("the crate compiles"));
            let targets = (paths.0.iter()).filter_map(|path| resolve(module, path, sources));
            (module.clone(), targets.filter(|it| it != module).collect())
        });
        Self(imports.collect())
    }

    /// Describes each import that breaks `layers`, which lists modules from the lowest up. Those in
    /// one entry are siblings, and may not import each other. A module that is in none is an error.
    pub fn upward(&self, layers: &[&[&str]]) -> Vec<String> {
        let layer_of = |module: &Module| {
            let path = module.join("::") + "::";
            let named = (layers.iter().enumerate())
                .flat_map(|(height, names)| names.iter().map(move |name| (height, *name)));
            (named.filter(|(_, name)| path.starts_with(&format!("{name}::"))))
                .max_by_key(|(_, name)| name.len())
        };
        let mut faults = Vec::new();
        for (module, targets) in self.0.iter().filter(|(module, _)| !module.is_empty()) {
            let name = module.join("::");
            let Some(own) = layer_of(module) else {
                faults.push(format!("{name} is in no layer"));
                continue;
            };
            for target in targets {
                if layer_of(target).is_none_or(|theirs| theirs != own && theirs.0 >= own.0) {
                    faults.push(format!("{name} imports {}", display(target)));
                }
            }
        }
        faults
    }

    /// Describes each cycle of imports that a depth-first search meets.
    pub fn cycles(&self) -> Vec<String> {
        let (mut seen, mut cycles) = (BTreeSet::new(), Vec::new());
        for module in self.0.keys() {
            self.search(module, &mut Vec::new(), &mut seen, &mut cycles);
        }
        cycles
    }

    fn search<'a>(
        &'a self,
        module: &'a Module,
        trail: &mut Vec<&'a Module>,
        seen: &mut BTreeSet<&'a Module>,
        cycles: &mut Vec<String>,
    ) {
        if let Some(start) = trail.iter().position(|it| *it == module) {
            let names = trail[start..].iter().chain([&module]).map(|it| display(it));
            cycles.push(names.collect::<Vec<_>>().join(" -> "));
        } else if seen.insert(module) {
            trail.push(module);
            for target in &self.0[module] {
                self.search(target, trail, seen, cycles);
            }
            trail.pop();
        }
    }
}

fn display(module: &Module) -> String {
    match module.is_empty() {
        true => "the crate's root".into(),
        false => module.join("::"),
    }
}

fn read_sources(folder: &Path, parent: &[String], sources: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(folder).expect("a folder of sources") {
        let path = entry.expect("a readable folder").path();
        let name = path.file_stem().and_then(|it| it.to_str()).expect("a name");
        let module = match name {
            "tests" | "testing" => continue,
            "lib" | "mod" => parent.to_vec(),
            _ => [parent, &[name.into()]].concat(),
        };
        if path.is_dir() {
            read_sources(&path, &module, sources);
        } else if path.extension().is_some_and(|it| it == "rs") {
            sources.insert(module, fs::read_to_string(&path).expect("a source file"));
        }
    }
}

/// The module whose file has the item at `path`, as written in `from`, unless another crate has it.
fn resolve(from: &Module, path: &[String], sources: &BTreeMap<Module, String>) -> Option<Module> {
    let (mut module, mut is_ours) = (from.clone(), false);
    for segment in path {
        match segment.as_str() {
            "crate" => module.clear(),
            "super" => _ = module.pop(),
            "self" => {}
            _ => {
                module.push(segment.clone());
                if !sources.contains_key(&module) {
                    module.pop();
                    break;
                }
            }
        }
        is_ours = true;
    }
    is_ours.then_some(module)
}

/// The paths in one file.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn add(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.0.push(with(&name.ident)),
            UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            UseTree::Glob(_) => self.0.push(prefix.to_vec()),
            UseTree::Group(group) => group.items.iter().for_each(|it| self.add(prefix, it)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add(&[], &item.tree);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident != "tests" {
            visit::visit_item_mod(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            let segments = path.segments.iter().map(|it| it.ident.to_string());
            self.0.push(segments.collect());
        }
        visit::visit_path(self, path);
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    fn imports(files: &[(&str, &str)]) -> Imports {
        let module = |path: &str| path.split_terminator('/').map(String::from).collect();
        let sources = files
            .iter()
            .map(|(path, text)| (module(path), (*text).into()));
        Imports::parse(&sources.collect())
    }

    #[test]
    fn an_import_of_a_higher_layer_or_a_sibling_is_found() {
        let imports = imports(&[
            ("", ""),
            ("low", "fn f() -> crate::left::T {}"),
            ("left", "use super::{low, right::T};"),
            ("right", "use core::fmt; mod tests { use crate::left; }"),
            ("stray", ""),
        ]);
        assert_eq!(
            imports.upward(&[&["low"], &["left", "right"]]),
            [
                "left imports right",
                "low imports left",
                "stray is in no layer"
            ]
        );
    }

    #[test]
    fn a_cycle_through_a_parent_is_found() {
        let imports = imports(&[
            ("", ""),
            ("a", "pub use self::b::T;"),
            ("a/b", "use super::U;"),
        ]);
        assert_eq!(imports.cycles(), ["a -> a::b -> a"]);
    }
}

//! Checks that the modules of `device/src` and `onnx/src` form a straight stack, in which each imports
//! only those before it, and that no folder has an import cycle among its files.
//!
//! The check parses the sources, and follows every path that starts with `crate` or `super` through
//! re-exports to the module that defines the item. It skips unit tests and the arguments of macros.
//! A folder's `mod.rs` is not ordered against its files: it may both use them and define items for
//! them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree};

#[test]
fn the_modules_of_each_crate_are_in_the_order_of_its_documentation() {
    for package in ["device", "onnx"] {
        let text = documentation_after(&sources(package).join("lib.rs"), "only those before it");
        let (_, list) = text.split_once(':').expect("the list follows a colon");
        let order = Vec::from_iter(list.split([' ', ',', '.', '`']));
        let violations = Crate::read(&sources(package)).violations(&[], &order);
        assert!(violations.is_empty(), "{package}: {violations:#?}");
    }
}

#[test]
fn the_files_of_the_scheduler_are_in_the_order_of_its_documentation() {
    let table = documentation_after(&sources("device").join("scheduler/mod.rs"), "# The files");
    let order = Vec::from_iter(table.split('`').skip(1).step_by(2));
    let violations = Crate::read(&sources("device")).violations(&["scheduler".into()], &order);
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn the_files_of_a_folder_have_no_import_cycle() {
    let cycles = ["pool", "device", "onnx"].map(|package| Crate::read(&sources(package)).cycles());
    assert!(cycles.iter().all(Vec::is_empty), "{cycles:#?}");
}

#[test]
fn an_import_from_above_is_found_however_it_is_written() {
    for (low, is_violation) in [
        ("use crate::high::Item;", true),
        ("use super::{high::{self as other}};", true),
        ("use crate::high::*;", true),
        ("use crate::Renamed;", true),
        ("mod inner { fn f() { super::super::high::Item::new(); } }", true),
        ("#[cfg(test)] mod tests { use crate::high::Item; }", false),
        ("/// See [`crate::high`].\npub struct Own;", false),
    ] {
        let example = Crate::of_files(&[
            ("lib.rs", "mod low; mod high; pub use high::Item as Renamed;"),
            ("high.rs", "use crate::low; pub struct Item;"),
            ("low.rs", low),
        ]);
        let violations = example.violations(&[], &["low", "high"]);
        assert_eq!(violations.len(), usize::from(is_violation), "{low}");
    }
}

#[test]
fn a_cycle_in_a_folder_is_reported_with_only_its_own_imports() {
    let text = "mod folder {
        mod above { use super::a::A; }
        mod a { use super::{b::B, below::Item}; }
        mod b { use super::c::C; }
        mod c { use super::a::A; }
        mod below {}
    }";
    assert_eq!(
        Crate::of_files(&[("lib.rs", text)]).cycles(),
        [
            "folder::a uses folder::b::B",
            "folder::b uses folder::c::C",
            "folder::c uses folder::a::A"
        ]
    );
}

/// The text that follows `marker` in the comments at the top of `file`.
fn documentation_after(file: &Path, marker: &str) -> String {
    let text = fs::read_to_string(file).unwrap();
    let header = text.lines().take_while(|line| line.is_empty() || line.starts_with("//"));
    let docs = String::from_iter(header.map(|line| line.trim_start_matches(['/', '!'])));
    let (_, rest) = docs.split_once(marker).unwrap_or_else(|| panic!("{file:?} has no {marker:?}"));
    rest.into()
}

fn sources(package: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(package).join("src")
}

/// A path from the root of a crate.
type Name = Vec<String>;

/// One module's use of a sibling module.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Import {
    from: String,
    to: String,
    /// The file and the item, for the message of a failed test.
    text: String,
}

/// Whether a chain of `imports` leads from the module `start` to the module `goal`.
fn reaches(imports: &BTreeSet<Import>, start: &str, goal: &str) -> bool {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(module) = pending.pop() {
        if seen.insert(module) {
            pending.extend(imports.iter().filter(|it| it.from == module).map(|it| &*it.to));
        }
    }
    seen.contains(goal)
}

/// The modules of one crate, and the paths that each of them mentions.
#[derive(Default)]
struct Crate {
    modules: BTreeSet<Name>,
    /// What each name that a `use` declares stands for.
    aliases: BTreeMap<Name, Name>,
    /// Each path in the sources, after the module that it is written in.
    paths: Vec<(Name, Name)>,
    /// While reading, the current module and the folder of its children.
    module: Name,
    folder: PathBuf,
}

impl Crate {
    fn read(folder: &Path) -> Self {
        let mut this = Self { folder: folder.into(), ..Self::default() };
        this.read_file(&folder.join("lib.rs"));
        this
    }

    fn of_files(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        Self::read(folder.path())
    }

    /// The imports by which one child module of `parent` uses another.
    fn imports(&self, parent: &[String]) -> BTreeSet<Import> {
        let child = |name: &Name| {
            let prefix = name.get(..=parent.len())?;
            let is_child = prefix.starts_with(parent) && self.modules.contains(prefix);
            is_child.then(|| prefix[parent.len()].clone())
        };
        let import = |(module, path): &(Name, Name)| {
            let (from, target) = (child(module)?, self.resolve(path));
            let to = child(&target).filter(|to| *to != from)?;
            let text = format!("{} uses {}", module.join("::"), target.join("::"));
            Some(Import { from, to, text })
        };
        self.paths.iter().filter_map(import).collect()
    }

    /// The imports by which a child module of `parent` uses one that comes later in `order`.
    fn violations(&self, parent: &[String], order: &[&str]) -> Vec<String> {
        let rank = |module: &String| {
            let rank = order.iter().position(|listed| listed == module);
            rank.unwrap_or_else(|| {
                panic!("the module `{module}` is missing from the documented order")
            })
        };
        let imports = self.imports(parent).into_iter();
        imports.filter(|import| rank(&import.from) < rank(&import.to)).map(|it| it.text).collect()
    }

    /// The imports that form a cycle among the child modules of any module.
    fn cycles(&self) -> Vec<String> {
        let mut cycles = Vec::new();
        for parent in self.modules.iter().chain([&Name::new()]) {
            let imports = self.imports(parent);
            let in_cycles = imports.iter().filter(|it| reaches(&imports, &it.to, &it.from));
            cycles.extend(in_cycles.map(|import| import.text.clone()));
        }
        cycles
    }

    /// Follows re-exports until `path` names the definition.
    fn resolve(&self, path: &[String]) -> Name {
        let modules = (1..=path.len()).take_while(|&n| self.modules.contains(&path[..n])).count();
        let item = &path[..path.len().min(modules + 1)];
        match self.aliases.get(item) {
            // An import such as `use smallvec::smallvec` seems to refer to itself.
            Some(target) if !target.starts_with(item) && modules < path.len() => {
                self.resolve(&[target, &path[item.len()..]].concat())
            }
            _ => item.into(),
        }
    }

    fn read_file(&mut self, file: &Path) {
        self.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
    }

    /// Notes a path of the current module, and returns it as seen from the root. A path into another
    /// crate counts as an item of the current module.
    fn note(&mut self, segments: &[String]) -> Name {
        let mut name = self.module.clone();
        for segment in segments {
            match &**segment {
                "crate" => name.clear(),
                "super" => _ = name.pop(),
                "self" => {}
                _ => name.push(segment.clone()),
            }
        }
        self.paths.push((self.module.clone(), name.clone()));
        name
    }

    fn note_use(&mut self, prefix: &[String], tree: &UseTree) {
        let extended = |segment: &syn::Ident| [prefix, &[segment.to_string()]].concat();
        let (item, alias) = match tree {
            UseTree::Path(path) => return self.note_use(&extended(&path.ident), &path.tree),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.note_use(prefix, tree));
            }
            UseTree::Glob(_) => return drop(self.note(prefix)),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        let target = self.note(&extended(item));
        self.aliases.insert([&self.module[..], &[alias.to_string()]].concat(), target);
    }
}

impl Visit<'_> for Crate {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.attrs.iter().any(is_for_tests) {
            return;
        }
        self.module.push(item.ident.to_string());
        self.folder.push(item.ident.to_string());
        self.modules.insert(self.module.clone());
        match self.folder.with_extension("rs") {
            _ if item.content.is_some() => visit::visit_item_mod(self, item),
            file if file.exists() => self.read_file(&file),
            _ => self.read_file(&self.folder.join("mod.rs")),
        }
        self.module.pop();
        self.folder.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        if !item.attrs.iter().any(is_for_tests) {
            self.note_use(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = Vec::from_iter(path.segments.iter().map(|part| part.ident.to_string()));
        if ["crate", "super"].contains(&&*segments[0]) {
            self.note(&segments);
        }
        visit::visit_path(self, path);
    }
}

fn is_for_tests(attribute: &Attribute) -> bool {
    let condition = attribute.meta.require_list().ok().filter(|list| list.path.is_ident("cfg"));
    condition.is_some_and(|list| {
        let text = list.tokens.to_string().replace(' ', "");
        text == "test" || text.starts_with("all(test,")
    })
}

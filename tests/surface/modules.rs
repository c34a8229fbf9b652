//! The source of `rowferry` and of the crates beneath it, and what a path in it refers to.
//!
//! Source is read rather than rustdoc's output, whose forms change with the compiler.

use std::collections::BTreeMap;
use std::path::Path;

use quote::ToTokens;
use syn::{Attribute, Ident, Item, UseTree};

use crate::support::workspace;

/// Each with its folder.
pub const CRATES: [(&str, &str); 9] = [
    ("rowferry", "engine"),
    ("rowferry_cluster", "cluster"),
    ("rowferry_collective", "collective"),
    ("rowferry_kernels", "kernels"),
    ("rowferry_paddle", "paddle"),
    ("rowferry_pserver", "pserver"),
    ("rowferry_serialization", "serialization"),
    ("rowferry_table", "table"),
    ("rowferry_tensor", "tensor"),
];

/// A path, as its segments.
pub type Name = Vec<String>;

/// The items of each module.
pub struct Modules(pub BTreeMap<Name, Vec<Item>>);

pub fn join(module: &[String], last: impl ToString) -> Name {
    [module, &[last.to_string()]].concat()
}

/// Whether one of `attributes` is `wanted`, which is written without spaces.
pub fn has(attributes: &[Attribute], wanted: &str) -> bool {
    attributes.iter().any(|it| it.meta.to_token_stream().to_string().replace(' ', "") == wanted)
}

/// The name that an item defines, and whether it is `pub`.
pub fn definition(item: &Item) -> Option<(&Ident, bool)> {
    let (name, visibility) = match item {
        Item::Const(item) => (&item.ident, &item.vis),
        Item::Enum(item) => (&item.ident, &item.vis),
        Item::Fn(item) => (&item.sig.ident, &item.vis),
        Item::Mod(item) => (&item.ident, &item.vis),
        Item::Static(item) => (&item.ident, &item.vis),
        Item::Struct(item) => (&item.ident, &item.vis),
        Item::Trait(item) => (&item.ident, &item.vis),
        Item::Type(item) => (&item.ident, &item.vis),
        Item::Union(item) => (&item.ident, &item.vis),
        _ => return None,
    };
    Some((name, is_pub(visibility)))
}

pub fn is_pub(visibility: &syn::Visibility) -> bool {
    matches!(visibility, syn::Visibility::Public(_))
}

/// Each name that a `use` brings in, with its path. That of a glob is `*`.
pub fn imports(tree: &UseTree, before: &[String]) -> Vec<(String, Name)> {
    match tree {
        UseTree::Path(step) => imports(&step.tree, &join(before, &step.ident)),
        UseTree::Name(last) => vec![(last.ident.to_string(), join(before, &last.ident))],
        UseTree::Rename(last) => vec![(last.rename.to_string(), join(before, &last.ident))],
        UseTree::Glob(_) => vec![("*".to_owned(), before.to_vec())],
        UseTree::Group(group) => group.items.iter().flat_map(|it| imports(it, before)).collect(),
    }
}

fn parse(file: &Path) -> Vec<Item> {
    let text = std::fs::read_to_string(file).unwrap_or_else(|why| panic!("{file:?}: {why}"));
    syn::parse_file(&text).unwrap_or_else(|why| panic!("{file:?}: {why}")).items
}

impl Modules {
    pub fn read() -> Self {
        let mut modules = Self(BTreeMap::new());
        for (name, folder) in CRATES {
            let source = workspace().join(folder).join("src");
            modules.add(vec![name.to_owned()], &source, parse(&source.join("lib.rs")));
        }
        modules
    }

    fn add(&mut self, module: Name, folder: &Path, mut items: Vec<Item>) {
        items.retain(|item| !matches!(item, Item::Mod(inner) if has(&inner.attrs, "cfg(test)")));
        for item in &items {
            let Item::Mod(inner) = item else { continue };
            let folder = folder.join(inner.ident.to_string());
            let content = match &inner.content {
                Some((_, content)) => content.clone(),
                None if folder.join("mod.rs").exists() => parse(&folder.join("mod.rs")),
                None => parse(&folder.with_extension("rs")),
            };
            self.add(join(&module, &inner.ident), &folder, content);
        }
        self.0.insert(module, items);
    }

    /// Where `path` is defined, as seen from `module`. A path into another project stays as it is.
    pub fn resolve(&self, module: &[String], path: &[String]) -> Name {
        let mut at = module.to_vec();
        for (position, segment) in path.iter().enumerate() {
            at = match (&**segment, self.find(&at, segment)) {
                ("crate", _) => at[..1].to_vec(),
                ("super", _) => at[..at.len() - 1].to_vec(),
                ("self", _) => at,
                (_, Some(found)) => found,
                (_, None) if position == 0 => vec![segment.clone()],
                (_, None) => join(&at, segment),
            };
        }
        at
    }

    fn find(&self, module: &[String], name: &str) -> Option<Name> {
        let items = self.0.get(module)?;
        if items.iter().filter_map(definition).any(|(defined, _)| defined == name) {
            return Some(join(module, name));
        }
        let mut uses = items.iter().flat_map(|item| match item {
            Item::Use(item) => imports(&item.tree, &[]),
            _ => Vec::new(),
        });
        uses.find_map(|(alias, path)| match (&*alias, &path[..]) {
            ("*", [parent]) if parent == "super" => self.find(&module[..module.len() - 1], name),
            ("*", [child]) => self.find(&join(module, child), name),
            _ => (alias == name && path[0] != name).then(|| self.resolve(module, &path)),
        })
    }

    /// The item at a path from [`resolve`](Self::resolve).
    pub fn item(&self, path: &[String]) -> Option<&Item> {
        let (name, module) = path.split_last()?;
        // A function may have the name of its module, and is then the last of the two.
        self.0.get(module)?.iter().rfind(|item| definition(item).is_some_and(|it| it.0 == name))
    }
}

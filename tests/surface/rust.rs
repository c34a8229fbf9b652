//! Every item that `rowferry` exports, with its fields, methods and traits.

use std::collections::{BTreeMap, BTreeSet};

use rowferry::*;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Block, Expr, Fields, ImplItem, Item, ItemImpl, Type, parse_quote};

use super::assert_is_as_recorded;
use super::modules::{Modules, Name, definition, has, imports, is_pub, join};

/// Removes from an item what a caller cannot depend on.
struct Outline;

impl VisitMut for Outline {
    fn visit_attributes_mut(&mut self, attributes: &mut Vec<Attribute>) {
        let matter = ["cfg", "default", "deprecated", "derive", "non_exhaustive", "repr"];
        attributes.retain(|attribute| matter.iter().any(|name| attribute.path().is_ident(name)));
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        block.stmts.clear();
    }

    fn visit_impl_item_const_mut(&mut self, constant: &mut syn::ImplItemConst) {
        constant.expr = Expr::Infer(parse_quote!(_));
        visit_mut::visit_impl_item_const_mut(self, constant);
    }

    fn visit_item_struct_mut(&mut self, item: &mut syn::ItemStruct) {
        if !item.fields.iter().all(|field| is_pub(&field.vis)) {
            let public = item.fields.iter().filter(|field| is_pub(&field.vis));
            item.fields = Fields::Named(parse_quote!({ #(#public,)* private: _ }));
        }
        visit_mut::visit_item_struct_mut(self, item);
    }
}

fn outline(mut item: Item) -> String {
    Outline.visit_item_mut(&mut item);
    let text = prettyplease::unparse(&parse_quote!(#item));
    text.trim_end().replace(" {}", ";")
}

/// A line for each public member, so that their order and their files do not matter.
fn members(block: &ItemImpl) -> Vec<String> {
    let with = |items| {
        let text = outline(Item::Impl(ItemImpl { items, ..block.clone() }));
        let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let tidied = [("( ", "("), (", )", ")"), (",;", ";"), ("(mut ", "("), (", mut ", ", ")];
        tidied.into_iter().fold(line, |line, (from, to)| line.replace(from, to))
    };
    if block.trait_.is_some() {
        let types = block.items.iter().filter(|member| matches!(member, ImplItem::Type(_)));
        return vec![with(types.cloned().collect())];
    }
    let public = block.items.iter().filter(|member| match member {
        ImplItem::Const(member) => is_pub(&member.vis),
        ImplItem::Fn(member) => is_pub(&member.vis),
        _ => true,
    });
    public.map(|member| with(vec![member.clone()])).collect()
}

/// The members of all `impl` blocks, under their type and under their trait.
fn implementations(modules: &Modules) -> BTreeMap<Name, BTreeSet<String>> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for (module, items) in &modules.0 {
        for item in items {
            let Item::Impl(block) = item else { continue };
            if has(&block.attrs, "cfg(test)") || has(&block.attrs, "doc(hidden)") {
                continue;
            }
            let resolve = |path: &syn::Path| {
                let path: Name = path.segments.iter().map(|it| it.ident.to_string()).collect();
                modules.resolve(module, &path)
            };
            let its_trait = block.trait_.as_ref().map(|(path, _)| resolve(path));
            let is_private = |item| definition(item).is_some_and(|(_, is_pub)| !is_pub);
            if its_trait.as_ref().and_then(|name| modules.item(name)).is_some_and(is_private) {
                continue;
            }
            let mut target = &*block.self_ty;
            while let Type::Reference(reference) = target {
                target = &reference.elem;
            }
            let its_type = if let Type::Path(it) = target { Some(resolve(&it.path)) } else { None };
            for owner in its_type.into_iter().chain(its_trait) {
                found.entry(owner).or_default().extend(members(block));
            }
        }
    }
    found
}

/// Each path that a user can write, and where its item is defined.
fn exports(modules: &Modules, path: &[String], module: &[String]) -> BTreeMap<Name, Name> {
    let mut found = BTreeMap::new();
    for item in &modules.0[module] {
        let names = match (item, definition(item)) {
            (Item::Mod(inner), _) if inner.ident == "internal" => continue,
            (Item::Use(item), _) if is_pub(&item.vis) => imports(&item.tree, &[]),
            (_, Some((name, true))) => vec![(name.to_string(), join(&[], name))],
            _ => continue,
        };
        for (name, source) in names {
            assert_ne!(name, "*", "{module:?} must list the names that it exports");
            let (path, source) = (join(path, name), modules.resolve(module, &source));
            match modules.item(&source) {
                Some(Item::Mod(_)) => found.extend(exports(modules, &path, &source)),
                _ => found.extend([(path, source)]),
            }
        }
    }
    found
}

#[test]
fn the_rust_api_is_as_recorded() {
    let (modules, root) = (Modules::read(), ["rowferry".to_owned()]);
    let (implementations, mut lines) = (implementations(&modules), Vec::new());
    for (path, source) in exports(&modules, &root, &root) {
        lines.push(format!("// {}", path.join("::")));
        let foreign = || format!("pub use {};", source.join("::"));
        lines.push(modules.item(&source).cloned().map_or_else(foreign, outline));
        lines.extend(implementations.get(&source).into_iter().flatten().cloned());
        lines.push(String::new());
    }
    lines.pop();
    assert_is_as_recorded("rust.txt", lines);
}

/// What the source does not show: traits that the compiler or a macro implements.
const _: () = {
    const fn crosses_threads<T: Send + Sync>() {}
    const fn moves_between_threads<T: Send>() {}
    const fn is_element<T: Element>() {}

    crosses_threads::<(Job, JobBuilder, Group, Plan, Servers, Reader, Error, TensorError)>();
    crosses_threads::<(Table, TableBuilder, Rows, Bags, Page, Dense, Optimizer, Buffer<f32>)>();
    crosses_threads::<(Checkpoints, CheckpointsBuilder, Saved, Variable)>();
    crosses_threads::<(Gpu, CudaTensor, CudaRows, CudaSum)>();
    crosses_threads::<(paddle::Client, paddle::ClientBuilder, paddle::Scope)>();
    moves_between_threads::<(Prefetch, Pending<Vec<f32>>, Step, HeldStep)>();
    is_element::<bool>();
};

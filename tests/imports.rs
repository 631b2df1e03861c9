//! Keeps the imports between each crate's top-level modules pointing one way.
//!
//! An import is any path that goes through the crate's root, by `crate::`, `$crate::` or enough
//! `super::`s. The check reads tokens and not syntax trees, so it sees inside macros and under
//! every `cfg`, and it does not see comments or strings.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use proc_macro2::TokenTree::{Group, Ident, Punct};
use proc_macro2::{TokenStream, TokenTree};
use syn::{Item, UseTree};
use walkdir::WalkDir;

#[test]
fn modules_import_only_from_those_declared_before_them() {
    let upward = ["runtime", "arbiter", "ffi"].map(|name| Crate::named(name).upward_imports());
    assert_none("imports from a later module", &upward.concat());
}

/// This crate declares its modules in alphabetical order, and not in layers.
#[test]
fn the_policy_crates_modules_form_no_cycle() {
    assert_none("imports that form a cycle", &Crate::named("policy").cyclic_imports());
}

fn assert_none(what: &str, imports: &[String]) {
    assert!(imports.is_empty(), "{what}:\n{}", imports.join("\n"));
}

/// One mention of a top-level module in another.
struct Import {
    file: PathBuf,
    line: usize,
    from: String,
    to: String,
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Import { file, line, from, to } = self;
        write!(f, "{}:{line}: `{from}` imports `{to}`", file.display())
    }
}

#[derive(Default)]
struct Crate {
    /// The top-level modules, in the order in which `lib.rs` declares them.
    modules: Vec<String>,
    /// Each name in the crate's root, and the module or other crate that it comes from.
    origins: HashMap<String, String>,
    imports: Vec<Import>,
}

impl Crate {
    fn named(name: &str) -> Crate {
        let workspace = Path::new(env!("CARGO_MANIFEST_DIR"));
        let src = Path::new("crates").join(name).join("src");
        let read = |file: &Path| fs::read_to_string(workspace.join(file)).unwrap();
        let mut krate = Crate::from_root(&read(&src.join("lib.rs")));
        for entry in WalkDir::new(workspace.join(&src)).sort_by_file_name() {
            let entry = entry.unwrap();
            let file = entry.path().strip_prefix(workspace).unwrap();
            if file.extension().is_some_and(|extension| extension == "rs") {
                krate.add_file(&src, file, &read(file));
            }
        }
        assert!(!krate.imports.is_empty(), "found no imports in {}", src.display());
        krate
    }

    fn from_root(lib_rs: &str) -> Crate {
        let mut krate = Crate::default();
        for item in syn::parse_file(lib_rs).unwrap().items {
            match item {
                Item::Mod(module) => {
                    let name = module.ident.to_string();
                    krate.origins.insert(name.clone(), name.clone());
                    krate.modules.push(name);
                }
                Item::Use(export) => krate.add_exports(&export.tree, None),
                _ => {}
            }
        }
        krate
    }

    /// `origin` is the first segment of the path that leads to `tree`.
    fn add_exports(&mut self, tree: &UseTree, origin: Option<&syn::Ident>) {
        let (item, name) = match tree {
            UseTree::Path(path) if path.ident == "crate" || path.ident == "self" => {
                return self.add_exports(&path.tree, origin);
            }
            UseTree::Path(path) => {
                return self.add_exports(&path.tree, origin.or(Some(&path.ident)));
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_exports(tree, origin));
            }
            UseTree::Glob(_) => return,
            UseTree::Name(leaf) => (&leaf.ident, &leaf.ident),
            UseTree::Rename(leaf) => (&leaf.ident, &leaf.rename),
        };
        self.origins.insert(name.to_string(), origin.unwrap_or(item).to_string());
    }

    /// Records the imports of `file`, which is under `src`, if it belongs to a top-level module.
    fn add_file(&mut self, src: &Path, file: &Path, text: &str) {
        let stem = file.strip_prefix(src).unwrap().with_extension("");
        let module: Vec<_> =
            stem.iter().filter_map(|part| part.to_str()).filter(|&part| part != "mod").collect();
        let from = module[0].to_owned();
        if !self.modules.contains(&from) {
            return;
        }
        for token in names_from_root(text.parse().unwrap(), module.len()) {
            let line = token.span().start().line;
            let Some(to) = self.origins.get(&token.to_string()).cloned() else {
                panic!("{}:{line}: cannot tell which module `{token}` is from", file.display());
            };
            if to != from && self.modules.contains(&to) {
                self.imports.push(Import { file: file.to_owned(), line, from: from.clone(), to });
            }
        }
    }

    fn upward_imports(&self) -> Vec<String> {
        let layer = |name| self.modules.iter().position(|module| module == name);
        let upward = self.imports.iter().filter(|import| layer(&import.to) > layer(&import.from));
        upward.map(Import::to_string).collect()
    }

    fn cyclic_imports(&self) -> Vec<String> {
        let cyclic = self.imports.iter().filter(|import| self.reaches(&import.to, &import.from));
        cyclic.map(Import::to_string).collect()
    }

    /// Whether a chain of imports leads from one module to the other.
    fn reaches(&self, from: &str, to: &str) -> bool {
        let mut reached = vec![from];
        while let Some(next) = self.imports.iter().find(|import| {
            reached.contains(&import.from.as_str()) && !reached.contains(&import.to.as_str())
        }) {
            reached.push(&next.to);
        }
        reached.contains(&to)
    }
}

/// The names that `code` takes from the crate's root. It is in a module `depth` levels below that.
fn names_from_root(code: TokenStream, depth: usize) -> Vec<TokenTree> {
    let tokens = Vec::from_iter(code);
    let names_at = |at: usize| match &tokens[at] {
        Ident(word) if word == "crate" || word == "super" => follow_path(&tokens[at..], depth),
        Group(group) => {
            let is_module = matches!(&tokens[..at], [.., Ident(word), Ident(_)] if word == "mod");
            names_from_root(group.stream(), depth + usize::from(is_module))
        }
        _ => Vec::new(),
    };
    (0..tokens.len()).flat_map(names_at).collect()
}

/// As [`names_from_root`], for only the path or `use` tree with which `tokens` starts.
fn follow_path(tokens: &[TokenTree], depth: usize) -> Vec<TokenTree> {
    let is = |token: &TokenTree, mark| matches!(token, Punct(punct) if punct.as_char() == mark);
    match tokens {
        [Ident(word), rest @ ..] if word == "crate" || word == "super" => match rest {
            [first, second, rest @ ..] if is(first, ':') && is(second, ':') => {
                follow_path(rest, if word == "crate" { 0 } else { depth - 1 })
            }
            _ => Vec::new(),
        },
        [Group(branches), ..] => Vec::from_iter(branches.stream())
            .split(|token| is(token, ','))
            .flat_map(|branch| follow_path(branch, depth))
            .collect(),
        [name, ..] if depth == 0 => vec![name.clone()],
        _ => Vec::new(),
    }
}

/// Tests of the check itself.
mod samples {
    use super::*;

    const ROOT: &str = "mod low; mod middle; mod high;
        pub use high::{Builder, inner::Old as New};
        pub use other_crate::Class;";

    fn sample(files: &[(&str, &str)]) -> Crate {
        let mut krate = Crate::from_root(ROOT);
        for (file, text) in files {
            krate.add_file(Path::new(""), Path::new(file), text);
        }
        krate
    }

    #[test]
    fn each_way_to_import_upwards_is_reported() {
        for (file, code) in [
            ("middle.rs", "use crate::high::Thing;"),
            ("middle.rs", "use crate::{low::{a, b}, high::{self, c}};"),
            ("middle.rs", "fn f() { println!(\"{}\", crate::high::f()) }"),
            ("middle.rs", "macro_rules! m { () => { $crate::high::f() } }"),
            ("middle.rs", "use crate::Builder;"),
            ("middle.rs", "type T = crate::New;"),
            ("middle.rs", "mod tests { use super::super::high; }"),
            ("middle/mod.rs", "use super::high;"),
            ("middle/part.rs", "use super::super::high;"),
            ("middle/part.rs", "use super::{sibling, super::high};"),
        ] {
            let found = sample(&[(file, &format!("\n{code}"))]).upward_imports();
            assert_eq!(found, [format!("{file}:2: `middle` imports `high`")], "{code}");
        }
    }

    #[test]
    fn lookalikes_are_not_reported() {
        for (file, code) in [
            ("middle.rs", "use crate::{Class, low::high, middle::Own};"),
            ("middle.rs", "/// See [`crate::high`].\npub(crate) const A: &str = \"crate::high\";"),
            ("middle.rs", "mod tests { use super::high; }"),
            ("middle/part.rs", "pub(super) use super::high;"),
        ] {
            assert_none(code, &sample(&[(file, code)]).upward_imports());
        }
    }

    #[test]
    #[should_panic(expected = "low.rs:1: cannot tell which module `*` is from")]
    fn a_glob_cannot_hide_an_import() {
        sample(&[("low.rs", "use crate::*;")]);
    }

    #[test]
    fn only_the_imports_on_a_cycle_are_reported() {
        let krate = sample(&[
            ("middle.rs", "use crate::{high, low};"),
            ("high.rs", "use crate::{low, middle};"),
        ]);
        assert_eq!(
            krate.cyclic_imports(),
            ["middle.rs:1: `middle` imports `high`", "high.rs:1: `high` imports `middle`"]
        );
    }
}

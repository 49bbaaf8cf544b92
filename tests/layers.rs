//! Imports run one way. Tests may import anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use crate::support::{files_under, tests_folder};

/// From the top down, as in `docs/architecture.md`.
const ENGINE: &str = "doctor worker bench api install scheduler runner model weights cluster text checkpoint backend image \
    allowance error progress random";

/// The first name of each path that starts at the crate's root, in a file so many modules below it.
fn imported(source: &str, depth: usize) -> BTreeSet<String> {
    let source = source.split("mod tests {").next().unwrap();
    let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let first_name = |path: &str| path.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let names = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split_once(';').unwrap().0.split(',').map(first_name).collect(),
        None => vec![first_name(rest)],
    });
    names.filter(|name: &String| !name.is_empty()).collect()
}

/// What each folder or file directly under a crate's `src` imports from the root.
fn imports(name: &str) -> BTreeMap<String, BTreeSet<String>> {
    let root = tests_folder().join("..").join(name).join("src");
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    let is_test =
        |file: &PathBuf| file.strip_prefix(&root).unwrap().with_extension("").iter().any(|part| part == "tests");
    for file in files_under(&root).into_iter().filter(|file| !is_test(file)) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap().to_owned();
        let depth = path.iter().filter(|part| *part != "mod").count();
        if !["lib", "main"].contains(&&*module) {
            let names = imported(&fs::read_to_string(file).unwrap(), depth).into_iter().filter(|name| *name != module);
            imports.entry(module.clone()).or_default().extend(names);
        }
    }
    imports
}

#[test]
fn every_way_of_importing_is_seen() {
    let source =
        "use crate::a::X;\nuse crate::{b, c::Y};\nuse super::super::d;\nuse super::own;\n// crate::no\ncrate::e::f();";
    assert_eq!(Vec::from_iter(imported(source, 2)), ["a", "b", "c", "d", "e"]);
}

#[test]
fn the_engines_folders_import_only_from_those_below_them() {
    let layers: Vec<_> = ENGINE.split(' ').collect();
    for (module, names) in imports("engine") {
        let own = layers.iter().position(|layer| *layer == module).unwrap_or_else(|| panic!("{module} has no layer"));
        names.iter().for_each(|name| assert!(layers[own..].contains(&&**name), "{module} imports {name}"));
    }
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    for name in ["cli", "server", "engine", "storage"] {
        let mut left = imports(name);
        while let Some((leaf, _)) = left.iter().find(|(_, names)| !names.iter().any(|name| left.contains_key(name))) {
            left.remove(&leaf.clone());
        }
        assert!(left.is_empty(), "in {name}, these are in a circle or import one: {left:?}");
    }
}

//! The direction of the imports between the library's modules.

use std::path::{Path, PathBuf};

/// The modules in the order in which lib.rs declares them.
fn modules(lib: &str) -> Vec<&str> {
    let declarations = lib.lines().map(|line| line.trim_start_matches("pub "));
    declarations
        .filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'))
        .collect()
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries
            .flat_map(|entry| sources(entry.unwrap().path()))
            .collect(),
        Err(_) if path.extension().is_some_and(|ending| ending == "rs") => vec![path],
        Err(_) => Vec::new(),
    }
}

/// The module that follows each `crate::` outside comments, or the modules of `crate::{a, b}`.
fn used_from_the_root(source: &str) -> Vec<&str> {
    let code = source
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    let paths = code.flat_map(|line| line.split("crate::").skip(1));
    let paths = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split(", ").collect(),
        None => vec![path],
    });
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    paths
        .map(|path| path.split(|c| !is_in_name(c)).next().unwrap())
        .collect()
}

#[test]
fn a_module_uses_only_those_declared_before_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let modules = modules(include_str!("../../src/lib.rs"));
    let mut checked = 0;
    for (place, module) in modules.iter().enumerate() {
        let folder = src.join(module);
        let root = if folder.is_dir() {
            folder
        } else {
            folder.with_extension("rs")
        };
        for file in sources(root) {
            for used in used_from_the_root(&std::fs::read_to_string(&file).unwrap()) {
                assert!(
                    modules[..=place].contains(&used),
                    "{} uses crate::{used}",
                    file.display()
                );
                checked += 1;
            }
        }
    }
    assert!(checked > 100, "only {checked} imports were found");
}

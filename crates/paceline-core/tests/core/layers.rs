//! Checks that the core's modules are layered as the table in `lib.rs` lists them.

use std::fs;
use std::path::{Path, PathBuf};

fn source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| source_files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn no_module_uses_one_that_is_listed_after_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let layers: Vec<&str> =
        root.lines().filter_map(|line| Some(line.strip_prefix("//! | [`")?.split_once('`')?.0)).collect();
    assert_eq!(layers.len(), root.matches("\npub mod ").count(), "the table lists every module");

    for (index, layer) in layers.iter().enumerate() {
        for file in source_files(&source.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            for later in &layers[index + 1..] {
                assert!(!code.contains(&format!("crate::{later}")), "{} uses `{later}`", file.display());
            }
        }
    }
}

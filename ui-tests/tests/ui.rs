//! Each mistake gives one error, at the user's token, that names the fix.
//!
//! `TRYBUILD=overwrite cargo test --test ui` regenerates the expected messages.

#[test]
fn compile_errors_read_as_recorded() {
    trybuild::TestCases::new().compile_fail("tests/ui/*/*.rs");
}

#[test]
fn no_error_shows_a_hidden_path() {
    let entries = |folder| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    for path in entries("tests/ui".into()).flat_map(entries) {
        let text = std::fs::read_to_string::<&std::path::PathBuf>(&path).unwrap();
        assert!(!text.contains("__private"), "{}", path.display());
    }
}

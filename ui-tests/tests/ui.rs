//! Each mistake gives one error, at the user's token, that names the fix.
//!
//! `TRYBUILD=overwrite cargo test --test ui` regenerates the expected messages.

#[test]
fn compile_errors_read_as_recorded() {
    trybuild::TestCases::new().compile_fail("tests/ui/*/*.rs");
}

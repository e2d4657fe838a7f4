//! The check of libtorch's version against tch's.

use std::fs;

use typetorch_tests::commands::{NewCrate, checkout, fail, succeed};

#[test]
fn a_wrong_libtorch_gives_one_message_with_both_versions() {
    let app = NewCrate::on_checkout("fn main() {}");
    fs::copy(checkout().join("Cargo.lock"), app.path("Cargo.lock")).unwrap();
    let check = |minor| {
        let mut command = app.cargo("check --offline --package typetorch-macros");
        command.env("LIBTORCH", app.mock_libtorch(2, minor));
        command
    };
    let report = typetorch::DeviceReport::probe();
    let (ours, _) = report.version.rsplit_once('.').unwrap();
    let (minor, tch) = if ours == "2.13" { (15, "0.27.0") } else { (13, "0.26.0") };

    let errors = fail(&mut check(minor));
    assert_eq!(errors.matches("needs libtorch").count(), 1, "{errors}");
    for words in [
        format!("needs libtorch {ours}"),
        format!("is libtorch 2.{minor}"),
        format!("`cargo update tch --precise {tch}`"),
    ] {
        assert!(errors.contains(&words), "{errors}");
    }

    let errors = fail(&mut check(14));
    assert!(errors.contains("No tch that typetorch supports fits it"), "{errors}");
    succeed(check(14).env("LIBTORCH_BYPASS_VERSION_CHECK", "1"));
}
